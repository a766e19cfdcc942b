"""The router process: put the parts together, serve, and drain on a signal."""

import asyncio
import gc
import logging
import os
import signal
import socket

import uvloop
from prometheus_client import disable_created_metrics

from disagg_api import model_files, rpc
from disagg_api.errors import Code, ConfigError, RequestError
from disagg_api.spec import Spec
from disagg_router.discovery import Discovery
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.http.server import bind, serving
from disagg_router.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def run(spec: Spec, *, host: str, port: int, discovery: Discovery) -> int:
    """Serve until SIGTERM or SIGINT, and return the exit status. Raises ConfigError."""
    token = rpc.token_from_environment()
    # Each prompt is encoded on one of our own threads; a pool of the library's would sit idle.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    disable_created_metrics()  # type: ignore[no-untyped-call]
    with bind(host, port) as listener:
        tokenizer = Tokenizer(
            model_files.fetch(spec.model.name, spec.model.revision, weights=False)
        )
        # A full collection pauses every stream, and need not visit what start-up has made.
        gc.freeze()
        log.info("listening on http://%s", rpc.join_address(host, listener.getsockname()[1]))
        uvloop.run(_serve(listener, spec, tokenizer, discovery, token))
    return 0


async def _serve(
    listener: socket.socket, spec: Spec, tokenizer: Tokenizer, discovery: Discovery, token: str
) -> None:
    dispatcher = Dispatcher(spec, rpc.GrpcDialer(token))
    stop = asyncio.Event()

    def on_signal(number: signal.Signals) -> None:
        # A second Ctrl-C means now. A repeated SIGTERM does not: supervisors send those freely.
        if stop.is_set() and number is signal.SIGINT:
            dispatcher.abort(RequestError(Code.DRAINING, "the router was interrupted; try again"))
        stop.set()

    async def drain_when_told() -> None:
        await stop.wait()
        log.info("draining %d requests", dispatcher.running + dispatcher.waiting)
        await dispatcher.drain()
        dispatching.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    async with serving(listener, spec, dispatcher, tokenizer):
        try:
            async with asyncio.TaskGroup() as tasks:
                dispatching = tasks.create_task(dispatcher.run(discovery))
                tasks.create_task(drain_when_told())
        except* ConfigError as errors:
            raise _first_leaf(errors) from None


def _first_leaf(error: BaseException) -> BaseException:
    return _first_leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
