"""The compute back ends, and the choice among them."""

import logging
from importlib.util import find_spec

import torch

from disagg_api.errors import ConfigError
from disagg_worker.kernels.cores import usable_cores
from disagg_worker.kernels.cpu import CpuKernels
from disagg_worker.kernels.cpu.build import library_file
from disagg_worker.kernels.cpu.native import usable_paths
from disagg_worker.kernels.interface import Kernels
from disagg_worker.kernels.reference import ReferenceKernels
from disagg_worker.kernels.self_check import check_against_reference

logger = logging.getLogger(__name__)

_NOT_BUILT = "the cpu kernels were not built; install a C++17 compiler and reinstall disagg"


def select_kernels(choice: str, threads: int | None) -> Kernels:
    """`choice` is `auto`, `reference`, `triton`, `cpu`, or one path of it such as `cpu-avx2`.

    Also sets the number of torch's own threads."""
    threads = threads or usable_cores()
    if choice == "triton":
        torch.set_num_threads(threads)
        return _checked_triton_kernels()
    paths = {} if choice == "reference" else {f"cpu-{path}": path for path in usable_paths()}
    if choice == "auto" and not paths:
        logger.warning("Using the much slower reference kernels: %s", _NOT_BUILT)
        choice = "reference"
    if choice == "reference":
        torch.set_num_threads(threads)
        return ReferenceKernels()
    if not paths:
        raise ConfigError(f"engine.kernels: {_NOT_BUILT}, or choose reference")
    name = next(iter(paths)) if choice in ("auto", "cpu") else choice
    if name not in paths:
        raise ConfigError(f"engine.kernels: {name} cannot run here; use one of {', '.join(paths)}")
    torch.set_num_threads(1)  # Its idle threads would spin on the cores that ours need.
    kernels = CpuKernels(name, library_file(paths[name]), threads)
    check_against_reference(kernels)
    return kernels


def _checked_triton_kernels() -> Kernels:
    if find_spec("triton") is None:
        raise ConfigError(
            "engine.kernels: triton is not installed; install a CUDA build of torch, which "
            "brings it, or choose cpu"
        )
    from disagg_worker.kernels.triton import TritonKernels
    from disagg_worker.kernels.triton.self_check import check

    kernels = TritonKernels()
    check(kernels)
    return kernels
