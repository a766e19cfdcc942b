"""A follower's end of its stream to the leader. `group.py` is the other end."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from disagg_api import rpc
from disagg_api.errors import ConfigError
from disagg_api.streams import StreamEndedError, WrongTokenError
from disagg_api.v1 import ranks_pb2 as pb
from disagg_worker.distributed.store import Store
from disagg_worker.kv_transfer.remote_agent import AgentServer
from disagg_worker.server.outbox import Outbox
from disagg_worker.server.pod import Pod
from disagg_worker.server.settings import shared_settings

RETRY_S = 0.25


class LeaderConnection:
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
        self._address = pod.leader_address
        self._join = pb.Join(rank=rank, pid=os.getpid(), settings=shared_settings(pod))
        self._dialer = dialer
        self._on_ready = on_ready
        self._outbox: Outbox[pb.FollowerFrame] = Outbox()

    def post(self, frame: pb.FollowerFrame) -> None:
        self._outbox.post(frame)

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

    async def attend(self) -> pb.End:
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
            case "call" if self.agent is not None:
                self.agent.take(frame.call)
            case "entry":
                self.store.receive(frame.entry.key, frame.entry.value)
            case "stage" if frame.stage == pb.STAGE_READY:
                self._on_ready()
