"""A follower, any rank but 0: joins the leader, loads, and runs the steps that it is sent.

It exits when the leader does. On SIGTERM or a failure it tells the leader, and waits for that.
"""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from disagg_api import rpc
from disagg_api.errors import ConfigError
from disagg_api.streams import StreamEndedError, WrongTokenError
from disagg_api.v1 import ranks_pb2 as pb
from disagg_api.v1 import worker_pb2
from disagg_worker.distributed.interface import RankError, Store
from disagg_worker.kv_transfer.remote_agent import AgentServer
from disagg_worker.server.adapters import answer_adapter_call
from disagg_worker.server.disk import answer_disk_call
from disagg_worker.server.network import NetworkReport
from disagg_worker.server.pod import Pod, shared_settings
from disagg_worker.server.probes import serve_probes
from disagg_worker.server.process import RankProcess, exit_code_of, exit_now, reason_of, report_of
from disagg_worker.server.rank_group import Outbox
from disagg_worker.server.startup import load_rank, prepare_rank
from disagg_worker.server.watchdog import (
    Check,
    StallDetector,
    Watchdog,
    link_setup_check,
    stacks,
)
from disagg_worker.utils.tasks import Background

if TYPE_CHECKING:
    from disagg_worker.executor.multi_rank import FollowerLoop

log = logging.getLogger(__name__)

RETRY_S = 0.25


class LeaderConnection:
    """A follower's end of its control stream. `RankGroup` is the leader's end."""

    def __init__(
        self, pod: Pod, rank: int, dialer: rpc.GrpcDialer, on_ready: Callable[[], None]
    ) -> None:
        loop = asyncio.get_running_loop()

        def publish(key: str, value: bytes) -> None:
            entry = pb.StoreEntry(key=key, value=value)
            loop.call_soon_threadsafe(self.post, pb.FollowerFrame(entry=entry))

        self.store = Store(publish)
        # The leader makes no call before it has heard that this rank is loaded.
        self.agent: AgentServer | None = None
        self.on_disk_call: Callable[[pb.AgentCall], object] | None = None
        self.on_adapter_call: Callable[[pb.AgentCall], object] | None = None
        self._address = pod.leader_address
        self._join = pb.Join(rank=rank, pid=os.getpid(), settings=shared_settings(pod))
        self._dialer = dialer
        self._on_ready = on_ready
        self._outbox: Outbox[pb.FollowerFrame] = Outbox()

    def post(self, frame: pb.FollowerFrame) -> None:
        self._outbox.put_nowait(frame)

    def reply(self, reply: pb.AgentReply) -> None:
        self.post(pb.FollowerFrame(reply=reply))

    async def join(self, progress: Callable[[str], None]) -> pb.End | None:
        """Retries until the leader answers, since pods start in any order. Returns any refusal."""
        while True:
            self._call = self._dialer.follow(self._address)
            try:
                answer = await self._introduce()
            except WrongTokenError as error:
                raise ConfigError(f"the leader at {self._address} refuses: {error}") from None
            except StreamEndedError as error:
                progress(f"waiting for its leader at {self._address}: {error}")
                self._call.close()
                await asyncio.sleep(RETRY_S)
            else:
                return answer.end if answer.HasField("end") else None

    async def _introduce(self) -> pb.LeaderFrame:
        with contextlib.suppress(StreamEndedError):  # Only a read is sure to say why.
            await self._call.write(pb.FollowerFrame(join=self._join))
        return await self._call.read()

    async def handle_frames(self) -> pb.End:
        """Handles frames until the leader sends End. Raises StreamEndedError if it vanishes."""
        writing = asyncio.create_task(self._outbox.deliver(self._call))
        try:
            while not (frame := await self._call.read()).HasField("end"):
                self._handle(frame)
            return frame.end
        finally:
            writing.cancel()

    def _handle(self, frame: pb.LeaderFrame) -> None:
        match frame.WhichOneof("frame"):
            case "call" if self.on_disk_call is not None and frame.call.HasField("disk"):
                self.on_disk_call(frame.call)
            case "call" if self.on_adapter_call is not None and frame.call.HasField("adapter"):
                self.on_adapter_call(frame.call)
            case "call" if self.agent is not None:
                self.agent.take(frame.call)
            case "entry":
                self.store.receive(frame.entry.key, frame.entry.value)
            case "stage" if frame.stage == pb.STAGE_READY:
                self._on_ready()


# How long a failed rank waits for the leader's End, so that its report is not cut off.
DISMISSAL_LIMIT_S = 5.0


class FollowerProcess(RankProcess):
    def __init__(self, pod: Pod, rank: int, probe_listener: socket.socket) -> None:
        super().__init__(pod, rank, probe_listener)
        # For the probes.
        self.state = worker_pb2.WORKER_STATE_STARTING
        self.detail = "starting"
        dialer = rpc.GrpcDialer(pod.token, pod.tls, pod.spec.peer_timeout_s)
        self._leader = LeaderConnection(pod, rank, dialer, self._ready)
        self._background = Background(self.crashed)
        self._joined = False
        self._leaving = False
        self._steps: FollowerLoop | None = None
        self._network: NetworkReport | None = None
        # The step that it was computing at the last heartbeat.
        self._computed: int | None = None
        self._end: asyncio.Future[pb.End] = self.loop.create_future()

    async def serve(self) -> int:
        if self.is_first_in_pod:
            await serve_probes(self, [], self.probe_listener)
        self._background.start(self._follow())
        end = await self._end
        if end.reason and self.crash is None and self.is_first_in_pod:
            self.log_exit_reason(end.reason)
        return end.exit_code

    def begin_shutdown(self) -> None:
        self._leaving = True
        if self._joined:
            self._send_heartbeat()
        elif self.is_first_in_pod:
            self._finish(pb.End())

    def fail(self, error: BaseException) -> None:
        self.state, self.detail = worker_pb2.WORKER_STATE_UNAVAILABLE, reason_of(error)
        failure = pb.Failure(kind=_kind_of(error), reason=self.detail, report=report_of(error))
        if failure.kind != pb.Failure.KIND_STALL:  # The watchdog has logged it.
            self.log_exit_reason(failure.reason, failure.report)
        self._leader.post(pb.FollowerFrame(failure=failure))
        delay_s = DISMISSAL_LIMIT_S if self._joined else 0
        self.loop.call_later(delay_s, self._finish, pb.End(exit_code=exit_code_of(error)))

    def _finish(self, end: pb.End) -> None:
        if not self._end.done():
            self._end.set_result(end)

    async def _follow(self) -> None:
        # Joining has no limit. From then on the leader watches, as it sees every rank's progress.
        if self.is_first_in_pod:
            log.info("waiting for its leader at %s", self.pod.leader_address)
        refusal = await self._leader.join(self._set_progress)
        if refusal is not None:
            self._finish(refusal)
            return
        self._joined = True
        self._background.start(self._send_heartbeats())
        self._background.start(self._start())
        try:
            self._finish(await self._leader.handle_frames())
        except StreamEndedError as error:
            self._finish(pb.End(exit_code=1, reason=f"its leader, rank 0, is gone: {error}"))

    async def _start(self) -> None:
        leader = self._leader
        transport = await prepare_rank(self.pod)
        own = await load_rank(self.pod, self.rank, transport, leader.store, self._set_progress)
        leader.agent = AgentServer(own.agent, leader.reply, self._background)
        start, reply = self._background.start, leader.reply
        if (disk := own.disk) is not None:
            leader.on_disk_call = lambda call: start(answer_disk_call(disk, call, reply))
        if (adapters := own.adapters) is not None:
            leader.on_adapter_call = lambda call: start(answer_adapter_call(adapters, call, reply))
        # It brings in torch, which loading has done by now.
        from disagg_worker.executor.multi_rank import FollowerLoop

        assert own.peers is not None
        steps = FollowerLoop(own.runner, own.peers.mesh, self.crashed_threadsafe, own.offloader)
        own.thread.submit(steps.run)
        checks = [
            Check(
                lambda: steps.finished, lambda: steps.computing, "a pass has not returned {}".format
            ),
            # A longer timeout, so that the rank at fault reports first.
            Check(
                lambda: steps.finished,
                lambda: steps.busy,
                "a pass has waited for other ranks {}".format,
                patience=2,
            ),
            link_setup_check(transport.setups),
        ]
        Watchdog(self.pod.engine.stall_timeout_s, checks, list, self._stalled).start()
        self._steps, self._network = steps, NetworkReport(self.pod, transport, own)
        self._set_progress("")
        self._send_heartbeat()

    def _set_progress(self, progress: str) -> None:
        if self.state == worker_pb2.WORKER_STATE_STARTING:
            self.detail = progress

    def _ready(self) -> None:
        if self.state == worker_pb2.WORKER_STATE_STARTING:
            self.state = worker_pb2.WORKER_STATE_READY

    async def _send_heartbeats(self) -> None:
        period_s = StallDetector(self.pod.engine.stall_timeout_s).interval_s / 2
        while True:
            self._send_heartbeat()
            await asyncio.sleep(period_s)

    def _send_heartbeat(self) -> None:
        steps, before = self._steps, self._computed
        self._computed = steps.finished if steps is not None and steps.computing else None
        heartbeat = pb.Heartbeat(
            progress=self.detail, loaded=steps is not None, leaving=self._leaving
        )
        if self._network is not None:
            heartbeat.network.CopyFrom(self._network.now())
        if self._computed is not None:
            heartbeat.computing = True
            # The leader's watchdog may fire first, and end the group before ours reports.
            heartbeat.stacks.extend(stacks() if self._computed == before else ())
        self._leader.post(pb.FollowerFrame(heartbeat=heartbeat))

    def _stalled(self, reason: str, report: str) -> None:
        """Reports a stall and exits, on the watchdog's thread, since the event loop may be hung."""
        self.log_exit_reason(reason, report)
        self.crashed_threadsafe(RankError(reason, report, stalled=True))
        time.sleep(DISMISSAL_LIMIT_S)
        exit_now(1)


def _kind_of(error: BaseException) -> "pb.Failure.Kind.ValueType":
    if isinstance(error, ConfigError):
        return pb.Failure.KIND_CONFIG
    stalled = isinstance(error, RankError) and error.stalled
    return pb.Failure.KIND_STALL if stalled else pb.Failure.KIND_CRASH
