"""The buffers between a pool and the disk. A batch's blocks lie end to end in one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from disagg_worker.utils.device_failures import device_failures

if TYPE_CHECKING:
    from torch import Tensor

    from disagg_worker.executor.device import Device


class Staging(Protocol):
    buffer: memoryview

    def copy(self, offsets: Sequence[int], size: int, *, to_pool: bool) -> None:
        """Copies the blocks at these offsets of the pool, and returns once that is done."""


class HostStaging:
    def __init__(self, pool: memoryview, size_bytes: int) -> None:
        # NumPy copies without the GIL.
        self._pool, self._staged = np.frombuffer(pool, np.uint8), np.empty(size_bytes, np.uint8)
        self.buffer = self._staged.data

    def copy(self, offsets: Sequence[int], size: int, *, to_pool: bool) -> None:
        for index, offset in enumerate(offsets):
            block, slot = self._pool[offset:][:size], self._staged[index * size :][:size]
            np.copyto(*((block, slot) if to_pool else (slot, block)))


class DeviceStaging:
    """Pinned memory, and a stream beside the steps'. Blocks need no event: the engine caches one
    only once its step's event has passed."""

    def __init__(self, pool: Tensor, size_bytes: int, device: Device) -> None:
        self._pool, self._staged, self._stream = pool, device.pinned(size_bytes), device.stream()
        self.buffer = self._staged.numpy().data

    def copy(self, offsets: Sequence[int], size: int, *, to_pool: bool) -> None:
        with device_failures():
            with self._stream.current():
                for index, offset in enumerate(offsets):
                    block, slot = self._pool[offset:][:size], self._staged[index * size :][:size]
                    destination, source = (block, slot) if to_pool else (slot, block)
                    destination.copy_(source, non_blocking=True)
            self._stream.record()()
