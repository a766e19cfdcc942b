"""The decode end of a lane: one Prefill stream and the link that it owns.

Nothing that the peer says is trusted. Data lands only in the request's own blocks, and any
surprise ends this lane and nothing else.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import AsyncIterator

from disagg_api.errors import Code, RequestError
from disagg_api.streams import PrefillCall, StreamEndedError, error_from_wire
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.copy_plan import CopyPlanner, Region, covering
from disagg_worker.core.request import Peer, Request
from disagg_worker.handoff.memory import Span
from disagg_worker.handoff.site import SILENCE_LIMIT_S, Site, transfer_limit_s
from disagg_worker.tasks import Background, uninterrupted
from disagg_worker.transport.interface import Link, LinkError

MAX_UNREAD_REPLIES = 64


class Lane:
    """Its methods raise RequestError, after which it must be closed."""

    def __init__(self, site: Site, peer: Peer, call: PrefillCall, background: Background) -> None:
        self.peer = peer
        self.failure: RequestError | None = None
        self._site = site
        self._call = call
        self._link: Link | None = None
        self._planner = CopyPlanner(site.layout, site.layout)
        self._replies: asyncio.Queue[pb.PrefillReply] = asyncio.Queue(MAX_UNREAD_REPLIES)
        self._deadline: asyncio.Timeout | None = None
        self._job_numbers = itertools.count()
        # Reads all the time, because only the stream can tell that a peer froze mid-transfer.
        self.listening = background.start(self._listen())

    async def open(self, trial_bytes: int) -> None:
        site = self._site
        trial = hashlib.shake_128(site.incarnation.encode()).digest(trial_bytes)
        hello = pb.OpenLane(
            incarnation=self.peer.incarnation,
            fingerprint=site.fingerprint,
            transport=site.transport.name,
            block_tokens=site.layout.block_tokens,
            trial=trial,
        )
        async with self._within(SILENCE_LIMIT_S):
            await self._call.write(pb.PrefillCall(open=hello))
            opened = (await self._replies.get()).opened
            try:
                source = dataclasses.replace(site.layout, block_tokens=opened.block_tokens)
                self._planner = CopyPlanner(source, site.layout)
            except ValueError as error:
                raise self._failed(str(error)) from None
            self._link = await site.transport.connect(opened.invitation)
            echo = await site.memory.receive_trial(self._link, trial_bytes)
        if echo != trial:
            raise self._failed("the trial transfer arrived changed")

    async def fetch(self, request: Request) -> int:
        """Fills the request's blocks, and returns how many tokens the peer had cached."""
        arrived, total = self._planner.nothing_before(request.computed), request.reusable_tokens
        job = pb.Job(
            token_ids=request.tokens[:total],
            start=request.computed,
            blocks=request.blocks,
            number=next(self._job_numbers),
        )
        async with self._within(SILENCE_LIMIT_S):
            await self._call.write(pb.PrefillCall(job=job))
        while True:
            async with self._within(SILENCE_LIMIT_S):
                reply = await self._replies.get()
            match reply.WhichOneof("reply"):
                case "working":
                    pass
                case "sending":
                    arrived = await self._receive(reply.sending, arrived, request)
                case "sent" if self._planner.is_last(arrived, total):
                    return reply.sent.cached_tokens
                case kind:
                    raise self._failed(f"it said {kind!r} out of turn")

    async def close(self) -> None:
        self.listening.cancel()
        self._call.close()
        if self._link is not None:
            await uninterrupted(self._link.close())

    async def _receive(self, sending: pb.Sending, last: Region, request: Request) -> Region:
        assert self._link is not None
        planner = self._planner
        region = Region(sending.start, sending.end, sending.first_layer, sending.end_layer)
        theirs = covering(region, planner.source)
        if not planner.follows(last, region, request.reusable_tokens):
            raise self._failed(f"it announced {region} after {last}")
        if len(sending.blocks) != theirs.stop - theirs.start:
            raise self._failed(f"it named {len(sending.blocks)} blocks for {region}")
        ours = request.blocks[covering(region, planner.destination)]
        spans = [Span(c.destination, c.size) for c in planner.plan(region, sending.blocks, ours)]
        size_bytes = sum(span.size for span in spans)
        async with self._within(transfer_limit_s(size_bytes)):
            packed = not planner.moves_whole_blocks(region)
            await self._site.memory.receive(self._link, spans, packed=packed)
        self._site.totals.bytes += size_bytes
        return region

    async def _listen(self) -> None:
        try:
            while not (reply := await self._call.read()).HasField("error"):
                await self._replies.put(reply)
            error = error_from_wire(reply.error)
            # A full queue is no failure, and a refusal that no retry can cure keeps its status.
            passed_on = error.code is Code.OVERLOADED or not error.code.meaning.retryable
            self.failure = error if passed_on else self._failed(error.message)
        except StreamEndedError as error:
            self.failure = self._failed(str(error))
        if self._deadline is not None and not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time())

    @contextlib.asynccontextmanager
    async def _within(self, limit_s: float) -> AsyncIterator[None]:
        """Bounds a wait, and cuts it short when the stream ends."""
        if self.failure is not None:
            raise self.failure
        try:
            async with asyncio.timeout(limit_s) as self._deadline:
                yield
        except TimeoutError:
            raise self.failure or self._failed(f"nothing came for {limit_s:.0f} s") from None
        except (LinkError, StreamEndedError) as error:
            raise self.failure or self._failed(str(error)) from None
        finally:
            self._deadline = None

    def _failed(self, reason: str) -> RequestError:
        message = f"the hand-off from the prefill worker at {self.peer.address} failed: {reason}"
        return RequestError(Code.HANDOFF_FAILED, message)
