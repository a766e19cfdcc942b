r"""The NIXL transport: one-sided reads from the sender's window into the receiver's.

NIXL cannot abort a read, so it never sees a caller's buffer. Each end registers one window, once,
and copies batches through it. A read that lands late hits a window that outlives its agent.

Without RDMA a read moves only while both agents are polled, and nothing tells when to poll them.
So the two ends take turns over the admitted TCP connection, and each sleeps while it is the
other's turn, or the other is frozen:

    sender                     receiver
    header of sizes     ->     checks it
    FILLED              ->     starts the read      \
    polls               <-     POLL                  |  for each batch, with POLL and
    POLLED              ->     polls                 |  POLLED until the read is done
                        <-     RECEIVED             /
    HELD                ->     returns

The sender fills as many batches ahead as the link has slots, and the receiver starts each one's
read as soon as it hears of it. RECEIVED frees the oldest batch's slot.

A receiver that thaws may read the memory of a sender that has closed. HELD says that the sender
had not, so such bytes never count as received.

Over TCP, UCX only emulates a read or a write, and ends the process that answers one if the other
has just gone. So NIXL is given no TCP, and where it then has no route, the connection itself
carries the bytes.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from disagg_worker.kv_transfer.transport.interface import Buffer, Link, LinkError, Routes
from disagg_worker.kv_transfer.transport.nixl_library import MORE_DETAIL, Agent, Nixl
from disagg_worker.kv_transfer.transport.tcp import (
    HEADER,
    Channel,
    TcpLink,
    batches,
    check_header,
    header_for,
)
from disagg_worker.kv_transfer.transport.ucx_library import with_memlock_advice

log = logging.getLogger(__name__)

_FILLED, _POLL, _POLLED, _RECEIVED, _HELD = b"F", b"?", b"!", b"R", b"H"
# A read that takes more turns than this is waiting for the network.
_PROMPT_TURNS = 256
_PAUSE_S = 0.001


async def make_link(nixl: Nixl, routes: Routes, warned_of: set[str], channel: Channel) -> Link:
    if await _both(channel, nixl.has_transports):
        with _as_link_error(nixl):
            link = NixlLink(nixl, await nixl.new_agent(), channel)
        try:
            if await _both(channel, await link.open()):
                # NIXL does not say which of the two.
                routes.add(channel.peer_host(), ["nixl/shm-or-rdma"])
                return link
        except BaseException:
            await link.close()
            raise
        link.give_up_agent()
    if nixl.cuda:
        raise LinkError(
            f"NIXL has neither shared memory nor RDMA to {channel.peer_host()}; give the workers "
            "RDMA devices other than EFA, or set engine.transport to ucx"
        )
    return _LinkWithoutRoute(channel, warned_of)


async def _both(channel: Channel, holds_here: bool) -> bool:
    await channel.write(bytes([holds_here]))
    return await channel.read(1) == b"\x01" and holds_here


class _LinkWithoutRoute(TcpLink):
    def __init__(self, channel: Channel, warned_of: set[str]) -> None:
        super().__init__(channel)
        self._peer_host = channel.peer_host()
        self._warned_of = warned_of

    async def receive(self, messages: Sequence[Buffer]) -> None:
        await super().receive(messages)
        if self._peer_host not in self._warned_of:
            self._warned_of.add(self._peer_host)
            log.warning(
                "KV comes from %s over TCP (tcp/socket): NIXL has neither shared memory nor RDMA "
                "to it",
                self._peer_host,
            )


class NixlLink:
    def __init__(self, nixl: Nixl, agent: Agent, channel: Channel) -> None:
        self._nixl = nixl
        self._agent_while_open: Agent | None = agent
        self._channel = channel

    async def open(self) -> bool:
        """Exchanges agent metadata, and returns whether this end has a route to the peer."""
        with _as_link_error(self._nixl):
            greeting = await self._channel.exchange(self._agent.greeting())
            return self._agent.meet(greeting)

    async def send(self, messages: Sequence[Buffer]) -> None:
        with _as_link_error(self._nixl):
            await self._channel.write(header_for(messages))
            cut, slots = list(batches(messages)), self._agent.slots
            for number, batch in enumerate(cut):
                if number >= slots:
                    await self._serve_oldest_read()
                self._agent.window.fill(number % slots, batch)
                await self._channel.write(_FILLED)
                await asyncio.sleep(0)
            for _ in cut[-slots:]:
                await self._serve_oldest_read()
            await self._channel.write(_HELD)

    async def receive(self, messages: Sequence[Buffer]) -> None:
        with _as_link_error(self._nixl):
            check_header(await self._channel.read(HEADER.size), messages)
            cut, slots = list(batches(messages)), self._agent.slots
            reads = [(number % slots, sum(map(len, batch))) for number, batch in enumerate(cut)]
            # The reads whose slots are free at this end, and which wait for the sender's FILLED.
            due = deque(reads[:slots])
            for number, batch in enumerate(cut):
                if not self._agent.is_reading:
                    self._start_read(await self._hear(_FILLED), due)
                await self._finish_oldest_read(due)
                await self._channel.write(_RECEIVED)
                self._agent.window.drain(number % slots, batch)
                due.extend(reads[number + slots : number + slots + 1])
                await asyncio.sleep(0)
            await self._hear(_HELD)

    async def close(self) -> None:
        self._channel.close()
        self.give_up_agent()

    def give_up_agent(self) -> None:
        agent, self._agent_while_open = self._agent_while_open, None
        if agent is not None:
            self._nixl.destroy_later(agent)

    @property
    def _agent(self) -> Agent:
        """The NIXL agent. Read it again after every await, as another task may close the link."""
        if self._agent_while_open is None:
            raise LinkError("the link is closed")
        return self._agent_while_open

    async def _serve_oldest_read(self) -> None:
        while await self._hear(_POLL, _RECEIVED) == _POLL:
            self._agent.poll()
            await self._channel.write(_POLLED)

    def _start_read(self, heard: bytes, due: deque[tuple[int, int]]) -> None:
        if heard != _FILLED or not due:
            raise LinkError(f"the peer said {heard!r} out of turn")
        self._agent.start_read(*due.popleft())

    async def _finish_oldest_read(self, due: deque[tuple[int, int]]) -> None:
        """Meanwhile, starts the read of each further batch that the sender has filled."""
        while heard := self._channel.read_nowait(1):
            self._start_read(heard, due)
        for turn in itertools.count():
            if self._agent.finish_read():
                return
            if turn >= _PROMPT_TURNS:
                await self._channel.wait(timeout_s=_PAUSE_S)
            await self._channel.write(_POLL)
            while (heard := await self._hear(_POLLED, _FILLED)) == _FILLED:
                self._start_read(heard, due)

    async def _hear(self, *due: bytes) -> bytes:
        await asyncio.sleep(0)  # With a fast peer, nothing else here lets other tasks run.
        heard = await self._channel.read(1)
        if heard not in due:
            raise LinkError(f"the peer said {heard!r} out of turn")
        return heard


@contextmanager
def _as_link_error(nixl: Nixl) -> Iterator[None]:
    try:
        yield
    except nixl.errors as error:
        raise LinkError(with_memlock_advice(f"NIXL failed: {error} ({MORE_DETAIL})")) from None
