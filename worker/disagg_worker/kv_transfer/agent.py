"""A rank's transfer agent, which moves byte spans of that rank's KV pool over transport links.

The leader drives every rank's agent, but KV goes from rank to rank and never through the leader.
"""

from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from disagg_worker.kv_transfer.transport.interface import Handshake, Link, Transport

# Rows of [offset, size] in the pool, in bytes.
Spans: TypeAlias = NDArray[np.int64]


class AgentLink(Protocol):
    """A transport `Link` that is addressed by pool spans, under the same rules.

    The sender opens it with `offer` and `accept`, and the receiver with `connect`. It must be
    closed even if that fails. After a failed or cancelled call, the spans may be reused only once
    `close` has returned.
    """

    async def offer(self) -> bytes: ...

    async def accept(self) -> None: ...

    async def connect(self, handshake: bytes) -> None: ...

    async def send(self, spans: Spans, *, packed: bool) -> None: ...

    async def receive(self, spans: Spans, *, packed: bool) -> None: ...

    async def send_trial(self, data: bytes) -> None: ...

    async def receive_trial(self, size_bytes: int) -> bytes: ...

    async def close(self) -> None: ...


class TransferAgent(Protocol):
    def new_link(self) -> AgentLink: ...


class PoolMemory(Protocol):
    """Turns spans into link messages, for a pool on the host or on a GPU.

    Each span is one message or, if `packed`, all are one. Once a call has ended, even by
    cancellation, only the link may still touch the spans, until it is closed.
    """

    async def send(self, link: Link, spans: Spans, *, packed: bool) -> None: ...

    async def receive(self, link: Link, spans: Spans, *, packed: bool) -> None: ...

    async def send_trial(self, link: Link, data: bytes) -> None:
        """Sends test bytes from the kind of memory that blocks are sent from."""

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


@dataclass(frozen=True, slots=True)
class LocalAgent:
    """The agent of the rank in this process."""

    memory: PoolMemory
    transport: Transport

    def new_link(self) -> AgentLink:
        return _LocalLink(self.memory, self.transport)


class _LocalLink:
    _link: Link

    def __init__(self, memory: PoolMemory, transport: Transport) -> None:
        self._memory = memory
        self._transport = transport
        self._handshake: Handshake | None = None
        self._is_open = False

    async def offer(self) -> bytes:
        self._handshake = self._transport.new_handshake()
        return self._handshake.text

    async def accept(self) -> None:
        assert self._handshake is not None
        self._link, self._is_open = await self._handshake.accepted(), True
        await self._withdraw()

    async def connect(self, handshake: bytes) -> None:
        self._link, self._is_open = await self._transport.connect(handshake), True

    async def send(self, spans: Spans, *, packed: bool) -> None:
        await self._memory.send(self._link, spans, packed=packed)

    async def receive(self, spans: Spans, *, packed: bool) -> None:
        await self._memory.receive(self._link, spans, packed=packed)

    async def send_trial(self, data: bytes) -> None:
        await self._memory.send_trial(self._link, data)

    async def receive_trial(self, size_bytes: int) -> bytes:
        return await self._memory.receive_trial(self._link, size_bytes)

    async def close(self) -> None:
        await self._withdraw()
        if self._is_open:
            await self._link.close()

    async def _withdraw(self) -> None:
        if self._handshake is not None:
            await self._handshake.withdraw()
            self._handshake = None
