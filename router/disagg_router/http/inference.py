"""The handlers that take a body: one for all generating routes, and one for the tokenizer's.

body -> GenerationRequest -> ProcessedRequest -> Dispatcher -> OutputProcessor -> ResponseFormatter
"""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from aiohttp import web

from disagg_api.errors import Code, RequestError
from disagg_api.spec import Spec, seconds
from disagg_router.dispatch.dispatcher import Admission, Dispatcher
from disagg_router.grammar.compiler import GrammarCompiler
from disagg_router.http.access import Caller, RateLimits, caller_of
from disagg_router.http.client_io import BodyReader, ResponseWriter
from disagg_router.http.errors import as_request_error, check_model
from disagg_router.http.thread_pools import Runner, ThreadPools
from disagg_router.processing.flusher import StreamFlusher
from disagg_router.processing.input_processor import ProcessedRequest, process_request
from disagg_router.processing.output_processor import OutputProcessor, Sink
from disagg_router.protocols.base import (
    Delta,
    GenerationRequest,
    RequestBody,
    ResponseContext,
    ResponseFormatter,
    Summary,
)
from disagg_router.protocols.tokenize import TokenizerBody, tokenizer_response
from disagg_router.telemetry.meter import MAX_LOGGED_PROMPT_CHARS, RequestMeter, Telemetry
from disagg_router.text.served import ServedTokenizer
from disagg_router.text.tokenizer import Tokenizer
from disagg_router.validation import load_json, parse

# The approximate size of one logprob entry in a reply.
LOGPROB_BYTES = 64

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    # Asks nginx, the usual ingress, not to buffer the chunks.
    "X-Accel-Buffering": "no",
}


class InferenceRoutes:
    def __init__(
        self,
        spec: Spec,
        dispatcher: Dispatcher,
        tokenizer: ServedTokenizer,
        pools: ThreadPools,
        grammars: GrammarCompiler,
        telemetry: Telemetry,
    ) -> None:
        self._spec = spec
        self._queue_timeout_s = seconds(spec.router.queue_timeout)
        self._dispatcher = dispatcher
        self._tokenizer = tokenizer
        self._pools = pools
        self._grammars = grammars
        self._telemetry = telemetry
        self._bodies = BodyReader(spec.router.max_body_bytes)
        self._limits = RateLimits()
        self._flusher = StreamFlusher(after_round=telemetry.metrics.chunks.compact)

    async def generate(self, protocol: type[RequestBody], http: web.Request) -> web.StreamResponse:
        caller = caller_of(http)
        meter = RequestMeter(self._telemetry, http.headers, caller.tenant, protocol)
        try:
            return await self._generate(protocol, http, caller, meter)
        except (asyncio.CancelledError, ConnectionError):
            meter.end("cancelled")
            raise
        except Exception as error:
            meter.end((error.code if isinstance(error, RequestError) else Code.INTERNAL).value)
            raise

    async def tokenize(
        self, parse_body: Callable[[object], TokenizerBody], http: web.Request
    ) -> web.Response:
        tokenizer, max_seq_len = self._tokenizer.current, self._tokenizer.max_seq_len
        caller = caller_of(http)
        self._limits.admit(caller.key)
        client = caller.client().name

        def respond(raw: bytearray) -> bytes:
            body = parse_body(load_json(raw, max_seq_len))
            self._check_model(body.model)
            return tokenizer_response(body, tokenizer, max_seq_len)

        async with (
            self._bodies.read(http, client) as raw,
            self._pools.turn(client, len(raw), self._queue_timeout_s) as run,
        ):
            data = await run(partial(respond, raw))
        return web.Response(body=data, content_type="application/json")

    async def _generate(
        self, protocol: type[RequestBody], http: web.Request, caller: Caller, meter: RequestMeter
    ) -> web.StreamResponse:
        self._dispatcher.check_open()
        self._limits.admit(caller.key)
        tokenizer, sender = self._tokenizer.current, caller.client().name
        with ExitStack() as admitted:
            async with (
                self._bodies.read(http, sender) as raw,
                self._pools.turn(sender, len(raw), self._queue_timeout_s) as run,
            ):
                admission, processed, formatter = await self._prepare(
                    protocol, raw, run, caller, tokenizer, admitted, meter
                )
            client = admission.client.name
            if processed.constraint is not None:
                param, spec = processed.constraint
                grammar = await self._grammars.compile(
                    spec, param, tokenizer, tenant=caller.tenant, client=client
                )
                processed = processed.with_grammar(grammar)
            # Checked again, because a whole burst passes the first check before any is charged.
            self._limits.check_tokens(caller.key)
            output = OutputProcessor(self._dispatcher, admission, processed, meter, self._flusher)
            if caller.key and caller.key.tokens_per_minute:
                charge = partial(self._limits.charge, caller.key)
                charge(output.usage().prompt_tokens)
                admitted.callback(lambda: charge(output.usage().output_tokens))
            send = self._send_stream if formatter.stream else self._send_full
            return await send(http, output, formatter, meter, client)

    async def _prepare(
        self,
        protocol: type[RequestBody],
        raw: bytearray,
        run: Runner,
        caller: Caller,
        tokenizer: Tokenizer,
        admitted: ExitStack,
        meter: RequestMeter,
    ) -> tuple[Admission, ProcessedRequest, ResponseFormatter]:
        """Parses, admits and tokenizes. The body's text, which may be large, is freed on return."""
        max_seq_len, tenant = self._tokenizer.max_seq_len, caller.tenant

        def parse_body() -> tuple[RequestBody, GenerationRequest]:
            body = parse(protocol, load_json(raw, max_seq_len))
            return body, body.to_request()

        body, request = await run(parse_body)
        self._check_model(request.model)
        admission = admitted.enter_context(
            self._dispatcher.admit(
                request.choice_count, caller.client(request.user), request.priority
            )
        )
        process = partial(process_request, tenant=tenant, traceparent=meter.traceparent)
        processed = await run(partial(process, request, tokenizer, max_seq_len))
        if self._spec.router.request_log == "withPrompts":
            start = processed.engine_requests[0].prompt[:MAX_LOGGED_PROMPT_CHARS]
            meter.note_prompt(tokenizer.decode(start, skip_special_tokens=False))
        model = self._spec.served_name
        context = ResponseContext(
            meter.id, model, meter.usage, tokenizer.spelled_bytes, processed.token_bytes
        )
        return admission, processed, body.formatter(request, context)

    def _check_model(self, asked: str | None) -> None:
        if asked and not self._spec.router.any_model:
            check_model(asked, self._spec.served_name)

    async def _send_full(
        self,
        http: web.Request,
        output: OutputProcessor,
        formatter: ResponseFormatter,
        meter: RequestMeter,
        client: bytes,
    ) -> web.StreamResponse:
        choices = await output.full_output(formatter.logprobs_per_token)
        summary = _summary(formatter, meter)
        async with self._pools.turn(client, _logprob_bytes(formatter, choices)) as run:
            data = await run(partial(formatter.full_response, choices, summary))
        headers = {"Content-Type": "application/json", "X-Request-Id": meter.id}
        response = web.StreamResponse(headers=headers)
        response.content_length = len(data)
        writer = await ResponseWriter.open(http, response)
        await writer.send(data)
        await writer.finish()
        meter.end("ok")
        return response

    async def _send_stream(
        self,
        http: web.Request,
        output: OutputProcessor,
        formatter: ResponseFormatter,
        meter: RequestMeter,
        client: bytes,
    ) -> web.StreamResponse:
        async def chunks(deltas: list[Delta]) -> bytes:
            async with self._pools.turn(client, _logprob_bytes(formatter, deltas)) as run:
                return await run(lambda: b"".join(map(formatter.stream_delta, deltas)))

        # The headers wait for the first token, so that an early error gets its own status.
        first = formatter.stream_start() + await chunks(await output.next_deltas())
        response = web.StreamResponse(headers=_STREAM_HEADERS | {"X-Request-Id": meter.id})
        writer = await ResponseWriter.open(http, response)
        sink = None
        if not formatter.has_logprobs:  # Logprobs may be too many to format on the event loop.
            template = formatter.template if formatter.has_template else None
            sink = Sink(formatter.stream_delta, writer.transport, writer.framing, template)
        try:
            await writer.send(first)
            while not output.is_finished:
                await writer.send(await chunks(await output.next_deltas(sink)))
            outcome, ending = "ok", formatter.stream_end(_summary(formatter, meter))
        except ConnectionError:
            raise
        except Exception as caught:
            error = as_request_error(caught)
            outcome, ending = error.code.value, formatter.stream_error(error)
        await writer.send(ending)
        await writer.finish()
        meter.end(outcome)
        return response


def _summary(formatter: ResponseFormatter, meter: RequestMeter) -> Summary:
    return Summary(meter.usage(), meter.stats() if formatter.return_stats else None)


def _logprob_bytes(formatter: ResponseFormatter, deltas: list[Delta]) -> int:
    """Estimates the formatted size of the logprobs, which picks the thread pool."""
    if not formatter.has_logprobs:
        return 0
    entries = sum(delta.end - delta.start for delta in deltas) * formatter.logprobs_per_token
    for delta in deltas:
        if delta.start == 0 and (scored := delta.generation.prompt_logprobs):
            entries += len(scored) * (1 + len(scored[0].top_token_ids))
    return entries * LOGPROB_BYTES
