"""The prefill end of a lane: computes each job, and sends its blocks as they become complete."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable

from disagg_api.errors import Code, RequestError
from disagg_api.sizes import ceil_div
from disagg_api.streams import PrefillStream, StreamEndedError, error_to_wire
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.copy_plan import CopyPlanner, Region, covering
from disagg_worker.core.request import Finish, Request
from disagg_worker.core.routes import Routes, routes_between
from disagg_worker.handoff.links import Links
from disagg_worker.handoff.site import HEARTBEAT_S, SILENCE_LIMIT_S, Site, transfer_limit_s
from disagg_worker.handoff.wire import layout_to_wire, peer_layout, tables_from_wire, tables_to_wire
from disagg_worker.transport.interface import LinkError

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
    async def announce(invitations: list[bytes]) -> None:
        opened = pb.LaneOpened(invitations=invitations, layout=layout_to_wire(site.layout))
        await stream.write(pb.PrefillReply(opened=opened))

    links = Links(site)
    try:
        async with asyncio.timeout(SILENCE_LIMIT_S):
            call = await stream.read()
            routes = _agree(site, call)
            await links.accept(routes.pairs, announce, call.open.trial)
        for number in itertools.count():
            call = await stream.read()
            check_willing()
            await _Handoff(site, stream, links, routes, _checked_job(call, number, routes)).run()
    finally:
        await links.close()


def _agree(site: Site, call: pb.PrefillCall) -> Routes:
    theirs = call.open
    if not theirs.trial:
        raise _refusal("a lane must start with OpenLane")
    if theirs.incarnation != site.incarnation:
        raise _refusal("the worker at this address has restarted")
    if theirs.fingerprint != site.fingerprint:
        raise _refusal("the two workers differ in weights, config, KV format or protocol version")
    if theirs.transport != site.transport:
        raise _refusal(f"one worker uses {theirs.transport!r} and one {site.transport!r}")
    try:
        return routes_between(site.layout, peer_layout(site.layout, theirs.layout), theirs.owner)
    except ValueError as error:
        raise _refusal(str(error)) from None


def _checked_job(call: pb.PrefillCall, number: int, routes: Routes) -> pb.Job:
    job, size = call.job, routes.destination.block_tokens
    if not job.start < len(job.token_ids) or job.start % size:
        raise _refusal("expected a job that starts at one of its prompt's blocks")
    if job.number != number:
        raise _refusal(f"expected job {number} of this lane, and got job {job.number}")
    needed = ceil_div(len(job.token_ids), size)
    enough = [len(table.blocks) >= needed for table in job.tables]
    if enough != [True] * len(routes.destination.groups):
        raise _refusal("the job has too few blocks for its prompt")
    return job


def _refusal(reason: str) -> RequestError:
    return RequestError(Code.HANDOFF_FAILED, reason)


async def _reply(stream: PrefillStream, reply: pb.PrefillReply) -> None:
    async with asyncio.timeout(SILENCE_LIMIT_S):
        await stream.write(reply)


class _Handoff:
    def __init__(
        self, site: Site, stream: PrefillStream, links: Links, routes: Routes, job: pb.Job
    ) -> None:
        self._site = site
        self._stream = stream
        self._links = links
        self._routes = routes
        self._planner = CopyPlanner(routes, job.start, len(job.token_ids))
        self._their_tables = tables_from_wire(job.tables)
        self._request = Request(
            list(job.token_ids),
            next_token=job.next_token_id,
            salt=job.cache_salt,
            keep_from=self._planner.first_tokens,
            traceparent=job.traceparent,
        )
        self._changed = asyncio.Event()

    async def run(self) -> None:
        engine, request = self._site.engine, self._request
        engine.submit(request, self._site.traced(request, lambda _: self._changed.set()))
        try:
            await self._send_all()
        except BaseException:
            engine.end(request, Finish.CANCELLED)
            await self._links.close()
            raise
        finally:
            engine.transfer_over(request)
        self._site.totals.handoffs += 1
        engine.end(request, Finish.HANDED_OFF)

    async def _send_all(self) -> None:
        request, region = self._request, self._planner.nothing_yet
        while not self._planner.is_last(region):
            try:
                async with asyncio.timeout(HEARTBEAT_S):
                    region = await self._ready_after(region)
            except TimeoutError:
                await _reply(self._stream, pb.PrefillReply(working=pb.Working()))
            else:
                await self._send(region)
        sent = pb.Sent(
            cached_tokens=request.cached,
            computing_s=request.timeline.computing_s,
            chunks=request.chunks,
        )
        await _reply(self._stream, pb.PrefillReply(sent=sent))

    async def _ready_after(self, last: Region) -> Region:
        request = self._request
        while not isinstance(request.outcome, RequestError):
            if region := self._planner.next_region(last, request.computed, request.partial):
                return region
            self._changed.clear()
            await self._changed.wait()
        raise request.outcome

    async def _send(self, region: Region) -> None:
        owner = self._request.owner
        ours = covering(region, self._routes.source, self._request.tables)
        theirs = covering(region, self._routes.destination, self._their_tables)
        shipments = self._planner.plan(region, owner, ours, theirs)
        size_bytes = sum(shipment.size_bytes for shipment in shipments)
        sending = pb.Sending(tables=tables_to_wire(ours), owner=owner, **region._asdict())
        async with asyncio.timeout(transfer_limit_s(size_bytes)), self._site.moving(size_bytes):
            await self._stream.write(pb.PrefillReply(sending=sending))
            await self._links.send(shipments)
