"""The leader's end of the followers' control streams: joins, heartbeats and shutdown."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from disagg_api.errors import ConfigError
from disagg_api.streams import FollowStream, Stream, StreamEndedError
from disagg_api.v1 import ranks_pb2 as pb
from disagg_worker.distributed.interface import RankError, Store
from disagg_worker.kv_transfer.remote_agent import RemoteAgent
from disagg_worker.server.pod import difference

T = TypeVar("T")


class Outbox(asyncio.Queue[T]):
    """Lets any task post to a single-writer stream. It needs no bound: each link has one call at a
    time, and silent peers time out."""

    async def deliver(self, stream: Stream[Any, T]) -> None:
        """Returns when the stream has ended, which its reader learns too."""
        with contextlib.suppress(StreamEndedError):
            while True:
                await stream.write(await self.get())


log = logging.getLogger(__name__)

DISMISSAL_LIMIT_S = 1.0


class Follower:
    """The leader's view of one follower. The watchdog reads it from another thread."""

    def __init__(self, rank: int, limit_s: float, fail: Callable[[Exception], None]) -> None:
        self.rank = rank
        # It is 0 until the rank has joined.
        self.pid = 0
        self.present = False
        self.heartbeat = pb.Heartbeat()
        self.heartbeats = 0
        self._heartbeat_at = 0.0
        self._limit_s = limit_s
        self.outbox: Outbox[pb.LeaderFrame] = Outbox()
        silence = f"rank {rank} has not closed a KV link in {limit_s:g} s (stallTimeout)"
        self.agent = RemoteAgent(
            lambda call: self.outbox.put_nowait(pb.LeaderFrame(call=call)),
            limit_s,
            lambda: fail(RankError(silence, stalled=True)),
        )

    @property
    def is_straggler(self) -> bool:
        """Whether a stuck step is this rank's fault, where the others only wait for it."""
        return self.heartbeat.computing or time.monotonic() - self._heartbeat_at > self._limit_s / 2

    def on_heartbeat(self, heartbeat: pb.Heartbeat) -> None:
        self.heartbeat, self._heartbeat_at = heartbeat, time.monotonic()
        self.heartbeats += 1


class RankGroup:
    def __init__(
        self,
        ranks: int,
        settings: Mapping[str, str],
        limit_s: float,
        *,
        on_failure: Callable[[Exception], None],
        on_leaving: Callable[[], None],
    ) -> None:
        loop = asyncio.get_running_loop()

        def publish(key: str, value: bytes) -> None:
            loop.call_soon_threadsafe(self._replicate, pb.StoreEntry(key=key, value=value))

        self.store = Store(publish)
        self.followers = [Follower(rank, limit_s, on_failure) for rank in range(1, ranks)]
        self._settings = settings
        self._on_failure = on_failure
        self._on_leaving = on_leaving
        self._refusal = ""
        self._dismissed = False
        self._changed = asyncio.Event()

    async def all_joined(self, ranks_in_pod: int, progress: Callable[[str], None]) -> None:
        logged: list[int] = []
        while missing := [follower.rank for follower in self.followers if not follower.pid]:
            line = f"waiting for rank {', '.join(map(str, missing))} to join"
            if pods := sorted({rank // ranks_in_pod for rank in missing} - {0}):
                line += f", from the group's pod {', '.join(map(str, pods))}"
                if pods != logged:
                    log.info("%s", line)
                    logged = pods
            progress(line + self._refusal)
            await self._change()

    async def all_loaded(self) -> None:
        while not all(follower.heartbeat.loaded for follower in self.followers):
            await self._change()

    def progress(self) -> list[str]:
        return [
            f"rank {m.rank}: {m.heartbeat.progress}" for m in self.followers if m.heartbeat.progress
        ]

    def announce_ready(self) -> None:
        self._broadcast(pb.LeaderFrame(stage=pb.STAGE_READY))

    async def dismiss(self, exit_code: int, reason: str) -> None:
        self._dismissed = True
        self._broadcast(_end(exit_code, reason))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DISMISSAL_LIMIT_S):
                while any(follower.present for follower in self.followers):
                    await self._change()
        for follower in self.followers:
            follower.agent.lose("the worker is ending")

    async def follow(self, stream: FollowStream) -> None:
        """Serves one follower's Follow RPC."""
        with contextlib.suppress(StreamEndedError):
            join = (await stream.read()).join
            if refusal := self._refuse(join):
                log.warning("%s", refusal[1])
                self._refusal = f" ({refusal[1]})"
                self._changed.set()
                await stream.write(_end(*refusal))
            else:
                await self._serve_follower(self.followers[join.rank - 1], join.pid, stream)

    def _refuse(self, join: pb.Join) -> tuple[int, str] | None:
        """Returns the exit code and reason with which to refuse a follower, or None."""
        refused = f"rank {join.rank} is refused"
        if differs := difference(self._settings, join.settings):
            return 2, f"{refused}: {differs}; give all pods of a group the same spec and image"
        if not 0 < join.rank <= len(self.followers):
            return 2, f"{refused}: the worker has {len(self.followers) + 1} ranks"
        if self.followers[join.rank - 1].pid:
            return 1, f"{refused}: another process has joined with that --node"
        return None

    async def _serve_follower(self, follower: Follower, pid: int, stream: FollowStream) -> None:
        follower.pid, follower.present = pid, True
        self._changed.set()
        writing = None
        try:
            await stream.write(pb.LeaderFrame(stage=pb.STAGE_JOINED))
            writing = asyncio.create_task(follower.outbox.deliver(stream))
            while True:
                self._handle(follower, await stream.read())
        finally:
            if writing is not None:
                writing.cancel()
            gone = f"rank {follower.rank} is gone: it died or froze, or its network did"
            if not self._dismissed:
                self._on_failure(RankError(gone))
            follower.agent.lose(gone)
            follower.present = False
            self._changed.set()

    def _handle(self, follower: Follower, frame: pb.FollowerFrame) -> None:
        match frame.WhichOneof("frame"):
            case "reply":
                follower.agent.answered(frame.reply)
            case "entry":
                self._replicate(frame.entry)
            case "heartbeat":
                follower.on_heartbeat(frame.heartbeat)
                self._changed.set()
                if frame.heartbeat.leaving:
                    self._on_leaving()
            case "failure":
                self._on_failure(_error_of(follower.rank, frame.failure))

    def _replicate(self, entry: pb.StoreEntry) -> None:
        """Copies a store entry to every rank. It is queued for those that have yet to join."""
        self.store.receive(entry.key, entry.value)
        self._broadcast(pb.LeaderFrame(entry=entry))

    def _broadcast(self, frame: pb.LeaderFrame) -> None:
        for follower in self.followers:
            follower.outbox.put_nowait(frame)

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def _end(exit_code: int, reason: str) -> pb.LeaderFrame:
    return pb.LeaderFrame(end=pb.End(exit_code=exit_code, reason=reason))


def _error_of(rank: int, failure: pb.Failure) -> Exception:
    reason = f"rank {rank}: {failure.reason}"
    if failure.kind == pb.Failure.KIND_CONFIG:
        return ConfigError(reason)
    return RankError(reason, failure.report, stalled=failure.kind == pb.Failure.KIND_STALL)
