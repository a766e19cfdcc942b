"""Turns places in the pool into a link's messages, wherever the pool lies."""

from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from disagg_worker.kv_transfer.transport.interface import Link

# Rows of [offset, size], in bytes.
Spans: TypeAlias = NDArray[np.int64]


class PoolMemory(Protocol):
    """Each span is one message or, if `packed`, all are one. Apart from what the link may do until
    it is closed, the spans are left alone once a call has ended, even by cancellation."""

    async def send(self, link: Link, spans: Spans, *, packed: bool) -> None: ...

    async def receive(self, link: Link, spans: Spans, *, packed: bool) -> None: ...

    async def send_trial(self, link: Link, data: bytes) -> None:
        """Sends from the kind of memory that blocks are sent from."""

    async def receive_trial(self, link: Link, size_bytes: int) -> bytes: ...


class HostMemory:
    def __init__(self, pool: memoryview) -> None:
        self._pool = pool

    async def send(self, link: Link, spans: Spans, *, packed: bool) -> None:
        places = self._places(spans)
        await link.send([memoryview(bytearray().join(places))] if packed else places)

    async def receive(self, link: Link, spans: Spans, *, packed: bool) -> None:
        places = self._places(spans)
        if not packed:
            await link.receive(places)
            return
        rest = memoryview(bytearray(sum(map(len, places))))
        await link.receive([rest])
        for place in places:
            place[:], rest = rest[: len(place)], rest[len(place) :]

    async def send_trial(self, link: Link, data: bytes) -> None:
        await link.send([memoryview(bytearray(data))])

    async def receive_trial(self, link: Link, size_bytes: int) -> bytes:
        data = bytearray(size_bytes)
        await link.receive([memoryview(data)])
        return bytes(data)

    def _places(self, spans: Spans) -> list[memoryview]:
        return [self._pool[offset : offset + size] for offset, size in spans.tolist()]
