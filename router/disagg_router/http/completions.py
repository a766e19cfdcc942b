"""The two routes that generate: /v1/completions and /v1/chat/completions."""

import asyncio
from concurrent.futures import Executor, Future
from contextlib import ExitStack

import orjson
from aiohttp import web

from disagg_api.errors import Code, RequestError
from disagg_api.spec import Spec
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.dispatch.generation import Job
from disagg_router.http.answer import Answer, Delta
from disagg_router.http.client_io import Bodies, Sender
from disagg_router.http.errors import as_request_error, check_model
from disagg_router.http.jobs import build_jobs
from disagg_router.http.replies import DONE_EVENT, Reply, error_body, event
from disagg_router.http.schema import (
    ChatRequest,
    CompletionRequest,
    StreamOptions,
    check_complexity,
    parse,
)
from disagg_router.telemetry.meter import MAX_LOGGED_PROMPT_CHARS, RequestMeter, Telemetry
from disagg_router.text.tokenizer import Tokenizer

# A body up to this size is tokenized in about a millisecond, and need not wait for a thread.
INLINE_BODY_BYTES = 2048

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    # Asks nginx, the usual ingress, not to collect the chunks.
    "X-Accel-Buffering": "no",
}


class Completions:
    def __init__(
        self,
        spec: Spec,
        dispatcher: Dispatcher,
        tokenizer: Future[Tokenizer],
        threads: Executor,
        telemetry: Telemetry,
    ) -> None:
        self._spec = spec
        self._dispatcher = dispatcher
        self._tokenizer = tokenizer
        self._threads = threads
        self._telemetry = telemetry
        self._bodies = Bodies(spec.router.max_body_bytes)

    @property
    def _max_seq_len(self) -> int:
        return self._dispatcher.fleet.max_seq_len or self._tokenizer.result().max_positions

    async def text(self, request: web.Request) -> web.StreamResponse:
        return await self._handle(request, chat=False)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._handle(request, chat=True)

    async def _handle(self, request: web.Request, *, chat: bool) -> web.StreamResponse:
        meter = RequestMeter(self._telemetry, request.headers, chat=chat)
        try:
            return await self._generate(request, meter, chat=chat)
        except (asyncio.CancelledError, ConnectionError):
            meter.end("cancelled")
            raise
        except Exception as error:
            meter.end((error.code if isinstance(error, RequestError) else Code.INTERNAL).value)
            raise

    async def _generate(
        self, request: web.Request, meter: RequestMeter, *, chat: bool
    ) -> web.StreamResponse:
        # Under overload, a refusal should not even cost reading the body.
        self._dispatcher.check_room(1)
        with ExitStack() as admitted:
            async with self._bodies.read(request) as raw:
                answer, reply, stream = await self._start(raw, admitted, meter, chat=chat)
            if stream is None:
                return await _send_whole(request, answer, reply, meter)
            return await _send_stream(request, answer, reply, stream, meter)

    async def _start(
        self, raw: bytearray, admitted: ExitStack, meter: RequestMeter, *, chat: bool
    ) -> tuple[Answer, Reply, StreamOptions | None]:
        """Keeps nothing of the body's text, which may be far larger than its tokens."""
        check_complexity(raw, self._max_seq_len)
        body = parse(ChatRequest, raw) if chat else parse(CompletionRequest, raw)
        model = self._spec.served_name
        check_model(body.model or model, model)
        admission = admitted.enter_context(self._dispatcher.admit(body.prompt_count * body.n))
        jobs = await self._build_jobs(body, len(raw), meter.traceparent)
        token_bytes = self._tokenizer.result().token_bytes
        if self._spec.router.request_log == "withPrompts":
            spelled = map(token_bytes.__getitem__, jobs[0].prompt[:MAX_LOGGED_PROMPT_CHARS])
            meter.note_prompt(b"".join(spelled).decode(errors="replace"))
        answer = Answer(self._dispatcher, admission, jobs, token_bytes, body.stop, meter)
        reply = Reply(
            meter.id,
            model,
            chat=chat,
            stream=body.stream,
            with_token_ids=body.return_token_ids,
            stats=meter.figures if body.return_stats else None,
        )
        return answer, reply, body.stream_options if body.stream else None

    async def _build_jobs(
        self, body: CompletionRequest | ChatRequest, size: int, traceparent: str
    ) -> list[Job]:
        tokenizer, max_seq_len = self._tokenizer.result(), self._max_seq_len
        if size <= INLINE_BODY_BYTES:
            return build_jobs(body, tokenizer, max_seq_len, traceparent)
        building = self._threads.submit(build_jobs, body, tokenizer, max_seq_len, traceparent)
        return await asyncio.wrap_future(building)


async def _send_whole(
    request: web.Request, answer: Answer, reply: Reply, meter: RequestMeter
) -> web.StreamResponse:
    data = orjson.dumps(reply.last(await answer.whole(), answer.usage()))
    response = web.StreamResponse(
        headers={"Content-Type": "application/json", "X-Request-Id": meter.id}
    )
    response.content_length = len(data)
    sender = await Sender.open(request, response)
    await sender.send(data)
    await sender.finish()
    meter.end("ok")
    return response


async def _send_stream(
    request: web.Request, answer: Answer, reply: Reply, options: StreamOptions, meter: RequestMeter
) -> web.StreamResponse:
    def chunks(deltas: list[Delta]) -> bytes:
        usage = answer.usage() if options.continuous_usage_stats else None
        return b"".join([event(reply.body((d,), usage)) for d in deltas if reply.says_something(d)])

    # The headers wait for the first token, so that an early error gets its own status.
    first = await answer.next_deltas()
    response = web.StreamResponse(headers=_STREAM_HEADERS | {"X-Request-Id": meter.id})
    sender = await Sender.open(request, response)
    try:
        await sender.send(chunks(first))
        while not answer.is_complete:
            await sender.send(chunks(await answer.next_deltas()))
        has_summary = options.include_usage or reply.has_stats
        summary = event(reply.last((), answer.usage())) if has_summary else b""
        outcome, ending = "ok", summary + DONE_EVENT
    except ConnectionError:
        raise
    except Exception as caught:
        error = as_request_error(caught)
        outcome, ending = error.code.value, event(error_body(error))
    await sender.send(ending)
    await sender.finish()
    meter.end(outcome)
    return response
