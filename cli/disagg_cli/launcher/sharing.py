"""How the workers of a local deployment share this machine's memory and GPUs."""

import itertools
import os
from collections.abc import Iterator

from disagg_api.sizes import ceil_div
from disagg_api.spec import ROLES, RoleName, Spec
from disagg_worker.server.processes import VISIBLE_GPUS, gpus_in
from disagg_worker.utils import cuda_driver


class Sharing:
    """Ranks take the GPUs in turn, and so share one only if there are too few."""

    def __init__(self, spec: Spec) -> None:
        """Raises ConfigError if the spec needs a GPU and there is none."""
        self._spec = spec
        count = cuda_driver.gpu_count() if self._ranks_on("cuda") else 0
        self._gpus = gpus_in(os.environ.get(VISIBLE_GPUS), count)
        self._next_gpus: Iterator[str] = itertools.cycle(self._gpus)

    def neighbours(self, role: RoleName) -> int:
        """The most ranks in one memory of the kind that this role uses."""
        device = self._spec.device_for(role)
        return ceil_div(self._ranks_on(device), len(self._gpus) if device == "cuda" else 1)

    def next_environment(self, role: RoleName) -> dict[str, str]:
        """For one more worker. If it has more ranks than there are GPUs, it will say so."""
        if self._spec.device_for(role) != "cuda":
            return {}
        count = min(self._spec.role(role).parallel.ranks, len(self._gpus))
        return {VISIBLE_GPUS: ",".join(itertools.islice(self._next_gpus, count))}

    def _ranks_on(self, device: str) -> int:
        roles = [self._spec.role(name) for name in ROLES if self._spec.device_for(name) == device]
        return sum(role.replicas * role.parallel.ranks for role in roles)
