"""The router process: put the parts together, serve, and drain on a signal."""

import asyncio
import ctypes
import gc
import logging
import os
import secrets
import signal
import socket
import threading
from concurrent.futures import Future
from contextlib import nullcontext

import uvloop
from prometheus_client import disable_created_metrics

from disagg_api import model_files, rpc
from disagg_api.errors import Code, ConfigError, DownloadError, RequestError
from disagg_api.open_files import raise_open_file_limit
from disagg_api.security.certificates import mutual_tls
from disagg_api.spec import Spec
from disagg_router.discovery import Discovery
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.http.browsers import BrowserGuard
from disagg_router.http.server import bind, serving
from disagg_router.telemetry.request_log import log_bare_lines
from disagg_router.text.served import ServedTokenizer, load_tokenizer
from disagg_router.text.tokenizer import Tokenizer

_M_MMAP_THRESHOLD = -3

log = logging.getLogger(__name__)


def run(
    spec: Spec,
    *,
    host: str,
    port: int,
    discovery: Discovery,
    plain_address: tuple[str, int] | None = None,
    behind_service: bool = False,
) -> None:
    """Serve until a signal says to stop. Raises ConfigError or DownloadError."""
    tls = mutual_tls(spec.security.mutual_tls)
    dialer = rpc.GrpcDialer(rpc.token_from_environment(), tls, spec.peer_timeout_s)
    # Each prompt is encoded on one of our own threads; a pool of the library's would sit idle.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    disable_created_metrics()  # type: ignore[no-untyped-call]
    log_bare_lines()
    _return_large_buffers()
    raise_open_file_limit()  # Or idle clients could keep out probes and connections to workers.
    with (
        bind(host, port) as listener,
        bind(*plain_address, "--http-port or --http-host")
        if plain_address
        else nullcontext() as plain,
    ):
        address = rpc.join_address(host, listener.getsockname()[1])
        log.info("listening on %s://%s", "https" if spec.security.tls else "http", address)
        try:
            uvloop.run(_serve(listener, plain, spec, discovery, dialer, host, behind_service))
        except* (ConfigError, DownloadError) as errors:
            raise _first_leaf(errors) from None


async def _serve(
    listener: socket.socket,
    plain: socket.socket | None,
    spec: Spec,
    discovery: Discovery,
    dialer: rpc.GrpcDialer,
    host: str,
    behind_service: bool,
) -> None:
    dispatcher = Dispatcher(spec, dialer, secrets.randbits(32), on_cluster=behind_service)
    stop = _stop_on_signal(dispatcher)
    own_tokenizer = _load_in_background(spec)
    tokenizer = ServedTokenizer(own_tokenizer, spec.router, dispatcher.fleet)
    guard = BrowserGuard(spec, own_name=host, on_cluster=behind_service)

    async def dispatch() -> None:
        # Until the dispatcher runs it refuses requests, so none can find the tokenizer missing.
        await asyncio.wrap_future(own_tokenizer)
        # A full collection pauses every stream, and need not visit what start-up has made.
        gc.freeze()
        await asyncio.gather(tokenizer.follow_workers(), dispatcher.run(discovery))

    async with (
        serving(listener, spec, dispatcher, tokenizer, plain, guard) as membership,
        asyncio.TaskGroup() as tasks,
    ):
        dispatching = tasks.create_task(dispatch())
        await stop.wait()
        log.info("draining %d requests", dispatcher.running + dispatcher.waiting)
        await (membership.leave(spec.router) if behind_service else dispatcher.drain())
        dispatching.cancel()


def _stop_on_signal(dispatcher: Dispatcher) -> asyncio.Event:
    stop = asyncio.Event()

    def on_signal(number: signal.Signals) -> None:
        if number is signal.SIGUSR1:
            message = "the deployment has failed and is stopping; its log has the cause"
            dispatcher.abort(RequestError(Code.UNAVAILABLE, message))
        # A second Ctrl-C means now. A repeated SIGTERM does not: supervisors send those freely.
        if stop.is_set() and number is signal.SIGINT:
            dispatcher.abort(RequestError(Code.DRAINING, "the router was interrupted; try again"))
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    return stop


def _load_in_background(spec: Spec) -> Future[Tokenizer]:
    """Loads the tokenizer on a daemon thread, so a slow download blocks neither probes nor exit."""
    loaded: Future[Tokenizer] = Future()
    loaded.set_running_or_notify_cancel()

    def load() -> None:
        try:
            folder = model_files.fetch(
                spec.model.name,
                spec.model.revision,
                weights=False,
                progress=log.info,
                patience_s=model_files.SERVER_PATIENCE_S,
            )
            loaded.set_result(load_tokenizer(folder, spec.router))
        except Exception as error:
            loaded.set_exception(error)

    threading.Thread(target=load, name="load-tokenizer", daemon=True).start()
    return loaded


def _return_large_buffers() -> None:
    """Lowers glibc's mmap threshold, or it keeps freed buffers of up to 32 MiB in each arena."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def _first_leaf(error: BaseException) -> BaseException:
    return _first_leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
