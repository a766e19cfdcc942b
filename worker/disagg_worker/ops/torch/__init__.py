"""The kernels in plain torch: the oracle for every other back end.

Each operation computes in float64 and rounds once to float32. Torch's order of summation varies
with the batch, but that rounding hides the difference in all but about one value in 10^8.
"""

import torch

from disagg_worker.ops.interface import Forward
from disagg_worker.ops.torch.attention import AttentionOperations
from disagg_worker.ops.torch.compressed import ReferenceCompressed
from disagg_worker.ops.torch.experts import ExpertOperations
from disagg_worker.ops.torch.matrices import MatrixOperations
from disagg_worker.ops.torch.rows import RowOperations


class ReferenceKernels(RowOperations, MatrixOperations, ExpertOperations, AttentionOperations):
    """On the `meta` device it can pack a model of any size, but not run it."""

    name = "reference"
    compressed = ReferenceCompressed()

    def __init__(self, device: str = "cpu") -> None:
        self.device = torch.device(device)

    def compile(self, forward: Forward, *, max_rows: int, max_outputs: int) -> Forward:
        return forward
