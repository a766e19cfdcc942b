"""Carries out a leader's calls on this rank's `Port`. `remote_port.py` is the other end."""

import asyncio
from collections.abc import Callable

import numpy as np

from disagg_api.v1 import ranks_pb2 as pb
from disagg_worker.kv_transfer.agent import PoolInvitation, PoolLink, Port
from disagg_worker.kv_transfer.memory import Spans
from disagg_worker.kv_transfer.transport.interface import LinkError
from disagg_worker.utils.tasks import Background

_RELEASED = "the link is closed"


class PortServer:
    def __init__(
        self, port: Port, post: Callable[[pb.PortReply], None], background: Background
    ) -> None:
        self._port = port
        self._post = post
        self._background = background
        self._invitations: dict[int, PoolInvitation] = {}
        self._links: dict[int, PoolLink] = {}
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
                invitation = self._invitations[call.number] = await self._port.invite()
                return invitation.text
            case "accept" if call.handle in self._invitations:
                self._links[call.number] = await self._invitations[call.handle].accepted()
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
        if invitation := self._invitations.pop(handle, None):
            await invitation.withdraw()
        if link := self._links.pop(handle, None):
            await link.close()


async def _use(link: PoolLink, call: pb.PortCall) -> bytes:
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
