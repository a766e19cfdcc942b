"""The two routes that generate: /v1/completions and /v1/chat/completions.

A body becomes an `Order`, an `Answer` follows that through the dispatcher, and a `Reply` words it.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from typing import TypeVar

import orjson
from aiohttp import web

from disagg_api.errors import Code, RequestError
from disagg_api.spec import Spec
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.grammar.compiler import GrammarCompiler
from disagg_router.http.answer import Answer
from disagg_router.http.choice import Delta
from disagg_router.http.client_io import Bodies, Sender
from disagg_router.http.errors import as_request_error, check_model
from disagg_router.http.logprobs import LogprobWriter
from disagg_router.http.order import Body, Order, build_order
from disagg_router.http.pump import Pump
from disagg_router.http.replies import DONE_EVENT, Reply, event
from disagg_router.schema.requests import ChatRequest, CompletionRequest
from disagg_router.schema.strict import check_complexity, load_json, parse
from disagg_router.telemetry.meter import MAX_LOGGED_PROMPT_CHARS, RequestMeter, Telemetry
from disagg_router.text.tokenizer import Tokenizer

# A body up to this size is tokenized in about a millisecond, and need not wait for a thread.
INLINE_BODY_BYTES = 2048
# Likewise, the logprobs of this many tokens are written.
INLINE_SCORED_TOKENS = 32

T = TypeVar("T")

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
        bodies: Bodies,
        grammars: GrammarCompiler,
        telemetry: Telemetry,
    ) -> None:
        self._spec = spec
        self._dispatcher = dispatcher
        self._tokenizer = tokenizer
        self._threads = threads
        self._telemetry = telemetry
        self._bodies = bodies
        self._grammars = grammars
        self._pump = Pump(after_round=telemetry.metrics.chunks.tidy)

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
                answer, reply = await self._start(raw, admitted, meter, chat=chat)
            send = self._send_stream if reply.stream else self._send_whole
            return await send(request, answer, reply, meter)

    async def _start(
        self, raw: bytearray, admitted: ExitStack, meter: RequestMeter, *, chat: bool
    ) -> tuple[Answer, Reply]:
        """Keeps nothing of the body's text, which may be far larger than its tokens."""
        check_complexity(raw, self._max_seq_len)
        data = load_json(raw)
        body = parse(ChatRequest, data) if chat else parse(CompletionRequest, data)
        model = self._spec.served_name
        if not self._spec.router.any_model:
            check_model(body.model or model, model)
        admission = admitted.enter_context(self._dispatcher.admit(body.prompt_count * body.n))
        order = await self._order(body, len(raw), meter.traceparent)
        tokenizer = self._tokenizer.result()
        if self._spec.router.request_log == "withPrompts":
            start = order.jobs[0].prompt[:MAX_LOGGED_PROMPT_CHARS]
            meter.note_prompt(tokenizer.decode(start, skip_special_tokens=False))
        logprobs = LogprobWriter(tokenizer.spelled_bytes, order.token_bytes)
        answer = Answer(self._dispatcher, admission, order, meter, self._pump)
        return answer, Reply(body, model, meter, logprobs, answer.usage)

    async def _order(self, body: Body, size: int, traceparent: str) -> Order:
        tokenizer, max_seq_len = self._tokenizer.result(), self._max_seq_len
        order = await self._do(
            lambda: build_order(body, tokenizer, max_seq_len, traceparent),
            slow=size > INLINE_BODY_BYTES,
        )
        if order.constraint is None:
            return order
        param, source = order.constraint
        return order.with_grammar(await self._grammars.compile(source, param))

    async def _do(self, work: Callable[[], T], *, slow: bool) -> T:
        return await asyncio.wrap_future(self._threads.submit(work)) if slow else work()

    async def _send_whole(
        self, request: web.Request, answer: Answer, reply: Reply, meter: RequestMeter
    ) -> web.StreamResponse:
        deltas = await answer.whole(reply.logprobs_per_token)
        usage, stats = answer.usage(), reply.stats()
        data = await self._do(
            lambda: orjson.dumps(reply.body(deltas, usage) | stats), slow=_is_slow(reply, deltas)
        )
        headers = {"Content-Type": "application/json", "X-Request-Id": meter.id}
        response = web.StreamResponse(headers=headers)
        response.content_length = len(data)
        sender = await Sender.open(request, response)
        await sender.send(data)
        await sender.finish()
        meter.end("ok")
        return response

    async def _send_stream(
        self, request: web.Request, answer: Answer, reply: Reply, meter: RequestMeter
    ) -> web.StreamResponse:
        options = reply.stream
        assert options is not None

        async def chunks(deltas: list[Delta]) -> bytes:
            return await self._do(
                lambda: b"".join(map(reply.chunk, deltas)), slow=_is_slow(reply, deltas)
            )

        # The headers wait for the first token, so that an early error gets its own status.
        first = reply.opening() + await chunks(await answer.next_deltas())
        response = web.StreamResponse(headers=_STREAM_HEADERS | {"X-Request-Id": meter.id})
        sender = await Sender.open(request, response)
        outlet = reply.outlet(sender)
        try:
            await sender.send(first)
            while not answer.is_complete:
                await sender.send(await chunks(await answer.next_deltas(outlet)))
            outcome, ending = "ok", DONE_EVENT
            if options.include_usage or reply.has_stats:
                ending = event(reply.body((), answer.usage()) | reply.stats()) + ending
        except ConnectionError:
            raise
        except Exception as caught:
            error = as_request_error(caught)
            outcome, ending = error.code.value, event(error.openai_body())
        await sender.send(ending)
        await sender.finish()
        meter.end(outcome)
        return response


def _is_slow(reply: Reply, deltas: list[Delta]) -> bool:
    if not reply.has_logprobs:
        return False
    prompts = sum(len(d.choice.generation.prompt_logprobs) for d in deltas if d.start == 0)
    return prompts + sum(delta.end - delta.start for delta in deltas) > INLINE_SCORED_TOKENS
