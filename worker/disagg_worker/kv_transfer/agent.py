"""Each rank's end of a hand-off, as its leader drives it. Data never passes through the leader."""

from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from disagg_worker.kv_transfer.transport.interface import Handshake, Link, Transport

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


class AgentLink(Protocol):
    """A `Link` that moves places in one rank's pool, under the same rules: it raises LinkError,
    one call runs at a time, and after a failed or cancelled call the places are safe only once
    `close` has returned."""

    async def send(self, spans: Spans, *, packed: bool) -> None: ...

    async def receive(self, spans: Spans, *, packed: bool) -> None: ...

    async def send_trial(self, data: bytes) -> None: ...

    async def receive_trial(self, size_bytes: int) -> bytes: ...

    async def close(self) -> None: ...


class PoolHandshake(Protocol):
    """As `Handshake`."""

    @property
    def text(self) -> bytes: ...

    async def accepted(self) -> AgentLink: ...

    async def withdraw(self) -> None: ...


class TransferAgent(Protocol):
    """Cancelling either call leaks nothing."""

    async def new_handshake(self) -> PoolHandshake: ...

    async def connect(self, handshake: bytes) -> AgentLink: ...


@dataclass(frozen=True, slots=True)
class LocalAgent:
    """That of the rank in this process."""

    memory: PoolMemory
    transport: Transport

    async def new_handshake(self) -> PoolHandshake:
        return _LocalHandshake(self.memory, self.transport.new_handshake())

    async def connect(self, handshake: bytes) -> AgentLink:
        return _LocalLink(self.memory, await self.transport.connect(handshake))


@dataclass(frozen=True, slots=True)
class _LocalHandshake:
    memory: PoolMemory
    handshake: Handshake

    @property
    def text(self) -> bytes:
        return self.handshake.text

    async def accepted(self) -> AgentLink:
        return _LocalLink(self.memory, await self.handshake.accepted())

    async def withdraw(self) -> None:
        await self.handshake.withdraw()


@dataclass(frozen=True, slots=True)
class _LocalLink:
    memory: PoolMemory
    link: Link

    async def send(self, spans: Spans, *, packed: bool) -> None:
        await self.memory.send(self.link, spans, packed=packed)

    async def receive(self, spans: Spans, *, packed: bool) -> None:
        await self.memory.receive(self.link, spans, packed=packed)

    async def send_trial(self, data: bytes) -> None:
        await self.memory.send_trial(self.link, data)

    async def receive_trial(self, size_bytes: int) -> bytes:
        return await self.memory.receive_trial(self.link, size_bytes)

    async def close(self) -> None:
        await self.link.close()
