"""The KV cache's disk tier."""

import re
from typing import Annotated

from pydantic import Field, field_validator

from disagg_api.spec.base import Duration, ObjectName, Section

_UNITS = {"Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40}
_SIZE = re.compile(rf"([1-9][0-9]{{0,5}})({'|'.join(_UNITS)})")
CLAIM_FOLDER = "/kv-cache"


class Disk(Section):
    """A tier on disk, which outlasts its worker. Workers that see one folder share its blocks."""

    path: str | None = Field(None, max_length=1024, json_schema_extra={"pattern": "^/"})
    """An absolute path. The blocks go in a folder `disagg-kv` there, and nothing else is touched.
    Default: `/kv-cache`, with `claimName`."""
    claim_name: ObjectName | None = None
    """On a cluster, a PersistentVolumeClaim that the operator mounts at `path` in every worker."""
    max_size: Annotated[
        str, Field(json_schema_extra={"pattern": f"^{_SIZE.pattern}$", "maxLength": 8})
    ] = "20Gi"
    """The most that all the workers on the folder keep there together, in `Mi`, `Gi` or `Ti`. The
    least recently used blocks go first."""
    max_delay: Duration = "250ms"
    """How far a read may fall behind computing the same tokens, before they are computed."""

    @field_validator("path")
    @classmethod
    def _check_path(cls, path: str | None) -> str | None:
        if path is not None and (not path.startswith("/") or "\0" in path):
            raise ValueError("write an absolute path, such as /mnt/kv")
        return path

    @field_validator("max_size")
    @classmethod
    def _check_size(cls, size: str) -> str:
        if not _SIZE.fullmatch(size):
            raise ValueError("write a whole number and Mi, Gi or Ti, such as 500Gi")
        return size

    @property
    def folder(self) -> str:
        return self.path or CLAIM_FOLDER

    @property
    def max_bytes(self) -> int:
        return int(self.max_size[:-2]) * _UNITS[self.max_size[-2:]]


def check_disk(role: str, disk: Disk | None, *, prefix_reuse: bool) -> None:
    if disk is None:
        return
    if disk.path is None and disk.claim_name is None:
        raise ValueError(f"engine.kvCache.disk: {role} has no place for it; set path or claimName")
    if not prefix_reuse:
        raise ValueError(
            f"engine.kvCache.disk: {role} has prefixReuse off, so nothing would be restored; "
            "remove the first or set the second to true"
        )
