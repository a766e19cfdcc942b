"""Assigns this machine's hardware to local workers: the device for `auto`, GPUs and CPU cores."""

import itertools
import logging
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from disagg_api.errors import ConfigError
from disagg_api.sizes import ceil_div
from disagg_api.spec import ROLES, RoleName, Spec, merged
from disagg_worker.server.fork import VISIBLE_GPUS, gpus_in
from disagg_worker.utils import cuda_driver
from disagg_worker.utils.resources import usable_cores

TRIAL_LIMIT_S = 120
# In a process of its own, since the launcher imports no torch.
TORCH_TRIAL = "import torch; (torch.ones(1, device='cuda') + 1).item(); import triton"
_CPUS = Path("/sys/devices/system/cpu")

log = logging.getLogger(__name__)


def with_devices(spec: Spec, *, own_cores: bool) -> Spec:
    """Gives a device to each role that has none, and logs which and why."""
    undecided = [role for role in ROLES if spec.engine_for(role).device == "auto"]
    if not undecided:
        return spec
    if setting := _cpu_only_setting(spec, own_cores):
        device = "cpu"
        log.info("running on the CPU, since %s is for the CPU only", setting)
    else:
        device = _best_device()
    chosen: dict[str, object] = {role: {"engine": {"device": device}} for role in undecided}
    return Spec.model_validate(merged(spec.as_written(), chosen))


def _cpu_only_setting(spec: Spec, own_cores: bool) -> str | None:
    if own_cores:
        return "--own-cores"
    if spec.model.quantization == "int8":
        return "model.quantization: int8"
    for engine in map(spec.engine_for, ROLES):
        if engine.device == "auto" and engine.kernels in ("cpu", "reference"):
            return f"engine.kernels: {engine.kernels}"
    return None


def _best_device() -> str:
    try:
        count = cuda_driver.gpu_count()
    except cuda_driver.NoGpuError as error:
        log.info("running on the CPU, since there is no GPU to use (%s)", error.reason)
        return "cpu"
    if problem := _why_torch_fails():
        log.warning(
            "running on the CPU: this machine has a GPU, but torch cannot use it (%s). Install a "
            "CUDA build of torch that suits the driver, or set engine.device to cpu",
            problem,
        )
        return "cpu"
    log.info("running on %d GPU%s; engine.device=cpu uses the CPU", count, "s" * (count > 1))
    return "cuda"


def _why_torch_fails() -> str | None:
    command = (sys.executable, "-P", "-c", TORCH_TRIAL)
    try:
        trial = subprocess.run(command, capture_output=True, text=True, timeout=TRIAL_LIMIT_S)
    except subprocess.TimeoutExpired:
        raise ConfigError(
            f"engine.device: torch did not reach the GPU within {TRIAL_LIMIT_S} s; check the "
            "driver with nvidia-smi, or set it to cpu"
        ) from None
    if trial.returncode == 0:
        return None
    errors = [line for line in trial.stderr.splitlines() if "Error: " in line]
    return errors[-1] if errors else f"its trial exited with code {trial.returncode}"


class GpuAssignment:
    """Assigns GPUs to ranks round-robin, so ranks share one only if there are too few."""

    def __init__(self, spec: Spec) -> None:
        """Raises ConfigError if the spec needs a GPU and there is none."""
        self._spec = spec
        count = cuda_driver.gpu_count() if self._ranks_on("cuda") else 0
        self._gpus = gpus_in(os.environ.get(VISIBLE_GPUS), count)
        self._next_gpus: Iterator[str] = itertools.cycle(self._gpus)

    def neighbours(self, role: RoleName) -> int:
        """Returns the most ranks that share one GPU's memory, or the host's, for this role."""
        device = self._spec.device_for(role)
        return ceil_div(self._ranks_on(device), len(self._gpus) if device == "cuda" else 1)

    def next_environment(self, role: RoleName) -> dict[str, str]:
        """Returns the next worker's CUDA_VISIBLE_DEVICES. The worker reports any shortage."""
        if self._spec.device_for(role) != "cuda":
            return {}
        count = min(self._spec.role(role).parallel.ranks, len(self._gpus))
        return {VISIBLE_GPUS: ",".join(itertools.islice(self._next_gpus, count))}

    def _ranks_on(self, device: str) -> int:
        roles = [self._spec.role(name) for name in ROLES if self._spec.device_for(name) == device]
        return sum(role.replicas * role.parallel.ranks for role in roles)


Cores: TypeAlias = dict[tuple[RoleName, int], frozenset[int]]


def cores_to_divide(cpus: Path = _CPUS) -> list[int]:
    """Lists usable cores by socket and physical core, so that SMT siblings stay together."""
    if sys.platform != "linux":
        raise ConfigError("--own-cores needs Linux; leave it out")

    def place(core: int) -> list[int]:
        files = (cpus / f"cpu{core}/topology/{each}_id" for each in ("physical_package", "core"))
        return [*(int(file.read_text()) for file in files if file.exists()), core]

    return sorted(os.sched_getaffinity(0), key=place)[: usable_cores()]


def divide_cores(spec: Spec, cores: Sequence[int]) -> Cores:
    """Gives each CPU worker its own cores: `engine.threads`, or an equal share of the rest."""
    asked = {
        (role, index): spec.engine_for(role).threads
        for role in ROLES
        if spec.device_for(role) == "cpu"
        for index in range(spec.role(role).replicas)
    }
    if not asked:
        raise ConfigError("--own-cores: no worker computes on the CPU; leave it out")
    if (needed := sum(threads or 1 for threads in asked.values())) > len(cores):
        raise ConfigError(
            f"--own-cores: the workers need {needed} cores, and there are {len(cores)}; "
            "start fewer workers, lower engine.threads, or leave it out"
        )
    counts = {worker: threads for worker, threads in asked.items() if threads}
    for worker in [each for each in asked if each not in counts]:
        counts[worker] = ceil_div(len(cores) - sum(counts.values()), len(asked) - len(counts))
    left = iter(cores)
    return {worker: frozenset(islice(left, counts[worker])) for worker in asked}
