"""The worker process: binds its ports, loads the model, serves, and ends.

SIGTERM drains and exits 0. A spec that cannot work exits 2, and a crash or a stall exits 1; their
reason goes to the log, to the routers and to the termination log.
"""

import asyncio
import ipaddress
import logging
import os
import secrets
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

import uvloop

from disagg_api import rpc
from disagg_api.errors import Code, ConfigError, RequestError
from disagg_api.spec import RoleName, Spec, seconds
from disagg_worker.runtime.failures import DeviceError
from disagg_worker.service.load_watchdog import loading_watched
from disagg_worker.service.metrics import WorkerMetrics
from disagg_worker.service.model_thread import load_model
from disagg_worker.service.probes import add_grpc_health, serve_probes
from disagg_worker.service.watchdog import Watchdog
from disagg_worker.service.worker import Identity, Worker
from disagg_worker.transport import open_transport

log = logging.getLogger(__name__)

# After a stall, liveness has this long to be seen failing before the process ends itself.
STALLED_EXIT_DELAY_S = 15.0
# Kubernetes keeps only the end of a longer message, and the reason comes first.
MAX_TERMINATION_BYTES = 4000
# These explain themselves, and a traceback would add nothing.
_FORESEEN = (ConfigError, RequestError, DeviceError)


def run(
    spec: Spec,
    role: RoleName,
    *,
    host: str,
    port: int,
    http_port: int,
    termination_log: Path | None,
    neighbours: int,
) -> NoReturn:
    uvloop.run(_Process(spec, role, termination_log).run(host, port, http_port, neighbours))
    raise AssertionError("a worker ends through _exit")


class _Process:
    def __init__(self, spec: Spec, role: RoleName, termination_log: Path | None) -> None:
        self._spec = spec
        self._role: RoleName = role
        self._engine = spec.engine_for(role)
        self._termination_log = termination_log
        self._watchdog: Watchdog | None = None
        self._crash: BaseException | None = None
        self._ending = asyncio.Event()

    async def run(self, host: str, port: int, http_port: int, neighbours: int) -> None:
        self._loop = asyncio.get_running_loop()
        for signum in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(signum, self._ending.set)
        try:
            await self._listen(host, port, http_port)
        except ConfigError as error:
            self._last_words(str(error))
            _exit(2)
        starting = asyncio.create_task(self._start(host, neighbours))
        await self._ending.wait()
        starting.cancel()
        if self._crash is None:
            log.info("draining")
            await self._worker.drain(seconds(self._engine.drain_timeout))
        code = 0 if self._crash is None else await self._explain(self._crash)
        await self._server.stop(None)
        _exit(code)

    async def _listen(self, host: str, port: int, http_port: int) -> None:
        _check_reachable(host)
        token = rpc.token_from_environment()
        identity = Identity(
            role=self._role,
            incarnation=secrets.token_hex(8),
            address=rpc.join_address(host, port),
            probe_address=rpc.join_address(host, http_port),
            pid=os.getpid(),
        )
        self._worker = Worker(identity, rpc.GrpcDialer(token), self._crashed)
        self._server = rpc.create_server(self._worker, token, host, port)
        add_grpc_health(self._worker, self._server)
        metrics = WorkerMetrics(
            self._worker, lambda: self._watchdog.stuck_s if self._watchdog else 0
        )
        await serve_probes(self._worker, metrics, host, http_port)
        await self._server.start()

    async def _start(self, host: str, neighbours: int) -> None:
        worker = self._worker
        try:
            with loading_watched(lambda: worker.detail, self._stalled):
                # First, since a missing UCX should not wait for the weights to be found out.
                device = self._spec.device_for(self._role)
                transport = await open_transport(self._engine.transport, host, device)
                model = await load_model(self._spec, self._role, neighbours, worker.report)
                await worker.start(model, transport)
        except Exception as error:
            self._crashed(error)
            return
        assert worker.site is not None
        limit_s = self._engine.stall_timeout_s
        self._watchdog = Watchdog(worker.site.engine, limit_s, self._stalled)
        self._watchdog.start()
        log.info(
            "ready at %s: %s kernels, %s transport, a pool of %d tokens, sequences of up to %d",
            worker.identity.address,
            model.kernels,
            transport.name,
            model.limits.block_count * model.limits.block_tokens,
            model.limits.max_seq_len,
        )

    def _crashed(self, error: BaseException) -> None:
        if self._crash is None:
            self._crash = error
            self._ending.set()
            self._worker.fail(RequestError(Code.WORKER_LOST, _reason(error)))

    async def _explain(self, error: BaseException) -> int:
        foreseen = isinstance(error, _FORESEEN)
        trace = [] if foreseen else traceback.format_exception(error)
        self._last_words("\n".join([_reason(error), "".join(trace)]).rstrip())
        await self._worker.flush()
        return 2 if isinstance(error, ConfigError) else 1

    def _stalled(self, reason: str, report: str) -> None:
        """On the watchdog's thread, and with no help from the others: they may be the hung ones."""
        self._last_words(report)
        self._loop.call_soon_threadsafe(
            self._worker.fail, RequestError(Code.WORKER_STALLED, reason)
        )
        time.sleep(STALLED_EXIT_DELAY_S)
        _exit(1)

    def _last_words(self, text: str) -> None:
        log.error("%s", text)
        if self._termination_log is None:
            return
        try:
            self._termination_log.write_bytes(text.encode(errors="replace")[:MAX_TERMINATION_BYTES])
        except OSError as error:
            log.error("cannot write the termination log: %s", error)


def _reason(error: BaseException) -> str:
    if isinstance(error, _FORESEEN):
        return str(error)
    return f"the worker crashed: {type(error).__name__}: {error}"


def _check_reachable(host: str) -> None:
    try:
        wildcard = ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return  # A name. Binding will tell.
    if wildcard:
        raise ConfigError(f"--host {host}: peers connect to this address, so give a real one")


def _exit(code: int) -> NoReturn:
    """Python's own exit would wait for the model's thread, which may be loading or hung."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(code)
