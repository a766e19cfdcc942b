"""The leader, rank 0: binds the worker's ports, gathers the followers, loads, serves and drains."""

import asyncio
import logging
import os
import secrets
import socket
import time

from disagg_api import rpc
from disagg_api.errors import Code, RequestError
from disagg_api.spec import seconds
from disagg_worker.distributed.interface import RankError
from disagg_worker.engine.engine import Engine
from disagg_worker.kv_transfer.context import Traced
from disagg_worker.kv_transfer.transport.interface import Setups
from disagg_worker.server.core_sharing import CoreTable, share_cores
from disagg_worker.server.model_finder import ask_routers
from disagg_worker.server.network import NetworkReport, merged
from disagg_worker.server.pod import Pod, shared_settings
from disagg_worker.server.probes import add_grpc_health, serve_probes
from disagg_worker.server.process import RankProcess, exit_code_of, exit_now, reason_of, report_of
from disagg_worker.server.rank_group import Follower, RankGroup
from disagg_worker.server.startup import assemble, load_rank, prepare_rank
from disagg_worker.server.telemetry import WorkerMetrics
from disagg_worker.server.watchdog import (
    Check,
    Watchdog,
    describe,
    link_setup_check,
    startup_watchdog,
)
from disagg_worker.server.worker import Identity, Worker
from disagg_worker.utils.resources import usable_cores
from disagg_worker.utils.tasks import Background
from disagg_worker.weight_transfer.sender import WeightSender

log = logging.getLogger(__name__)

# After a stall, liveness has this long to be seen failing before the process ends itself.
STALLED_EXIT_DELAY_S = 15.0
NETWORK_REPORT_S = 1.0


class LeaderProcess(RankProcess):
    def __init__(self, pod: Pod, probe_listener: socket.socket, traced: Traced) -> None:
        super().__init__(pod, 0, probe_listener)
        self._background = Background(self.crashed)
        self._watchdog: Watchdog | None = None
        self._ending = asyncio.Event()
        self._stall_reason = ""
        identity = Identity(
            role=pod.role,
            incarnation=secrets.token_hex(8),
            address=rpc.join_address(pod.host, pod.port),
            probe_address=rpc.join_address(pod.host, pod.http_port),
            pid=os.getpid(),
            device_id=pod.device_id,
        )
        timeout_s = pod.spec.peer_timeout_s
        dialer = rpc.GrpcDialer(pod.token, pod.tls, timeout_s)
        self._worker = Worker(identity, dialer, self.crashed, traced, peer_timeout_s=timeout_s)
        self._weights = WeightSender(self.crashed)
        self._group = RankGroup(
            pod.all_ranks,
            shared_settings(pod),
            self.pod.engine.stall_timeout_s,
            on_failure=self.crashed,
            on_leaving=self.begin_shutdown,
        )

    async def serve(self) -> int:
        pod, worker = self.pod, self._worker
        server = rpc.create_server(
            worker, pod.token, pod.host, pod.port, pod.tls, pod.spec.peer_timeout_s
        )
        rpc.add_leader(server, self._group.follow, pod.token)
        rpc.add_weights(server, self._weights.serve, pod.token)
        add_grpc_health(worker, server)
        metrics = WorkerMetrics(worker, lambda: self._watchdog.stuck_s if self._watchdog else 0)
        await serve_probes(worker, [metrics], self.probe_listener)
        await server.start()
        starting = asyncio.create_task(self._start())
        await self._ending.wait()
        starting.cancel()
        if self.crash is None:
            log.info("draining")
            await worker.drain(
                seconds(pod.engine.drain_timeout), seconds(pod.engine.max_drain_timeout)
            )
        # A failed liveness probe sends SIGTERM too, and that end must not pass for a clean one.
        code, reason = (1 if self._stall_reason else 0), self._stall_reason
        if self.crash is not None:
            code, reason = exit_code_of(self.crash), reason_of(self.crash)
            self.log_exit_reason(reason, report_of(self.crash))
            await worker.flush_to_a_router()
        await self._group.dismiss(code, reason)
        await server.stop(None)
        return code

    def begin_shutdown(self) -> None:
        self._ending.set()

    def fail(self, error: BaseException) -> None:
        stalled = isinstance(error, RankError) and error.stalled
        code = Code.WORKER_STALLED if stalled else Code.WORKER_LOST
        self._ending.set()
        self._worker.fail(RequestError(code, reason_of(error)))

    async def _start(self) -> None:
        worker, group = self._worker, self._group
        limit_s = self.pod.engine.load_timeout_s
        try:
            with startup_watchdog(limit_s, self._progress, self._stalled):
                transport = await prepare_rank(self.pod)
            # No limit: a pod may be waiting for a new node, and a restart would lose its place.
            await group.all_joined(len(self.pod.ranks), worker.set_progress)
            with startup_watchdog(limit_s, self._progress, self._stalled):
                await ask_routers(self.pod, worker, group.store)
                own = await load_rank(self.pod, 0, transport, group.store, worker.set_progress)
                await group.all_loaded()
                model = assemble(own, self.pod, group.followers)
                self._weights.offer(own.offers, transport)
                await worker.start(model)
        except Exception as error:
            self.crashed(error)
            return
        assert worker.context is not None
        self._watch(worker.context.engine, transport.setups)
        if self.pod.core_table:
            table = CoreTable(*self.pod.core_table, usable_cores())
            limit_threads = own.runner.model.ops.backend.limit_threads
            self._background.start(share_cores(table, worker.context.engine, limit_threads))
        self._background.start(self._report_network(NetworkReport(self.pod, transport, own)))
        group.announce_ready()
        log.info(
            "ready at %s: %s kernels, %s transport, a pool of %d tokens, sequences of up to %d",
            worker.identity.address,
            model.kernels,
            transport.name,
            model.config.block_counts[0] * model.config.block_tokens * model.config.dp_size,
            model.config.max_seq_len,
        )

    async def _report_network(self, own: NetworkReport) -> None:
        """Repeats, since UCX chooses a route at the first transfer with each peer."""
        while True:
            theirs = (follower.heartbeat.network for follower in self._group.followers)
            network = merged([own.now(), *theirs])
            if network.fallback not in ("", self._worker.network.fallback):
                log.warning("%s", network.fallback)
            self._worker.set_network(network)
            await asyncio.sleep(NETWORK_REPORT_S)

    def _progress(self) -> str:
        return "; ".join([self._worker.detail, *self._group.progress()])

    def _watch(self, engine: Engine, setups: Setups) -> None:
        def stuck_step(span: str) -> str:
            what = "a step has not returned" if engine.in_step else "it has planned no step"
            late = [
                str(follower.rank) for follower in self._group.followers if follower.is_straggler
            ]
            return f"{what} {span}" + (f", held up by rank {', '.join(late)}" if late else "")

        checks = [
            *map(_heartbeat_of, self._group.followers),
            Check(lambda: engine.progress, lambda: engine.owes_progress, stuck_step),
            link_setup_check(setups),
        ]

        def findings() -> list[str]:
            followers = self._group.followers
            return [
                *(f"rank {m.rank}: {at}" for m in followers for at in m.heartbeat.stacks),
                *describe(engine),
            ]

        limit_s = self.pod.engine.stall_timeout_s
        self._watchdog = Watchdog(limit_s, checks, findings, self._stalled)
        self._watchdog.start()

    def _stalled(self, reason: str, report: str) -> None:
        """Reports a stall and exits, on the watchdog's thread, since any other may be hung."""
        if self.crash is None:
            self._stall_reason = reason
            self.log_exit_reason(reason, report)
            error = RequestError(Code.WORKER_STALLED, reason)
            self.loop.call_soon_threadsafe(self._worker.fail, error)
        time.sleep(STALLED_EXIT_DELAY_S)
        exit_now(1)


def _heartbeat_of(follower: Follower) -> Check:
    return Check(
        lambda: follower.heartbeats,
        lambda: True,
        lambda span: f"rank {follower.rank} was silent {span}",
    )
