"""The route table, and the HTTP server around it."""

import logging
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger

from disagg_api.errors import ConfigError
from disagg_api.load import LOAD_PATH
from disagg_api.rpc import join_address
from disagg_api.security.certificates import renewing_context, router_tls
from disagg_api.security.keys import api_keys
from disagg_api.spec import Spec, seconds
from disagg_api.tracing import tracing
from disagg_router import live
from disagg_router.adapters import ServedModels
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.grammar.compiler import GrammarCompiler
from disagg_router.http import access
from disagg_router.http.browsers import BrowserGuard
from disagg_router.http.errors import error_middleware
from disagg_router.http.inference import InferenceRoutes
from disagg_router.http.membership import Membership
from disagg_router.http.status import StatusRoutes
from disagg_router.http.thread_pools import ThreadPools
from disagg_router.protocols.anthropic_messages import MessagesRequest
from disagg_router.protocols.base import RequestBody
from disagg_router.protocols.openai_chat import ChatCompletionRequest
from disagg_router.protocols.openai_completions import CompletionRequest
from disagg_router.protocols.openai_responses import ResponsesRequest
from disagg_router.protocols.tokenize import Detokenize, TokenizerBody, parse_tokenize
from disagg_router.telemetry.meter import Telemetry
from disagg_router.telemetry.metrics import Metrics
from disagg_router.telemetry.request_log import RequestLog
from disagg_router.text.served import ServedTokenizer
from disagg_router.validation import UnknownFields, parse

PROTOCOLS: tuple[type[RequestBody], ...] = (
    CompletionRequest,
    ChatCompletionRequest,
    ResponsesRequest,
    MessagesRequest,
)

BACKLOG = 4096
# Longer than the 60 s after which most load balancers drop an idle connection themselves.
IDLE_CONNECTION_S = 75.0
# At the very end, how long handlers get to write their last error.
SHUTDOWN_GRACE_S = 1.0


def bind(host: str, port: int, options: str = "--port or --host") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"cannot listen on {join_address(host, port)}: the port is busy, or the host is not "
            f"this machine ({error}). Choose another {options}"
        ) from None


@asynccontextmanager
async def serving(
    listener: socket.socket,
    spec: Spec,
    dispatcher: Dispatcher,
    tokenizer: ServedTokenizer,
    plain_listener: socket.socket | None = None,
    guard: BrowserGuard | None = None,
) -> AsyncIterator[Membership]:
    """Serves the API, and on `plain_listener` only the probes, without TLS. Raises ConfigError."""
    keys, certificate = api_keys(spec.security.api_keys), router_tls(spec.security.tls)
    guard = guard or BrowserGuard(spec)
    with (
        closing(ThreadPools()) as pools,
        closing(ServedModels(spec)) as models,
        tracing(spec.tracing, "disagg-router") as tracer,
        closing(GrammarCompiler(seconds(spec.router.queue_timeout))) as grammars,
    ):
        request_log = RequestLog(logged=spec.router.request_log != "none")
        telemetry = Telemetry(
            spec.served_name,
            Metrics(spec, dispatcher),
            request_log,
            tracer,
            spec.router.local_prefill_tokens,
        )
        inference = InferenceRoutes(spec, models, dispatcher, tokenizer, pools, grammars, telemetry)
        app = _create_app(inference, StatusRoutes(models, dispatcher, telemetry), telemetry)
        guard.install(app)
        if keys:
            app.middlewares.append(access.demanding(keys))
        membership = Membership(dispatcher)
        membership.install(app)
        async with AsyncExitStack() as sites:
            if plain_listener:
                guard.install(probes := _probes_of(app, telemetry))
                await sites.enter_async_context(_site(probes, plain_listener, None))
            context = renewing_context(certificate) if certificate else None
            await sites.enter_async_context(_site(app, listener, context))
            yield membership


@asynccontextmanager
async def _site(
    app: web.Application, listener: socket.socket, tls: ssl.SSLContext | None
) -> AsyncIterator[None]:
    server_logger.addFilter(_omit_parse_errors)
    runner = web.AppRunner(
        app,
        access_log=None,
        auto_decompress=False,
        # A client that disconnects cancels its handler, and with it its generations.
        handler_cancellation=True,
        keepalive_timeout=IDLE_CONNECTION_S,
        shutdown_timeout=SHUTDOWN_GRACE_S,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=BACKLOG, ssl_context=tls).start()
        yield
    finally:
        await runner.cleanup()


def _omit_parse_errors(record: logging.LogRecord) -> bool:
    """Drops aiohttp's log of a malformed HTTP line, which may hold a client's key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def _probes_of(app: web.Application, telemetry: Telemetry) -> web.Application:
    probes = web.Application(middlewares=[error_middleware(telemetry)])
    for route in app.router.routes():
        if route.resource and route.resource.canonical in access.PLAIN_PORT_PATHS:
            probes.router.add_route(route.method, route.resource.canonical, route.handler)
    return probes


def _create_app(
    inference: InferenceRoutes, status: StatusRoutes, telemetry: Telemetry
) -> web.Application:
    app = web.Application(middlewares=[error_middleware(telemetry)])
    app.on_response_prepare.append(inference.add_headers)
    tokenizing: dict[str, Callable[[object, UnknownFields], TokenizerBody]] = {
        "/tokenize": parse_tokenize,
        "/detokenize": partial(parse, Detokenize),
        "/v1/messages/count_tokens": partial(parse, MessagesRequest),
        "/v1/responses/input_tokens": partial(parse, ResponsesRequest),
    }
    app.add_routes(
        [
            *(web.post(each.path, partial(inference.generate, each)) for each in PROTOCOLS),
            *(web.post(path, partial(inference.tokenize, f)) for path, f in tokenizing.items()),
            web.get("/tokenizer_info", inference.tokenizer_info),
            web.get("/version", status.version),
            web.get("/v1/models", status.models),
            web.get("/v1/models/{name:.+}", status.model),
            web.get("/health", status.health),
            web.get("/livez", status.livez),
            web.get("/status", status.status),
            web.get("/status/requests", status.recent_requests),
            web.get(LOAD_PATH, status.load),
            web.get("/metrics", status.metrics),
            *live.routes(),
        ]
    )
    return app
