"""The RPC by which the leader drives a follower's agent: `RemoteAgent` calls `AgentServer`.

A link's handle is the number of the call that created it.
"""

import asyncio
import itertools
from collections.abc import Callable

import numpy as np

from disagg_api.v1 import ranks_pb2 as pb
from disagg_worker.kv_transfer.agent import AgentLink, Spans, TransferAgent
from disagg_worker.kv_transfer.transport.interface import LinkError, UnsafeBuffersError
from disagg_worker.utils.tasks import Background

_RELEASED = "the link is closed"


class RemoteAgent:
    def __init__(
        self, post: Callable[[pb.AgentCall], None], limit_s: float, on_silence: Callable[[], None]
    ) -> None:
        """`on_silence` must end the worker: the follower may still be writing into its pool."""
        self._post = post
        self._limit_s = limit_s
        self._on_silence = on_silence
        self._numbers = itertools.count(1)
        self._replies: dict[int, asyncio.Future[pb.AgentReply]] = {}
        self._lost: str | None = None

    def new_link(self) -> AgentLink:
        return _RemoteLink(self)

    def answered(self, reply: pb.AgentReply) -> None:
        if waiting := self._replies.pop(reply.number, None):
            waiting.set_result(reply)

    def lose(self, reason: str) -> None:
        """Fails every pending and future call."""
        self._lost = reason
        for number in list(self._replies):
            self.answered(pb.AgentReply(number=number, link_error=reason))

    def start(self, call: pb.AgentCall) -> asyncio.Future[pb.AgentReply]:
        call.number = next(self._numbers)
        loop = asyncio.get_running_loop()
        reply = self._replies[call.number] = loop.create_future()
        if call.HasField("release"):
            deadline = loop.call_later(self._limit_s, self._on_silence)
            reply.add_done_callback(lambda _: deadline.cancel())
        if self._lost is None:
            self._post(call)
        else:
            self.lose(self._lost)
        return reply


class _RemoteLink:
    """Cancelling a call leaves the follower working on it, until the link is closed."""

    def __init__(self, agent: RemoteAgent) -> None:
        self._agent = agent
        self._handle = 0
        self._is_open = False
        self._released: asyncio.Future[pb.AgentReply] | None = None

    async def offer(self) -> bytes:
        return await self._call(pb.AgentCall(invite=pb.Nothing()))

    async def accept(self) -> None:
        await self._call(pb.AgentCall(accept=pb.Nothing()))
        self._is_open = True

    async def connect(self, handshake: bytes) -> None:
        await self._call(pb.AgentCall(connect=handshake))
        self._is_open = True

    async def send(self, spans: Spans, *, packed: bool) -> None:
        await self._call(pb.AgentCall(send=_to_wire(spans, packed)))

    async def receive(self, spans: Spans, *, packed: bool) -> None:
        await self._call(pb.AgentCall(receive=_to_wire(spans, packed)))

    async def send_trial(self, data: bytes) -> None:
        await self._call(pb.AgentCall(send_trial=data))

    async def receive_trial(self, size_bytes: int) -> bytes:
        return await self._call(pb.AgentCall(receive_trial=size_bytes))

    async def close(self) -> None:
        if self._released is None:
            release = pb.AgentCall(handle=self._handle, release=pb.Nothing())
            self._released = self._agent.start(release)
        # A link that never opened has touched no block, so nothing waits for its release.
        if self._is_open and (reply := await asyncio.shield(self._released)).HasField("link_error"):
            raise UnsafeBuffersError(reply.link_error)

    async def _call(self, call: pb.AgentCall) -> bytes:
        call.handle = self._handle
        pending = self._agent.start(call)
        self._handle = self._handle or call.number
        reply = await asyncio.shield(pending)
        if reply.HasField("link_error"):
            raise LinkError(reply.link_error)
        return reply.data


class AgentServer:
    def __init__(
        self, agent: TransferAgent, post: Callable[[pb.AgentReply], None], background: Background
    ) -> None:
        self._agent = agent
        self._post = post
        self._background = background
        self._links: dict[int, AgentLink] = {}
        # Each call in progress, with its link's handle.
        self._running: dict[asyncio.Task[pb.AgentReply], int] = {}

    def take(self, call: pb.AgentCall) -> None:
        def answer(task: asyncio.Task[pb.AgentReply]) -> None:
            self._running.pop(task, None)
            if task.cancelled():
                self._post(pb.AgentReply(number=call.number, link_error=_RELEASED))
            elif task.exception() is None:
                self._post(task.result())

        task = self._background.start(self._reply_to(call))
        task.add_done_callback(answer)
        if not call.HasField("release"):
            self._running[task] = call.handle or call.number

    async def _reply_to(self, call: pb.AgentCall) -> pb.AgentReply:
        try:
            return pb.AgentReply(number=call.number, data=await self._execute(call))
        except LinkError as error:
            return pb.AgentReply(number=call.number, link_error=str(error))

    async def _execute(self, call: pb.AgentCall) -> bytes:
        kind = call.WhichOneof("call")
        if kind in ("invite", "connect"):
            self._links[call.number] = self._agent.new_link()
        if kind == "release":
            await self._release(call.handle)
            return b""
        if (link := self._links.get(call.handle or call.number)) is None:
            raise LinkError(_RELEASED)
        match kind:
            case "invite":
                return await link.offer()
            case "accept":
                await link.accept()
            case "connect":
                await link.connect(call.connect)
            case "send":
                await link.send(_from_wire(call.send), packed=call.send.packed)
            case "receive":
                await link.receive(_from_wire(call.receive), packed=call.receive.packed)
            case "send_trial":
                await link.send_trial(call.send_trial)
            case _:
                return await link.receive_trial(call.receive_trial)
        return b""

    async def _release(self, handle: int) -> None:
        if users := [task for task, used in self._running.items() if used == handle]:
            for task in users:
                task.cancel()
            await asyncio.wait(users)
        if link := self._links.pop(handle, None):
            await link.close()


def _to_wire(spans: Spans, packed: bool) -> pb.Spans:
    offsets, sizes = spans.T.tolist()
    return pb.Spans(offsets=offsets, sizes=sizes, packed=packed)


def _from_wire(spans: pb.Spans) -> Spans:
    return np.array([spans.offsets[:], spans.sizes[:]], np.int64).T
