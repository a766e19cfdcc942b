"""The workers of one role, and their ranks."""

import re
from typing import Any, Literal, TypeAlias

from pydantic import Field

from disagg_api.spec.base import Section
from disagg_api.spec.engine import Engine
from disagg_api.spec.metadata import Metadata

RoleName: TypeAlias = Literal["prefill", "decode"]
ROLES: tuple[RoleName, ...] = ("prefill", "decode")

MAX_REPLICAS = 1000

_GPU_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-).*")
# Words in the names of DRA claims for network devices and NVLink domains.
_NETWORK_WORDS = re.compile(r"\b(m?rdma|nics?|net|network|dranet|efa|roce|ib|sriov|imex|domain)\b")


class Parallel(Section):
    """How one worker's model is spread over ranks."""

    tensor: int = Field(1, ge=1, le=1024)
    """Ranks that share each layer, one for each GPU."""
    pipeline: int = Field(1, ge=1, le=64)
    """Stages that share out the layers. Each has `tensor` ranks."""
    expert: int = Field(1, ge=1, le=1024)
    """Groups that those ranks form to share out the experts. Must divide `tensor`."""
    attention_data: bool = False
    """Give each rank whole requests for attention, and not a share of the heads."""
    sharded_embedding: bool = True
    """Divide the embedding among the ranks. Otherwise each has all of it, and saves one sum."""

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline


class Role(Section):
    """The workers of one role."""

    replicas: int = Field(1, ge=0, le=MAX_REPLICAS)
    """Workers. With 0 for prefill, decode workers compute their own prompts. On a cluster, the
    role's scaler starts at this number, and is set to it again whenever it changes."""
    parallel: Parallel = Parallel.model_validate({})
    nodes: int = Field(1, ge=1, le=128)
    """Pods in a worker's LeaderWorkerSet group. Must divide its ranks, `parallel.tensor` times
    `parallel.pipeline`."""
    engine: Engine = Engine.model_validate({})
    """Overrides `spec.engine` for this role, field by field."""
    metadata: Metadata = Metadata.model_validate({})
    template: dict[str, Any] = {}
    """A pod template, merged over the one that the operator makes. Its container is `worker`."""

    @property
    def ranks_per_pod(self) -> int:
        return self.parallel.ranks // self.nodes

    @property
    def asks_for_gpu(self) -> bool:
        """Whether the template gives the worker a GPU. The operator reports a malformed one."""
        match self.template:
            case {"spec": {"containers": [*containers]}}:
                return any(map(_is_worker_with_gpu, containers))
        return False


def _is_worker_with_gpu(container: object) -> bool:
    match container:
        case {"name": "worker", "resources": {"limits": {**limits}}}:
            asked = (name for name, count in limits.items() if count not in (None, 0, "0"))
            if any(_GPU_RESOURCE.fullmatch(str(name)) for name in asked):
                return True
    match container:
        case {"name": "worker", "resources": {"claims": [*claims]}}:
            return any(map(_is_gpu_claim, claims))
    return False


def _is_gpu_claim(claim: object) -> bool:
    """A claim's devices are in another object, so only its name can say that they are not GPUs."""
    match claim:
        case {"name": str(name)}:
            return "gpu" in name or not _NETWORK_WORDS.search(re.sub(r"\d", " ", name))
    return False
