"""The choice among the back ends for the host."""

import functools
import logging
import threading

import torch

from disagg_api.errors import ConfigError
from disagg_worker.ops.cpu import CpuKernels
from disagg_worker.ops.cpu.build import library_file
from disagg_worker.ops.cpu.native import usable_paths
from disagg_worker.ops.interface import Kernels
from disagg_worker.ops.self_check import check_against_reference
from disagg_worker.ops.torch import ReferenceKernels
from disagg_worker.utils.resources import usable_cores

logger = logging.getLogger(__name__)

_NOT_BUILT = "the cpu kernels were not built; install a C++17 compiler and reinstall disagg"
_checking = threading.Lock()


def select_kernels(choice: str, threads: int | None) -> Kernels:
    """`choice` is `auto`, `reference`, `cpu`, or one path of it such as `cpu-avx2`.

    Also sets the number of torch's own threads."""
    threads = threads or usable_cores()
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
    with _checking:
        _check_once(name, paths[name], threads)
    return CpuKernels(name, library_file(paths[name]), threads)


@functools.cache
def _check_once(name: str, path: str, threads: int) -> None:
    """A process that loads several models runs the same code for each."""
    check_against_reference(CpuKernels(name, library_file(path), threads))
