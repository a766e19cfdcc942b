"""How workers are replaced."""

from pydantic import Field

from disagg_api.spec.base import Section


class Rollout(Section):
    """How a changed spec replaces running workers."""

    max_surge: int = Field(1, ge=0, le=1000)
    """Workers of a role that may exist beyond its `replicas`."""
    max_unavailable: int = Field(0, ge=0, le=1000)
    """Workers of a role that may be missing from its `replicas`."""
