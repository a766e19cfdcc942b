"""Memory of a link's own, which holds one batch, so that a library never sees a caller's buffer."""

import ctypes
import mmap
import weakref
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from disagg_worker.kv_transfer.transport.interface import Buffer, DeviceBuffer
from disagg_worker.kv_transfer.transport.messages import BATCH_BYTES, on_host
from disagg_worker.utils import cuda_driver


class HostWindow:
    """Its pages cost nothing until a batch has reached them."""

    def __init__(self) -> None:
        self._bytes = memoryview(mmap.mmap(-1, BATCH_BYTES, flags=mmap.MAP_PRIVATE))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._bytes))

    def fill(self, batch: Sequence[Buffer]) -> None:
        offset = 0
        for piece in on_host(batch):
            self._bytes[offset : offset + len(piece)] = piece
            offset += len(piece)

    def drain(self, batch: Sequence[Buffer]) -> None:
        offset = 0
        for piece in on_host(batch):
            piece[:] = self._bytes[offset : offset + len(piece)]
            offset += len(piece)


class DeviceWindow:
    def __init__(self) -> None:
        self.address = cuda_driver.allocate(BATCH_BYTES)
        weakref.finalize(self, cuda_driver.free, self.address).atexit = False

    def fill(self, batch: Sequence[Buffer]) -> None:
        cuda_driver.copy([(own, piece, size) for own, piece, size in self._places(batch)])

    def drain(self, batch: Sequence[Buffer]) -> None:
        cuda_driver.copy([(piece, own, size) for own, piece, size in self._places(batch)])

    def _places(self, batch: Sequence[Buffer]) -> Iterator[tuple[int, int, int]]:
        address = self.address
        for piece in batch:
            assert isinstance(piece, DeviceBuffer), "a GPU's link is given only its memory"
            yield address, piece.address, len(piece)
            address += len(piece)


Window: TypeAlias = HostWindow | DeviceWindow
