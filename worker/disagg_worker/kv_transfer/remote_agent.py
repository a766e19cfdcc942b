"""A follower's `TransferAgent` as its leader drives it. `port_server.py` is the other end."""

import asyncio
import itertools
from collections.abc import Callable

import numpy as np

from disagg_api.v1 import ranks_pb2 as pb
from disagg_worker.kv_transfer.agent import AgentLink, PoolHandshake, Spans, TransferAgent
from disagg_worker.kv_transfer.transport.interface import LinkError, UnsafeBuffersError
from disagg_worker.utils.tasks import Background

_RELEASED = "the link is closed"


class RemoteAgent:
    def __init__(
        self, post: Callable[[pb.PortCall], None], limit_s: float, on_silence: Callable[[], None]
    ) -> None:
        """`on_silence` must end the worker: the follower may still be writing into its pool."""
        self._post = post
        self._limit_s = limit_s
        self._on_silence = on_silence
        self._numbers = itertools.count(1)
        self._replies: dict[int, asyncio.Future[pb.PortReply]] = {}
        self._lost: str | None = None

    async def new_handshake(self) -> PoolHandshake:
        return _Handshake(*await self.open(pb.PortCall(invite=pb.Nothing())))

    async def connect(self, handshake: bytes) -> AgentLink:
        handle, _ = await self.open(pb.PortCall(connect=handshake))
        return _Link(handle)

    def answered(self, reply: pb.PortReply) -> None:
        if waiting := self._replies.pop(reply.number, None):
            waiting.set_result(reply)

    def lose(self, reason: str) -> None:
        """Fails every call, now and from now on."""
        self._lost = reason
        for number in list(self._replies):
            self.answered(pb.PortReply(number=number, link_error=reason))

    async def open(self, call: pb.PortCall) -> tuple["_Handle", bytes]:
        reply = self.start(call)
        handle = _Handle(self, call.number)
        try:
            return handle, await _result(reply)
        except BaseException:
            handle.release_soon()
            raise

    def start(self, call: pb.PortCall) -> asyncio.Future[pb.PortReply]:
        call.number = next(self._numbers)
        reply = self._replies[call.number] = asyncio.get_running_loop().create_future()
        if self._lost is None:
            self._post(call)
        else:
            self.lose(self._lost)
        return reply

    def insist_on(self, reply: asyncio.Future[pb.PortReply]) -> None:
        deadline = asyncio.get_running_loop().call_later(self._limit_s, self._on_silence)
        reply.add_done_callback(lambda _: deadline.cancel())


class _Handle:
    def __init__(self, port: RemoteAgent, number: int) -> None:
        self.port = port
        self.number = number
        self._released: asyncio.Future[pb.PortReply] | None = None

    async def call(self, call: pb.PortCall) -> bytes:
        """Cancelling it leaves the follower at work, until the handle is released."""
        call.handle = self.number
        return await _result(self.port.start(call))

    def release_soon(self) -> asyncio.Future[pb.PortReply]:
        if self._released is None:
            self._released = self.port.start(pb.PortCall(handle=self.number, release=pb.Nothing()))
            self.port.insist_on(self._released)
        return self._released

    async def release(self) -> None:
        try:
            await _result(self.release_soon())
        except LinkError as error:
            raise UnsafeBuffersError(str(error)) from None


class _Handshake:
    def __init__(self, handle: _Handle, text: bytes) -> None:
        self.text = text
        self._handle = handle

    async def accepted(self) -> AgentLink:
        call = pb.PortCall(handle=self._handle.number, accept=pb.Nothing())
        handle, _ = await self._handle.port.open(call)
        return _Link(handle)

    async def withdraw(self) -> None:
        # It has touched no block, so nothing depends on when it goes.
        self._handle.release_soon()


class _Link:
    def __init__(self, handle: _Handle) -> None:
        self._handle = handle

    async def send(self, spans: Spans, *, packed: bool) -> None:
        await self._handle.call(pb.PortCall(send=_to_wire(spans, packed)))

    async def receive(self, spans: Spans, *, packed: bool) -> None:
        await self._handle.call(pb.PortCall(receive=_to_wire(spans, packed)))

    async def send_trial(self, data: bytes) -> None:
        await self._handle.call(pb.PortCall(send_trial=data))

    async def receive_trial(self, size_bytes: int) -> bytes:
        return await self._handle.call(pb.PortCall(receive_trial=size_bytes))

    async def close(self) -> None:
        await self._handle.release()


async def _result(reply: asyncio.Future[pb.PortReply]) -> bytes:
    answer = await asyncio.shield(reply)
    if answer.HasField("link_error"):
        raise LinkError(answer.link_error)
    return answer.data


def _to_wire(spans: Spans, packed: bool) -> pb.Spans:
    offsets, sizes = spans.T.tolist()
    return pb.Spans(offsets=offsets, sizes=sizes, packed=packed)


class AgentServer:
    def __init__(
        self, port: TransferAgent, post: Callable[[pb.PortReply], None], background: Background
    ) -> None:
        self._port = port
        self._post = post
        self._background = background
        self._handshakes: dict[int, PoolHandshake] = {}
        self._links: dict[int, AgentLink] = {}
        # Each call under way, with the handles that it makes or uses.
        self._running: dict[asyncio.Task[pb.PortReply], tuple[int, int]] = {}

    def take(self, call: pb.PortCall) -> None:
        def answer(task: asyncio.Task[pb.PortReply]) -> None:
            self._running.pop(task, None)
            if task.cancelled():
                self._post(pb.PortReply(number=call.number, link_error=_RELEASED))
            elif task.exception() is None:
                self._post(task.result())

        task = self._background.start(self._reply_to(call))
        task.add_done_callback(answer)
        if not call.HasField("release"):
            self._running[task] = (call.number, call.handle)

    async def _reply_to(self, call: pb.PortCall) -> pb.PortReply:
        try:
            return pb.PortReply(number=call.number, data=await self._carry_out(call))
        except LinkError as error:
            return pb.PortReply(number=call.number, link_error=str(error))

    async def _carry_out(self, call: pb.PortCall) -> bytes:
        match call.WhichOneof("call"):
            case "invite":
                handshake = self._handshakes[call.number] = await self._port.new_handshake()
                return handshake.text
            case "accept" if call.handle in self._handshakes:
                self._links[call.number] = await self._handshakes[call.handle].accepted()
            case "connect":
                self._links[call.number] = await self._port.connect(call.connect)
            case "release":
                await self._release(call.handle)
            case _ if call.handle in self._links:
                return await _use(self._links[call.handle], call)
            case _:
                raise LinkError(_RELEASED)
        return b""

    async def _release(self, handle: int) -> None:
        if users := [task for task, handles in self._running.items() if handle in handles]:
            for task in users:
                task.cancel()
            await asyncio.wait(users)
        if handshake := self._handshakes.pop(handle, None):
            await handshake.withdraw()
        if link := self._links.pop(handle, None):
            await link.close()


async def _use(link: AgentLink, call: pb.PortCall) -> bytes:
    match call.WhichOneof("call"):
        case "send":
            await link.send(_spans(call.send), packed=call.send.packed)
        case "receive":
            await link.receive(_spans(call.receive), packed=call.receive.packed)
        case "send_trial":
            await link.send_trial(call.send_trial)
        case _:
            return await link.receive_trial(call.receive_trial)
    return b""


def _spans(spans: pb.Spans) -> Spans:
    return np.array([spans.offsets[:], spans.sizes[:]], np.int64).T
