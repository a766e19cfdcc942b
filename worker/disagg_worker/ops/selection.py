"""The choice among the back ends for the host."""

import logging

import torch

from disagg_api.errors import ConfigError
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.cpu import CpuKernels
from disagg_worker.ops.cpu.build import library_file
from disagg_worker.ops.cpu.native import usable_paths
from disagg_worker.utils.resources import usable_cores

logger = logging.getLogger(__name__)

_NOT_BUILT = "the cpu kernels were not built; install a C++17 compiler and reinstall disagg"


def select_backend(choice: str, threads: int | None) -> Backend:
    """`choice` is `auto`, `reference`, `cpu`, or one instruction set, as in `cpu-avx2`.

    Also sets the number of torch's own threads."""
    threads = threads or usable_cores()
    paths = {} if choice == "reference" else {f"cpu-{path}": path for path in usable_paths()}
    if choice == "auto" and not paths:
        logger.warning("Using the much slower reference kernels: %s", _NOT_BUILT)
        choice = "reference"
    if choice == "reference":
        torch.set_num_threads(threads)
        return Backend()
    if not paths:
        raise ConfigError(f"engine.kernels: {_NOT_BUILT}, or choose reference")
    name = next(iter(paths)) if choice in ("auto", "cpu") else choice
    if name not in paths:
        raise ConfigError(f"engine.kernels: {name} cannot run here; use one of {', '.join(paths)}")
    torch.set_num_threads(1)  # Its idle threads would spin on the cores that ours need.
    return CpuKernels(name, library_file(paths[name]), threads)
