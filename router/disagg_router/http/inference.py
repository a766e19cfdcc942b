"""The routes that generate text."""

import asyncio
from contextlib import ExitStack
from functools import partial

import orjson
from aiohttp import web

from disagg_api.errors import Code, RequestError
from disagg_api.spec import Spec
from disagg_router.dispatch.dispatcher import Admission, Dispatcher
from disagg_router.grammar.compiler import GrammarCompiler
from disagg_router.http.access import Caller, RateLimits, caller_of
from disagg_router.http.choice import Delta
from disagg_router.http.client_io import BodyReader, ResponseWriter
from disagg_router.http.errors import as_request_error, check_model
from disagg_router.http.replies import DONE_EVENT, ResponseFormatter, event
from disagg_router.http.thread_pools import Runner, ThreadPools
from disagg_router.processing.flusher import StreamFlusher
from disagg_router.processing.input_processor import Body, ProcessedRequest, process_request
from disagg_router.processing.output_processor import OutputProcessor
from disagg_router.protocols.openai import ChatCompletionRequest, CompletionRequest
from disagg_router.protocols.openai_logprobs import LogprobFormatter
from disagg_router.telemetry.meter import MAX_LOGGED_PROMPT_CHARS, RequestMeter, Telemetry
from disagg_router.text.served import ServedTokenizer
from disagg_router.text.tokenizer import Tokenizer
from disagg_router.validation import check_complexity, load_json, parse

# About what one of them takes in a reply.
LOGPROB_BYTES = 64

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    # Asks nginx, the usual ingress, not to collect the chunks.
    "X-Accel-Buffering": "no",
}


class InferenceRoutes:
    def __init__(
        self,
        spec: Spec,
        dispatcher: Dispatcher,
        tokenizer: ServedTokenizer,
        pools: ThreadPools,
        bodies: BodyReader,
        grammars: GrammarCompiler,
        limits: RateLimits,
        telemetry: Telemetry,
    ) -> None:
        self._spec = spec
        self._dispatcher = dispatcher
        self._tokenizer = tokenizer
        self._pools = pools
        self._telemetry = telemetry
        self._bodies = bodies
        self._grammars = grammars
        self._limits = limits
        self._pump = StreamFlusher(after_round=telemetry.metrics.chunks.compact)

    async def text(self, request: web.Request) -> web.StreamResponse:
        return await self._handle(request, chat=False)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._handle(request, chat=True)

    async def _handle(self, request: web.Request, *, chat: bool) -> web.StreamResponse:
        caller = caller_of(request)
        meter = RequestMeter(self._telemetry, request.headers, caller.tenant, chat=chat)
        try:
            return await self._generate(request, caller, meter, chat=chat)
        except (asyncio.CancelledError, ConnectionError):
            meter.end("cancelled")
            raise
        except Exception as error:
            meter.end((error.code if isinstance(error, RequestError) else Code.INTERNAL).value)
            raise

    async def _generate(
        self, request: web.Request, caller: Caller, meter: RequestMeter, *, chat: bool
    ) -> web.StreamResponse:
        self._dispatcher.check_open()
        self._limits.admit(caller.key)
        tokenizer, sender = self._tokenizer.current, caller.client().name
        with ExitStack() as admitted:
            async with (
                self._bodies.read(request, sender) as raw,
                self._pools.turn(sender, len(raw)) as call,
            ):
                admission, order, reply = await self._prepare(
                    raw, call, caller, tokenizer, admitted, meter, chat=chat
                )
            client = admission.client.name
            if order.constraint is not None:
                param, source = order.constraint
                grammar = await self._grammars.compile(
                    source, param, tokenizer, tenant=caller.tenant, client=client
                )
                order = order.with_grammar(grammar)
            # Again, since a burst of requests has all passed before any was charged.
            self._limits.check_tokens(caller.key)
            answer = OutputProcessor(self._dispatcher, admission, order, meter, self._pump)
            if caller.key and caller.key.tokens_per_minute:
                charge = partial(self._limits.charge, caller.key)
                charge(answer.usage()["prompt_tokens"])
                admitted.callback(lambda: charge(answer.usage()["completion_tokens"]))
            send = self._send_stream if reply.stream else self._send_whole
            return await send(request, answer, reply, meter, client)

    async def _prepare(
        self,
        raw: bytearray,
        call: Runner,
        caller: Caller,
        tokenizer: Tokenizer,
        admitted: ExitStack,
        meter: RequestMeter,
        *,
        chat: bool,
    ) -> tuple[Admission, ProcessedRequest, ResponseFormatter]:
        """Keeps nothing of the body's text, which may be far larger than its tokens."""
        model, max_seq_len = self._spec.served_name, self._tokenizer.max_seq_len
        body = await call(partial(_parse, raw, max_seq_len, chat=chat))
        if not self._spec.router.any_model:
            check_model(body.model or model, model)
        slots, client = body.prompt_count * body.n, caller.client(body.user)
        admission = admitted.enter_context(self._dispatcher.admit(slots, client, body.priority))
        tenant, traceparent = caller.tenant, meter.traceparent
        order = await call(
            partial(
                process_request,
                body,
                tokenizer,
                max_seq_len,
                tenant=tenant,
                traceparent=traceparent,
            )
        )
        if self._spec.router.request_log == "withPrompts":
            start = order.engine_requests[0].prompt[:MAX_LOGGED_PROMPT_CHARS]
            meter.note_prompt(tokenizer.decode(start, skip_special_tokens=False))
        logprobs = LogprobFormatter(tokenizer.spelled_bytes, order.token_bytes)
        return admission, order, ResponseFormatter(body, model, meter, logprobs, meter.usage)

    async def _send_whole(
        self,
        request: web.Request,
        answer: OutputProcessor,
        reply: ResponseFormatter,
        meter: RequestMeter,
        client: bytes,
    ) -> web.StreamResponse:
        deltas = await answer.whole(reply.logprobs_per_token)
        usage, stats = answer.usage(), reply.stats()
        async with self._pools.turn(client, _logprob_bytes(reply, deltas)) as call:
            data = await call(lambda: orjson.dumps(reply.body(deltas, usage) | stats))
        headers = {"Content-Type": "application/json", "X-Request-Id": meter.id}
        response = web.StreamResponse(headers=headers)
        response.content_length = len(data)
        sender = await ResponseWriter.open(request, response)
        await sender.send(data)
        await sender.finish()
        meter.end("ok")
        return response

    async def _send_stream(
        self,
        request: web.Request,
        answer: OutputProcessor,
        reply: ResponseFormatter,
        meter: RequestMeter,
        client: bytes,
    ) -> web.StreamResponse:
        options = reply.stream
        assert options is not None

        async def chunks(deltas: list[Delta]) -> bytes:
            async with self._pools.turn(client, _logprob_bytes(reply, deltas)) as call:
                return await call(lambda: b"".join(map(reply.chunk, deltas)))

        # The headers wait for the first token, so that an early error gets its own status.
        first = reply.opening() + await chunks(await answer.next_deltas())
        response = web.StreamResponse(headers=_STREAM_HEADERS | {"X-Request-Id": meter.id})
        sender = await ResponseWriter.open(request, response)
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


def _parse(raw: bytearray, max_seq_len: int, *, chat: bool) -> Body:
    check_complexity(raw, max_seq_len)
    return (
        parse(ChatCompletionRequest, load_json(raw))
        if chat
        else parse(CompletionRequest, load_json(raw))
    )


def _logprob_bytes(reply: ResponseFormatter, deltas: list[Delta]) -> int:
    if not reply.has_logprobs:
        return 0
    entries = sum(delta.end - delta.start for delta in deltas) * reply.logprobs_per_token
    for delta in deltas:
        if delta.start == 0 and (scored := delta.choice.generation.prompt_logprobs):
            entries += len(scored) * (1 + len(scored[0].top_token_ids))
    return entries * LOGPROB_BYTES
