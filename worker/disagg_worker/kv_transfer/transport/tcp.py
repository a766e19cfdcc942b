"""The transport for platforms without UCX: the admitted connection carries the bytes itself."""

import asyncio
from collections.abc import Sequence

from disagg_worker.kv_transfer.transport.channel import Channel
from disagg_worker.kv_transfer.transport.interface import Buffer, Link, Transport
from disagg_worker.kv_transfer.transport.messages import (
    HEADER,
    batches,
    check_header,
    header_for,
    on_host,
)
from disagg_worker.kv_transfer.transport.rendezvous import RendezvousTransport, listen


async def open_tcp(host: str) -> Transport:
    return RendezvousTransport("tcp", await listen(host), _make_link)


async def _make_link(channel: Channel) -> Link:
    return TcpLink(channel)


class TcpLink:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def send(self, messages: Sequence[Buffer]) -> None:
        await self._channel.write(header_for(messages))
        for batch in batches(messages):
            await self._channel.write_from(on_host(batch))
            await asyncio.sleep(0)  # With a fast peer, nothing else here lets other tasks run.

    async def receive(self, messages: Sequence[Buffer]) -> None:
        check_header(await self._channel.read(HEADER.size), messages)
        for batch in batches(messages):
            await self._channel.read_into(on_host(batch))
            await asyncio.sleep(0)

    async def close(self) -> None:
        self._channel.close()
