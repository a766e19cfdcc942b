"""The prefill end of a lane: computes each job, and sends its blocks as they become complete."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable

from disagg_api.errors import Code, RequestError
from disagg_api.streams import PrefillStream, StreamEndedError, error_to_wire
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.copy_plan import CopyPlanner, Region, covering
from disagg_worker.core.layout import blocks_for
from disagg_worker.core.request import Finish, Request
from disagg_worker.handoff.memory import Span
from disagg_worker.handoff.site import HEARTBEAT_S, SILENCE_LIMIT_S, Site, transfer_limit_s
from disagg_worker.tasks import uninterrupted
from disagg_worker.transport.interface import Link, LinkError

log = logging.getLogger(__name__)


async def serve_lane(site: Site, stream: PrefillStream, check_willing: Callable[[], None]) -> None:
    """Until the caller hangs up or something fails. `check_willing` may refuse each job."""
    try:
        await _serve(site, stream, check_willing)
    except StreamEndedError:
        pass
    except RequestError as error:
        await refuse(stream, error)
    except (LinkError, TimeoutError) as error:
        reason = str(error) or "the decode worker did not take its data in time"
        log.info("a lane ended: %s", reason)
        await refuse(stream, RequestError(Code.HANDOFF_FAILED, reason))


async def refuse(stream: PrefillStream, error: RequestError) -> None:
    with contextlib.suppress(StreamEndedError, TimeoutError):
        await _reply(stream, pb.PrefillReply(error=error_to_wire(error)))


async def _serve(site: Site, stream: PrefillStream, check_willing: Callable[[], None]) -> None:
    link = None
    try:
        async with asyncio.timeout(SILENCE_LIMIT_S):
            call = await stream.read()
            planner = _agree(site, call)
            invitation = site.transport.invite()
            try:
                size = site.layout.block_tokens
                opened = pb.LaneOpened(invitation=invitation.text, block_tokens=size)
                await stream.write(pb.PrefillReply(opened=opened))
                link = await invitation.accepted()
            finally:
                await uninterrupted(invitation.withdraw())
            await site.memory.send_trial(link, call.open.trial)
        for number in itertools.count():
            call = await stream.read()
            check_willing()
            await _Handoff(site, stream, link, planner, _checked_job(call, number, planner)).run()
    finally:
        if link is not None:
            await uninterrupted(link.close())


def _agree(site: Site, call: pb.PrefillCall) -> CopyPlanner:
    theirs = call.open
    if not theirs.trial:
        raise _refusal("a lane must start with OpenLane")
    if theirs.incarnation != site.incarnation:
        raise _refusal("the worker at this address has restarted")
    if theirs.fingerprint != site.fingerprint:
        raise _refusal("the two workers differ in weights, config, KV format or protocol version")
    if theirs.transport != site.transport.name:
        raise _refusal(f"one worker uses {theirs.transport!r} and one {site.transport.name!r}")
    try:
        destination = dataclasses.replace(site.layout, block_tokens=theirs.block_tokens)
        return CopyPlanner(site.layout, destination)
    except ValueError as error:
        raise _refusal(str(error)) from None


def _checked_job(call: pb.PrefillCall, number: int, planner: CopyPlanner) -> pb.Job:
    job, size = call.job, planner.destination.block_tokens
    if not job.start < len(job.token_ids) or job.start % size:
        raise _refusal("expected a job that starts at one of its prompt's blocks")
    if job.number != number:
        raise _refusal(f"expected job {number} of this lane, and got job {job.number}")
    if len(job.blocks) < blocks_for(len(job.token_ids), size):
        raise _refusal("the job has too few blocks for its prompt")
    return job


def _refusal(reason: str) -> RequestError:
    return RequestError(Code.HANDOFF_FAILED, reason)


async def _reply(stream: PrefillStream, reply: pb.PrefillReply) -> None:
    async with asyncio.timeout(SILENCE_LIMIT_S):
        await stream.write(reply)


class _Handoff:
    def __init__(
        self, site: Site, stream: PrefillStream, link: Link, planner: CopyPlanner, job: pb.Job
    ) -> None:
        self._site = site
        self._stream = stream
        self._link = link
        self._planner = planner
        self._job = job
        self._request = Request(list(job.token_ids))
        self._changed = asyncio.Event()

    async def run(self) -> None:
        engine, request = self._site.engine, self._request
        engine.submit(request, lambda _: self._changed.set())
        try:
            await self._send_all()
        except BaseException:
            engine.end(request, Finish.CANCELLED)
            await uninterrupted(self._link.close())
            raise
        finally:
            engine.transfer_over(request)
        self._site.totals.handoffs += 1
        engine.end(request, Finish.HANDED_OFF)

    async def _send_all(self) -> None:
        request, region = self._request, self._planner.nothing_before(self._job.start)
        while not self._planner.is_last(region, len(request.tokens)):
            try:
                async with asyncio.timeout(HEARTBEAT_S):
                    region = await self._ready_after(region)
            except TimeoutError:
                await _reply(self._stream, pb.PrefillReply(working=pb.Working()))
            else:
                await self._send(region)
        await _reply(self._stream, pb.PrefillReply(sent=pb.Sent(cached_tokens=request.cached)))

    async def _ready_after(self, last: Region) -> Region:
        request, total = self._request, len(self._request.tokens)
        while not isinstance(request.outcome, RequestError):
            if region := self._planner.next_region(last, request.computed, request.partial, total):
                return region
            self._changed.clear()
            await self._changed.wait()
        raise request.outcome

    async def _send(self, region: Region) -> None:
        planner = self._planner
        ours = self._request.blocks[covering(region, planner.source)]
        theirs = self._job.blocks[covering(region, planner.destination)]
        spans = [Span(copy.source, copy.size) for copy in planner.plan(region, ours, theirs)]
        size_bytes = sum(span.size for span in spans)
        sending = pb.Sending(blocks=ours, **region._asdict())
        async with asyncio.timeout(transfer_limit_s(size_bytes)):
            await self._stream.write(pb.PrefillReply(sending=sending))
            packed = not planner.moves_whole_blocks(region)
            await self._site.memory.send(self._link, spans, packed=packed)
        self._site.totals.bytes += size_bytes
