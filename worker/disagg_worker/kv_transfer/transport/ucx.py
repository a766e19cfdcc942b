"""The UCX transport: shared memory and CMA on one machine, RDMA or TCP between machines.

Each link has a UCX context and worker of its own, at under 1 MB. Links on one worker would share a
shared-memory queue, which a peer that dies in mid-write blocks for all. Links in one context would
share memory registrations, and an aborted send would wait for every other send from those pages.

The admitted TCP connection stays open. It reports a dead peer at once, and frames each call:

    sender                     receiver
    header of sizes     ->     checks it
          the messages, over UCX, several at a time
                        <-     RECEIVED
    HELD                ->     returns

The receiver pulls, and nothing can stop one that thaws from reading the memory of a sender that
has closed. HELD says that the sender had not, so such bytes never count as received.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from disagg_worker.kv_transfer.transport.interface import (
    Buffer,
    DeviceBuffer,
    Link,
    LinkError,
    Routes,
    UnsafeBuffersError,
)
from disagg_worker.kv_transfer.transport.tcp import (
    HEADER,
    Channel,
    batches,
    check_header,
    header_for,
)
from disagg_worker.kv_transfer.transport.ucx_library import MORE_DETAIL, Ucx, with_memlock_advice
from disagg_worker.kv_transfer.transport.ucx_requests import TAG, Piece, Requests
from disagg_worker.kv_transfer.transport.ucx_routes import describe_endpoint, resources_in_use

_RECEIVED = b"R"
_HELD = b"H"
_PROMPT_RETRIES = 16
_PAUSE_STEP_S = 0.001
_LONGEST_PAUSE_S = 0.05
# Counted and not timed, as this process may be frozen between any two of them.
_ABORT_ATTEMPTS = 2000


async def make_link(ucx: Ucx, routes: Routes, channel: Channel) -> Link:
    link = UcxLink(ucx, routes, channel)
    try:
        await link.open()
    except BaseException:
        await link.close()
        raise
    return link


class UcxLink:
    def __init__(self, ucx: Ucx, routes: Routes, channel: Channel) -> None:
        self._ucx = ucx
        self._routes = routes
        self._channel = channel
        self._worker: Any = None
        self._endpoint: Any = None
        self._requests = Requests(ucx.calls)
        self._inbox = b""
        self._logged_kinds: set[type[Buffer]] = set()

    async def open(self) -> None:
        with self._as_link_error():
            self._worker = await self._ucx.new_worker()
            address = await self._channel.exchange(bytes(self._worker.address))
            peer = self._ucx.api.UCXAddress.create_from_buffer(address)
            self._endpoint = self._worker.create_endpoint_from_worker_address(
                peer, endpoint_error_handling=True
            )

    async def send(self, messages: Sequence[Buffer]) -> None:
        with self._as_link_error():
            await self._channel.write(header_for(messages))
            await self._transfer(self._located(messages), sending=True)
            await self._expect(_RECEIVED)
            self._log_route(messages, sending=True)
            await self._channel.write(_HELD)

    async def receive(self, messages: Sequence[Buffer]) -> None:
        with self._as_link_error():
            # All at once: after each copy, this would start with empty processor caches.
            located = list(self._located(messages))
            check_header(await self._channel.read(HEADER.size), messages)
            await self._transfer(located, sending=False)
            self._log_route(messages, sending=False)
            await self._channel.write(_RECEIVED)
            await self._expect(_HELD)

    async def close(self) -> None:
        """Awaits nothing, so that it cannot be cancelled half-way."""
        self._channel.close()
        if self._endpoint is not None:
            self._requests.cancel(self._worker.handle)
            # Unlike `close`, which flushes to the peer, this aborts and returns at once.
            self._endpoint.close_blocking()
            self._finish_aborted_requests()
            # Drop unread messages: the worker's destructor would wait for them, maybe for ever.
            while self._worker.tag_probe(self._ucx.api.UCXXTag(TAG), remove=True).matched:
                pass
        if self._worker is not None:
            last_references = [self._endpoint, self._worker]
            self._endpoint = self._worker = None
            self._ucx.destroy_later(last_references)

    def _log_route(self, messages: Sequence[Buffer], *, sending: bool) -> None:
        """Logs the transport, which UCX picks at the first transfer from each kind of memory."""
        if not messages or type(messages[0]) in self._logged_kinds:
            return
        self._logged_kinds.add(type(messages[0]))
        peer = self._channel.peer_host()
        # UCXX gives up the handle of an endpoint that has failed.
        if handle := self._endpoint.handle:
            on_gpu = isinstance(messages[0], DeviceBuffer)
            description = describe_endpoint(handle)
            self._ucx.routes.note(peer, description, sending=sending, on_gpu=on_gpu)
            self._routes.add(peer, resources_in_use(description, on_gpu=on_gpu))

    def _finish_aborted_requests(self) -> None:
        """Polls until aborted requests release their buffers, which never depends on the peer."""
        for attempt in range(_ABORT_ATTEMPTS):
            if self._requests.all_ended():
                return
            time.sleep(0 if attempt < _PROMPT_RETRIES else _PAUSE_STEP_S)
            self._worker.progress()
        raise UnsafeBuffersError("UCX did not abort a closed link, and may still write its blocks")

    def _located(self, messages: Sequence[Buffer]) -> Iterator[list[Piece]]:
        return map(self._requests.locate, batches(messages))

    async def _transfer(self, located: Iterable[list[Piece]], *, sending: bool) -> None:
        for batch in located:
            await self._progress_until(partial(self._requests.has_room_for, batch))
            self._post(batch, sending=sending)
            await asyncio.sleep(0)  # With a fast peer, nothing else here lets other tasks run.
        await self._progress_until(self._requests.all_done)

    def _post(self, batch: Sequence[Piece], *, sending: bool) -> None:
        self._channel.check_open()
        self._endpoint.raise_on_error()
        if sending:
            self._requests.send(self._endpoint.handle, batch)
        else:
            self._requests.receive(self._worker.handle, batch)

    async def _expect(self, word: bytes) -> None:
        await self._progress_until(lambda: bool(self._inbox))
        heard, self._inbox = self._inbox, b""
        if heard != word:
            raise LinkError(f"the peer said {heard!r} where {word!r} was due")

    async def _progress_until(self, done: Callable[[], bool]) -> None:
        refusals = 0
        while True:
            self._channel.check_open()
            self._worker.progress()
            self._inbox += self._channel.read_nowait(1)
            if done():
                return
            self._endpoint.raise_on_error()
            if self._worker.progress_once():
                await asyncio.sleep(0)
            elif self._worker.arm():
                refusals = 0
                await self._channel.wait(also_fd=self._worker.epoll_file_descriptor)
            else:
                refusals += 1
                await self._channel.wait(timeout_s=_pause_s(refusals))

    @contextmanager
    def _as_link_error(self) -> Iterator[None]:
        try:
            yield
        except (self._ucx.api.UCXError, OSError) as error:
            raise LinkError(with_memlock_advice(f"UCX failed: {error} ({MORE_DETAIL})")) from None


def _pause_s(refusals: int) -> float:
    """Returns the polling back-off for when the UCX worker cannot be armed. That happens after an
    event, but also for as long as a peer's queue is full or a frozen peer's message is half
    written."""
    return min(max(0, refusals - _PROMPT_RETRIES) * _PAUSE_STEP_S, _LONGEST_PAUSE_S)
