"""Memory for weights and activations, on huge pages where the system grants them.

A decode step reads every weight once, and with small pages it would miss the TLB every 4 KiB.
Most weights are smaller than a huge page, so they are cut from larger regions.
"""

import contextlib
import mmap
import sys

import torch
from torch import Tensor

_REGION_BYTES = 64 << 20
_ALIGNMENT_BYTES = 128


class Arena:
    """Pages cost nothing until they are touched. A region is freed with its last tensor."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, size_bytes: int) -> Tensor:
        aligned_bytes = size_bytes + -size_bytes % _ALIGNMENT_BYTES
        if aligned_bytes > len(self._free):
            if aligned_bytes > _REGION_BYTES // 4:  # What is left here still serves small ones.
                return _map_region(size_bytes)
            self._free = _map_region(_REGION_BYTES)
        taken, self._free = self._free[:size_bytes], self._free[aligned_bytes:]
        return taken

    def floats(self, rows: int, columns: int) -> Tensor:
        if not rows * columns:
            return torch.empty(rows, columns, dtype=torch.float32)
        memory = self.allocate(rows * columns * torch.float32.itemsize)
        return memory.view(torch.float32).view(rows, columns)


def _map_region(size_bytes: int) -> Tensor:
    try:
        region = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot map {size_bytes >> 20} MiB: {error.strerror}") from error
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The kernel was built without huge pages.
            region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)
