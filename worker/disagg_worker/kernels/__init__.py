"""The compute back ends, and the choice among them."""

import torch

from disagg_worker.kernels.cores import usable_cores
from disagg_worker.kernels.interface import Kernels
from disagg_worker.kernels.reference import ReferenceKernels


def select_kernels(choice: str, threads: int | None) -> Kernels:
    """`choice` is the spec's `engine.kernels`. Also sets the number of torch's own threads."""
    torch.set_num_threads(threads or usable_cores())
    return ReferenceKernels()
