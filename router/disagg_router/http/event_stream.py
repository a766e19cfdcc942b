"""Sends a request's output as server-sent events, with a comment whenever it has been quiet."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web

from disagg_api.errors import RequestError
from disagg_router.http.client_io import ResponseWriter
from disagg_router.http.errors import as_request_error
from disagg_router.processing.output_processor import OutputProcessor, Sink
from disagg_router.protocols.base import Delta, ResponseFormatter, Summary

# A stream is looked at this often, so it is never silent for twice as long.
KEEP_ALIVE_S = 10.0
# Headers wait for the first token, so that an early error has its own status. This bounds the wait
# to half of the 60 s after which nginx and AWS's load balancers cut a silent connection.
HEADERS_WAIT_S = 30.0
_KEEP_ALIVE = b": keep-alive\n\n"
_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    # Asks nginx, the usual ingress, not to buffer the chunks.
    "X-Accel-Buffering": "no",
}

# Calls the function, on a thread if these deltas are much to format.
Offload = Callable[[list[Delta], Callable[[], bytes]], Awaitable[bytes]]


class EventStream:
    def __init__(
        self, output: OutputProcessor, formatter: ResponseFormatter, offload: Offload
    ) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._output, self._formatter, self._offload = output, formatter, offload
        self._has_started = False
        # The fast path's writes go unseen. So tokens are counted, less those that wrote nothing.
        self._silent_tokens = self._shown_tokens = 0
        self._look_at = 0.0

    async def send(
        self, http: web.Request, arrived_at: float, summary: Callable[[], Summary]
    ) -> RequestError | None:
        """Returns the error that ended the stream. One that precedes the headers is raised."""
        self._look_at = arrived_at + HEADERS_WAIT_S
        first = await self._next(None)
        self._look_at = asyncio.get_running_loop().time() + KEEP_ALIVE_S
        writer = await ResponseWriter.open(http, self.response)
        error = None
        try:
            await writer.send(first)
            while not self._output.is_finished:
                await writer.send(await self._next(self._sink(writer)))
            ending = self._formatter.stream_end(summary())
        except ConnectionError:
            raise
        except Exception as caught:
            error = as_request_error(caught).with_traceback(None)
            ending = self._formatter.stream_error(error)
        await writer.send(ending)
        await writer.finish()
        return error

    def _sink(self, writer: ResponseWriter) -> Sink | None:
        formatter = self._formatter
        # Logprobs may be too many to format on the event loop.
        if formatter.has_logprobs or not self._has_started:
            return None
        template = formatter.template if formatter.has_template else None
        return Sink(self._format, writer.transport, writer.framing, template)

    async def _next(self, sink: Sink | None) -> bytes:
        """Waits for what the sink does not take, or for the time of a comment."""
        try:
            async with asyncio.timeout_at(self._look_at):
                deltas = await self._output.next_deltas(sink)
        except TimeoutError:
            self._look_at = asyncio.get_running_loop().time() + KEEP_ALIVE_S
            before = self._shown_tokens
            self._shown_tokens = self._output.usage().output_tokens - self._silent_tokens
            return _KEEP_ALIVE if self._shown_tokens == before else b""
        start = b"" if self._has_started else self._formatter.stream_start()
        self._has_started = True
        return start + await self._offload(deltas, lambda: b"".join(map(self._format, deltas)))

    def _format(self, delta: Delta) -> bytes:
        if not (events := self._formatter.stream_delta(delta)):
            self._silent_tokens += delta.end - delta.start
        return events
