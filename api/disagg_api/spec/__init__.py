"""The DisaggDeployment: one strict schema for a laptop and a cluster.

The CRD is generated from these classes, so a docstring here is what `kubectl explain` prints.
"""

from disagg_api.spec.base import (
    DURATION_PATTERN,
    DURATION_RULE,
    GROUP,
    KIND,
    MAX_NAME_LENGTH,
    MAX_TOKENS,
    NAME_PATTERN,
    NAME_RULE,
    VERSION,
    Section,
    check_name,
    merged,
    seconds,
)
from disagg_api.spec.deployment import Spec
from disagg_api.spec.model import Model
from disagg_api.spec.role import ROLES, Role, RoleName

__all__ = [
    "DURATION_PATTERN",
    "DURATION_RULE",
    "GROUP",
    "KIND",
    "MAX_NAME_LENGTH",
    "MAX_TOKENS",
    "NAME_PATTERN",
    "NAME_RULE",
    "ROLES",
    "VERSION",
    "Model",
    "Role",
    "RoleName",
    "Section",
    "Spec",
    "check_name",
    "merged",
    "seconds",
]
