"""The handlers that take a body: one for all generating routes, and one for the tokenizer's.

body -> GenerationRequest -> ProcessedRequest -> Dispatcher -> OutputProcessor -> ResponseFormatter
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from urllib.parse import quote

from aiohttp import web

from disagg_api.errors import Code, Reason, RequestError
from disagg_api.spec import Spec, seconds
from disagg_router.adapters import ServedModels
from disagg_router.dispatch.dispatcher import Admission, Dispatcher
from disagg_router.grammar.compiler import GrammarCompiler
from disagg_router.http.access import Caller, RateLimits, caller_of
from disagg_router.http.client_io import BodyReader, ResponseWriter
from disagg_router.http.errors import REQUEST_ID, is_anthropic, json_response
from disagg_router.http.event_stream import EventStream
from disagg_router.http.thread_pools import Runner, ThreadPools
from disagg_router.processing.context_limits import with_truncation, within_context
from disagg_router.processing.flusher import StreamFlusher
from disagg_router.processing.input_processor import ProcessedRequest, process_request
from disagg_router.processing.output_processor import OutputProcessor
from disagg_router.protocols.base import (
    Delta,
    GenerationRequest,
    RequestBody,
    ResponseContext,
    ResponseFormatter,
    Summary,
)
from disagg_router.protocols.tokenize import TokenizerBody, tokenizer_info, tokenizer_response
from disagg_router.telemetry.meter import MAX_LOGGED_PROMPT_CHARS, RequestMeter, Telemetry
from disagg_router.text.served import ServedTokenizer
from disagg_router.text.tokenizer import Tokenizer
from disagg_router.validation import UnknownFields, load_json, parse, refusing_for

# The approximate size of one logprob entry in a reply.
LOGPROB_BYTES = 64

MAX_UNKNOWN_HEADER_CHARS = 1024
_UNKNOWN_FIELDS = web.RequestKey("unknown_fields", str)


class InferenceRoutes:
    def __init__(
        self,
        spec: Spec,
        models: ServedModels,
        dispatcher: Dispatcher,
        tokenizer: ServedTokenizer,
        pools: ThreadPools,
        grammars: GrammarCompiler,
        telemetry: Telemetry,
    ) -> None:
        self._spec = spec
        self._models = models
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
        http[REQUEST_ID] = meter.id
        try:
            with _in_own_names(protocol.own_names):
                return await self._generate(protocol, http, caller, meter)
        except (asyncio.CancelledError, ConnectionError):
            meter.end("cancelled")
            raise
        except Exception as error:
            meter.fail(
                error if isinstance(error, RequestError) else RequestError(Code.INTERNAL, "")
            )
            raise

    async def tokenize(
        self, parse_body: Callable[[object, UnknownFields], TokenizerBody], http: web.Request
    ) -> web.Response:
        tokenizer, max_seq_len = self._tokenizer.current, self._tokenizer.max_seq_len
        caller = caller_of(http)
        self._limits.admit(caller.key)
        client = caller.client().name
        unknown: UnknownFields = {}

        def respond(raw: bytearray) -> bytes:
            body = parse_body(load_json(raw, max_seq_len), unknown)
            self._models.resolve(body.model)
            names = body.own_names if isinstance(body, RequestBody) else {}
            with _in_own_names(names), refusing_for(Reason.BAD_PROMPT):
                return tokenizer_response(body, tokenizer, max_seq_len)

        async with (
            self._bodies.read(http, client) as raw,
            self._pools.turn(client, len(raw), self._queue_timeout_s) as run,
        ):
            data = await run(partial(respond, raw))
        self._report(http, unknown)
        return web.Response(body=data, content_type="application/json")

    async def tokenizer_info(self, _: web.Request) -> web.Response:
        return json_response(tokenizer_info(self._tokenizer.current))

    async def add_headers(self, http: web.Request, response: web.StreamResponse) -> None:
        """Runs as any response is prepared, so that errors have these too."""
        if request_id := http.get(REQUEST_ID):
            response.headers["X-Request-Id"] = request_id
            if is_anthropic(http):
                response.headers["Request-Id"] = request_id
        if names := http.get(_UNKNOWN_FIELDS):
            response.headers["X-Unknown-Fields"] = names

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
                admission, processed, formatter, model = await self._prepare(
                    protocol, http, raw, run, tokenizer, admitted, meter
                )
            client = admission.client.name
            if adapter := await self._models.adapter_for(model):
                processed = processed.with_adapter(adapter)
            if processed.constraint is not None:
                param, spec = processed.constraint
                with refusing_for(Reason.BAD_GRAMMAR):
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
        http: web.Request,
        raw: bytearray,
        run: Runner,
        tokenizer: Tokenizer,
        admitted: ExitStack,
        meter: RequestMeter,
    ) -> tuple[Admission, ProcessedRequest, ResponseFormatter, str]:
        """Parses, admits and tokenizes. The body's text, which may be large, is freed on return."""
        max_seq_len, caller = self._tokenizer.max_seq_len, caller_of(http)
        unknown: UnknownFields = {}

        def parse_body() -> tuple[RequestBody, GenerationRequest]:
            body = parse(protocol, load_json(raw, max_seq_len), unknown)
            return body, with_truncation(body.to_request(), max_seq_len)

        def process() -> tuple[ProcessedRequest, ResponseFormatter]:
            processed = process_request(
                request, tokenizer, max_seq_len, tenant=caller.tenant, traceparent=meter.traceparent
            )
            if not protocol.max_tokens_must_fit:
                processed = within_context(processed)
            spelled = tokenizer.spelled_bytes
            context = ResponseContext(
                meter.id, model, meter.usage, spelled, processed.token_bytes, max_seq_len
            )
            return processed, body.formatter(request, context)

        body, request = await run(parse_body)
        self._report(http, unknown)
        if unknown:
            meter.note_unknown_fields(http[_UNKNOWN_FIELDS])
        model = self._models.resolve(request.model)
        admission = admitted.enter_context(
            self._dispatcher.admit(
                request.choice_count, caller.client(request.user), request.priority
            )
        )
        with refusing_for(Reason.BAD_PROMPT):
            processed, formatter = await run(process)
        if self._spec.router.request_log == "withPrompts":
            start = processed.engine_requests[0].prompt[:MAX_LOGGED_PROMPT_CHARS]
            meter.note_prompt(tokenizer.decode(start, skip_special_tokens=False))
        return admission, processed, formatter, model

    def _report(self, http: web.Request, unknown: UnknownFields) -> None:
        if not (names := dict.fromkeys(name for _, name in unknown)):
            return
        self._telemetry.metrics.failures.count_unknown_fields(http.path, names)
        listed = ", ".join(quote(name, safe="") for name in names)
        http[_UNKNOWN_FIELDS] = listed[:MAX_UNKNOWN_HEADER_CHARS].rstrip(", ")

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
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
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
        async def offload(deltas: list[Delta], work: Callable[[], bytes]) -> bytes:
            async with self._pools.turn(client, _logprob_bytes(formatter, deltas)) as run:
                return await run(work)

        stream = EventStream(output, formatter, offload)
        summary = partial(_summary, formatter, meter)
        if error := await stream.send(http, meter.arrived_at, summary):
            meter.fail(error)
        else:
            meter.end("ok")
        return stream.response


@contextmanager
def _in_own_names(names: Mapping[str, str]) -> Iterator[None]:
    """Has an error name the field that the client sent, in place of the neutral one."""
    try:
        yield
    except RequestError as error:
        # An error about the client's own body already has the client's names.
        is_neutral = error.reason not in (Reason.MISNAMED, Reason.NEEDS_STATE)
        if is_neutral and error.param and (own := names.get(error.param)):
            error.message = error.message.replace(f"{error.param}: ", f"{own}: ", 1)
            error.param = error.field = own
        raise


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
