"""Reading from and writing to a client, with a limit on size and on each wait."""

import asyncio
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError, StreamWriter

from disagg_api.errors import Code, RequestError

UPLOAD_TIMEOUT_S = 30.0
WRITE_TIMEOUT_S = 30.0
WRITE_SLICE_BYTES = 64 << 10


async def read_body(request: web.Request, max_bytes: int) -> bytes:
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise RequestError(Code.INVALID_REQUEST, "Content-Encoding: send the body uncompressed")
    _check_size(request.content_length or 0, max_bytes)
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_S):
            while data := await request.content.readany():
                body += data
                _check_size(len(body), max_bytes)
    except TimeoutError:
        message = f"the body did not arrive within {UPLOAD_TIMEOUT_S:g} s"
        raise RequestError(Code.REQUEST_TIMEOUT, message) from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise RequestError(Code.INVALID_REQUEST, "the body's HTTP framing is broken") from None
    return bytes(body)


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        message = f"the body is larger than router.maxBodyBytes, {max_bytes} bytes"
        raise RequestError(Code.BODY_TOO_LARGE, message)


class Sender:
    """Writes a response's body. Raises ConnectionError for a client that is gone or stuck."""

    def __init__(self, writer: StreamWriter, transport: asyncio.Transport) -> None:
        self._writer = writer
        self._transport = transport

    @classmethod
    async def open(cls, request: web.Request, response: web.StreamResponse) -> "Sender":
        transport = request.transport
        if transport is None:
            raise ConnectionResetError("the client has gone")
        # Whatever the kernel does not take at once is then waited for, under the time limit.
        transport.set_write_buffer_limits(high=0)
        return cls(cast(StreamWriter, await response.prepare(request)), transport)

    async def send(self, data: bytes) -> None:
        for start in range(0, len(data), WRITE_SLICE_BYTES):
            await self._writer.write(data[start : start + WRITE_SLICE_BYTES], drain=False)
            if self._transport.get_write_buffer_size():
                await self._wait_for_client()

    async def finish(self) -> None:
        self._writer.set_eof()
        await self._wait_for_client()

    async def _wait_for_client(self) -> None:
        try:
            async with asyncio.timeout(WRITE_TIMEOUT_S):
                await self._writer.drain()
        except TimeoutError:
            self._transport.abort()
            raise ConnectionResetError("the client stopped reading") from None
