"""Reading from and writing to a client, with a limit on size and on each wait."""

import asyncio
import functools
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError, StreamWriter

from disagg_api.errors import Code, RequestError
from disagg_router.processing.output_processor import unframed
from disagg_router.protocols.base import Affixes

UPLOAD_TIMEOUT_S = 30.0
WRITE_TIMEOUT_S = 30.0
WRITE_SLICE_BYTES = 64 << 10
# The bodies in memory may add up to this many of the largest size.
LARGEST_BODIES_AT_ONCE = 16
# Headroom, in bodies, for the clients that hold no more than one body's worth.
RESERVED_BODIES = 2
# This much of each body is not counted, so that large ones cannot keep small ones out.
UNCOUNTED_BODY_BYTES = 64 << 10
_GONE = "the client has gone"


class BodyReader:
    """Reads request bodies, within a limit on each and on their sum.

    Bytes count as they arrive, so a client that only announces a large body takes no room.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._counted_bytes = 0
        self._by_client: Counter[bytes] = Counter()

    @asynccontextmanager
    async def read(self, request: web.Request, client: bytes) -> AsyncIterator[bytearray]:
        """Yields the body, and frees it and its share of the budget at the end of the block."""
        body = bytearray()
        try:
            await self._fill(body, request, client)
            yield body
        finally:
            self._count(client, -_counted(len(body)))
            body.clear()

    async def _fill(self, body: bytearray, request: web.Request, client: bytes) -> None:
        if request.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise RequestError(Code.INVALID_REQUEST, "Content-Encoding: send the body uncompressed")
        self._check_size(request.content_length or 0)
        try:
            async with asyncio.timeout(UPLOAD_TIMEOUT_S):
                while data := await request.content.readany():
                    self._take_room(client, len(body), len(body) + len(data))
                    body += data
        except TimeoutError:
            message = f"the body did not arrive within {UPLOAD_TIMEOUT_S:g} s"
            raise RequestError(Code.REQUEST_TIMEOUT, message) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise RequestError(Code.INVALID_REQUEST, "the body's HTTP framing is broken") from None

    def _take_room(self, client: bytes, old_size: int, new_size: int) -> None:
        self._check_size(new_size)
        more = _counted(new_size) - _counted(old_size)
        is_modest = self._by_client[client] + more <= self._max_bytes
        most = (LARGEST_BODIES_AT_ONCE + RESERVED_BODIES * is_modest) * self._max_bytes
        if more and self._counted_bytes + more > most:
            message = "the router is reading too many large bodies at once; try again later"
            raise RequestError(Code.OVERLOADED, message)
        self._count(client, more)

    def _count(self, client: bytes, more: int) -> None:
        self._counted_bytes += more
        self._by_client[client] += more
        if not self._by_client[client]:
            del self._by_client[client]

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            message = f"the body is larger than router.maxBodyBytes, {self._max_bytes} bytes"
            raise RequestError(Code.BODY_TOO_LARGE, message)


def _counted(size: int) -> int:
    return max(0, size - UNCOUNTED_BODY_BYTES)


@functools.lru_cache(maxsize=4096)
def _chunked(size: int) -> Affixes:
    """Returns HTTP chunk framing. Cached, since formatting costs as much as detokenizing."""
    return b"%x\r\n" % size, b"\r\n"


class ResponseWriter:
    """Writes a response's body. Raises ConnectionError for a client that is gone or stuck."""

    def __init__(self, writer: StreamWriter, transport: asyncio.Transport) -> None:
        self._writer = writer
        self.transport = transport
        # aiohttp writes only from a task, so we frame chunks ourselves. An empty one is the end.
        self.framing = _chunked if writer.chunked else unframed

    @classmethod
    async def open(cls, request: web.Request, response: web.StreamResponse) -> "ResponseWriter":
        transport = request.transport
        if transport is None:
            raise ConnectionResetError(_GONE)
        # Whatever the kernel does not take at once is then waited for, under the time limit.
        # Not 0, at which a TLS transport takes an empty buffer for a full one.
        transport.set_write_buffer_limits(high=1, low=0)
        writer = cast(StreamWriter, await response.prepare(request))
        writer.send_headers()
        return cls(writer, transport)

    async def send(self, data: bytes) -> None:
        """Writes in slices with backpressure, first waiting for any earlier write to drain."""
        await self._wait_for_client()
        for start in range(0, len(data), WRITE_SLICE_BYTES):
            part = data[start : start + WRITE_SLICE_BYTES]
            self.transport.write(part.join(self.framing(len(part))))
            await self._wait_for_client()

    async def finish(self) -> None:
        self._writer.set_eof()
        await self._wait_for_client()

    async def _wait_for_client(self) -> None:
        if self.transport.is_closing():
            raise ConnectionResetError(_GONE)
        if self.transport.get_write_buffer_size():
            try:
                async with asyncio.timeout(WRITE_TIMEOUT_S):
                    await self._writer.drain()
            except TimeoutError:
                self.transport.abort()
                raise ConnectionResetError("the client stopped reading") from None
