"""Moves spans of a pool that lies on a device, through a buffer of each call's own.

One kernel gathers the spans into the buffer, or scatters them from it, on a stream beside the
steps'. So a link registers a few megabytes and not the pool, and never touches a block: a late
write after a failure lands in a buffer that the link itself keeps allocated. Buffers come from
torch's caching allocators. A fixed set would let a frozen peer keep them from everyone else.

Blocks need no event here. The engine offers them only once a step's event has passed, and each
call returns only once its own has.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import TypeVar

import torch
from torch import Tensor

from disagg_worker.executor.device import Device
from disagg_worker.kv_transfer.agent import Spans
from disagg_worker.kv_transfer.transport.interface import Buffer, DeviceBuffer, Link, LinkError
from disagg_worker.ops.triton.copies import copy_spans
from disagg_worker.utils.device_failures import device_failures
from disagg_worker.utils.tasks import uninterrupted

T = TypeVar("T")


class DeviceMemory:
    """With `direct`, links are given device memory. Without it, they get a pinned copy."""

    def __init__(self, device: Device, pool: Tensor, *, direct: bool) -> None:
        self._device = device
        self._pool = pool
        self._direct = direct
        # Urgent, or a gather would queue behind the step whose first layers it is to send.
        self._stream = device.stream(urgent=True)
        self._thread = ThreadPoolExecutor(1, "transfer")

    async def send(self, link: Link, spans: Spans, *, packed: bool) -> None:
        await self._send(
            link,
            _sizes(spans, packed),
            lambda data: copy_spans(self._pool, spans, data, to_pool=False),
        )

    async def receive(self, link: Link, spans: Spans, *, packed: bool) -> None:
        await self._receive(
            link,
            _sizes(spans, packed),
            lambda data: copy_spans(self._pool, spans, data, to_pool=True),
        )

    async def send_trial(self, link: Link, data: bytes) -> None:
        source = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        await self._send(link, [len(data)], lambda staged: staged.copy_(source))

    async def receive_trial(self, link: Link, size_bytes: int) -> bytes:
        arrived = torch.empty(size_bytes, dtype=torch.uint8)
        await self._receive(link, [size_bytes], arrived.copy_)
        return arrived.numpy().tobytes()

    async def _send(self, link: Link, sizes: list[int], fill: Callable[[Tensor], object]) -> None:
        def stage() -> Tensor:
            data = self._on_device(sum(sizes))
            fill(data)
            if self._direct:
                return data
            return self._device.pinned(len(data)).copy_(data, non_blocking=True)

        await link.send(self._messages(await self._on_stream(stage), sizes))

    async def _receive(
        self, link: Link, sizes: list[int], drain: Callable[[Tensor], object]
    ) -> None:
        allocate = self._on_device if self._direct else self._device.pinned
        data = await self._on_stream(lambda: allocate(sum(sizes)))
        await link.receive(self._messages(data, sizes))

        def unstage() -> None:
            if self._direct:
                drain(data)
            else:
                drain(self._on_device(len(data)).copy_(data, non_blocking=True))

        await self._on_stream(unstage)

    def _on_device(self, size_bytes: int) -> Tensor:
        """In a few sizes only, so that the allocator reuses what UCX has already registered."""
        rounded = 1 << (size_bytes - 1).bit_length()
        return torch.empty(rounded, dtype=torch.uint8, device=self._device.where)[:size_bytes]

    def _messages(self, data: Tensor, sizes: list[int]) -> list[Buffer]:
        whole: Buffer = (
            DeviceBuffer(data.data_ptr(), data.nbytes, data) if self._direct else data.numpy().data
        )
        return [whole[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]

    async def _on_stream(self, launch: Callable[[], T]) -> T:
        """Returns, even if cancelled, only once the device has done all that was launched."""

        results: list[T] = []

        def run() -> None:
            with device_failures():
                try:
                    with self._stream.current():
                        results.append(launch())
                finally:
                    self._stream.record()()

        try:
            await uninterrupted(asyncio.wrap_future(self._thread.submit(run)))
        except MemoryError as error:
            raise LinkError(
                f"no memory is left for a transfer; lower engine.kvCache.memoryFraction ({error})"
            ) from error
        return results.pop()


def _sizes(spans: Spans, packed: bool) -> list[int]:
    """Returns the message sizes, which must match those of a peer whose pool is on the host."""
    sizes: list[int] = [int(spans[:, 1].sum())] if packed else spans[:, 1].tolist()
    return sizes
