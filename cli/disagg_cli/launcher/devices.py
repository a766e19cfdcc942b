"""What `engine.device: auto` means on this machine: its GPUs, if they can be used."""

import logging
import subprocess
import sys

from disagg_api.errors import ConfigError
from disagg_api.spec import ROLES, Spec, merged
from disagg_worker.utils import cuda_driver

TRIAL_LIMIT_S = 120
# In a process of its own, since the launcher imports no torch.
TORCH_TRIAL = "import torch; (torch.ones(1, device='cuda') + 1).item(); import triton"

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
