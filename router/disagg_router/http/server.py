"""The route table, and the HTTP server around it."""

import socket
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, closing

from aiohttp import web

from disagg_api.errors import ConfigError
from disagg_api.rpc import join_address
from disagg_api.spec import Spec
from disagg_api.tracing import tracing
from disagg_router import live
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.grammar.compiler import GrammarCompiler
from disagg_router.http.client_io import Bodies
from disagg_router.http.completions import Completions
from disagg_router.http.errors import answer_errors
from disagg_router.http.reports import Reports
from disagg_router.http.tokenizing import Tokenizing
from disagg_router.telemetry.journal import Journal
from disagg_router.telemetry.meter import Telemetry
from disagg_router.telemetry.metrics import Metrics
from disagg_router.text.tokenizer import Tokenizer

TOKENIZER_THREADS = 2
BACKLOG = 4096
# Longer than the 60 s after which most load balancers drop an idle connection themselves.
IDLE_CONNECTION_S = 75.0
# At the very end, how long handlers get to write their last error.
LAST_WORDS_S = 1.0


def bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"cannot listen on {join_address(host, port)}: the port is busy, or the host is not "
            f"this machine ({error}). Choose another --port or --host"
        ) from None


@asynccontextmanager
async def serving(
    listener: socket.socket, spec: Spec, dispatcher: Dispatcher, tokenizer: Future[Tokenizer]
) -> AsyncIterator[None]:
    with (
        ThreadPoolExecutor(TOKENIZER_THREADS, "tokenizer") as threads,
        tracing(spec.tracing, "disagg-router") as tracer,
        closing(GrammarCompiler(lambda: tokenizer.result().for_grammars())) as grammars,
    ):
        journal = Journal(logged=spec.router.request_log != "none")
        telemetry = Telemetry(spec.served_name, Metrics(dispatcher), journal, tracer)
        bodies = Bodies(spec.router.max_body_bytes)
        runner = web.AppRunner(
            _create_app(
                Completions(spec, dispatcher, tokenizer, threads, bodies, grammars, telemetry),
                Tokenizing(spec.served_name, dispatcher, tokenizer, threads, bodies),
                Reports(dispatcher, telemetry),
            ),
            access_log=None,
            auto_decompress=False,
            # A client that disconnects cancels its handler, and with it its generations.
            handler_cancellation=True,
            keepalive_timeout=IDLE_CONNECTION_S,
            shutdown_timeout=LAST_WORDS_S,
        )
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=BACKLOG).start()
            yield
        finally:
            await runner.cleanup()


def _create_app(
    completions: Completions, tokenizing: Tokenizing, reports: Reports
) -> web.Application:
    app = web.Application(middlewares=[answer_errors])
    app.add_routes(
        [
            web.post("/v1/completions", completions.text),
            web.post("/v1/chat/completions", completions.chat),
            web.post("/tokenize", tokenizing.tokenize),
            web.post("/detokenize", tokenizing.detokenize),
            web.get("/v1/models", reports.models),
            web.get("/v1/models/{name:.+}", reports.model),
            web.get("/health", reports.health),
            web.get("/livez", reports.livez),
            web.get("/status", reports.status),
            web.get("/status/requests", reports.recent_requests),
            web.get("/metrics", reports.metrics),
            *live.routes(),
        ]
    )
    return app
