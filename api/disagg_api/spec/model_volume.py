"""The volumes that hold a model's files in a pod."""

from typing import Annotated, TypeAlias

from pydantic import Field

from disagg_api.spec.base import ObjectName, Section

ImageReference: TypeAlias = Annotated[
    str, Field(max_length=512, pattern=r"^[A-Za-z0-9][-A-Za-z0-9_.:/@]*$")
]


class ModelVolume(Section):
    """On a cluster with no `model.cache`, the volume that each worker pod downloads into."""

    size: str = Field(pattern=r"^[1-9][0-9]{0,5}[MGT]i?$")
    """Room for the whole checkpoint and any drafter, such as `150Gi`. Without `model.volume`, a
    pod requests 10Gi, or 20Gi if it has GPUs."""
    storage_class_name: ObjectName | None = None
    """Gives each pod a claim of this class, which is deleted with it. Default: the node's disk."""
