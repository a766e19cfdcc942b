"""The prefill end of a lane: computes each job, and sends its blocks as they become complete."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from disagg_api.errors import Code, RequestError
from disagg_api.fairness import Share
from disagg_api.sizes import ceil_div
from disagg_api.streams import PrefillStream, StreamEndedError, error_to_wire
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.request import Finish, Request, State
from disagg_worker.kv_cache.copy_plan import CopyPlanner, Region, Tables, covering
from disagg_worker.kv_cache.rank_mapping import Routes, routes_between
from disagg_worker.kv_transfer.context import (
    HEARTBEAT_S,
    RESERVE_LIMIT_S,
    SILENCE_LIMIT_S,
    Site,
    layout_to_wire,
    peer_layout,
    tables_from_wire,
    tables_to_wire,
    transfer_limit_s,
)
from disagg_worker.kv_transfer.links import Links
from disagg_worker.kv_transfer.transport.interface import LinkError

log = logging.getLogger(__name__)

T = TypeVar("T")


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
            await _Handoff(site, stream, links, routes, _checked_job(call, number)).run()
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
        return routes_between(site.layout, peer_layout(site.layout, theirs.layout), theirs.dp_rank)
    except ValueError as error:
        raise _refusal(str(error)) from None


def _checked_job(call: pb.PrefillCall, number: int) -> pb.Job:
    job = call.job
    if not job.token_ids:
        raise _refusal("expected a job")
    if job.number != number:
        raise _refusal(f"expected job {number} of this lane, and got job {job.number}")
    return job


def _checked_destination(call: pb.PrefillCall, tokens: int, routes: Routes) -> pb.Destination:
    destination, size = call.destination, routes.destination.block_tokens
    if not destination.start < tokens or destination.start % size:
        raise _refusal("expected a destination that starts at one of its prompt's blocks")
    enough = [len(table.blocks) >= ceil_div(tokens, size) for table in destination.tables]
    if enough != [True] * len(routes.destination.groups):
        raise _refusal("the destination has too few blocks for its prompt")
    return destination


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
        self._request = Request(
            list(job.token_ids),
            next_token=job.next_token_id,
            salt=job.cache_salt,
            # What the caller has cached is not known yet.
            keep_from=CopyPlanner(routes, 0, len(job.token_ids)).first_tokens,
            traceparent=job.traceparent,
            share=Share.from_wire(job.share),
        )
        self._changed = asyncio.Event()

    async def run(self) -> None:
        engine, request = self._site.engine, self._request
        try:
            if not await self._wait_for_turn():
                await _reply(self._stream, pb.PrefillReply(full=pb.Full()))
                return
            await _reply(self._stream, pb.PrefillReply(started=pb.Started()))
            async with asyncio.timeout(RESERVE_LIMIT_S):
                call = await self._stream.read()
            await self._send_all(_checked_destination(call, len(request.tokens), self._routes))
        except BaseException:
            engine.end(request, Finish.CANCELLED)
            await self._links.close()
            raise
        finally:
            engine.transfer_over(request)
        self._site.totals.handoffs += 1
        engine.end(request, Finish.HANDED_OFF)

    async def _wait_for_turn(self) -> bool:
        """False if the queue is full."""
        site, request = self._site, self._request
        try:
            site.engine.submit(request, site.traced(request, lambda _: self._changed.set()))
            return await self._until(lambda: request.state is not State.WAITING)
        except RequestError as error:
            if request.outcome is None:  # It was refused, and is in no queue.
                request.end(error)
            if error.code is Code.OVERLOADED:
                return False
            raise

    async def _send_all(self, destination: pb.Destination) -> None:
        request, their_tables = self._request, tables_from_wire(destination.tables)
        planner = CopyPlanner(self._routes, destination.start, len(request.tokens))
        region = planner.nothing_yet
        while not planner.is_last(region):
            region = await self._until(partial(self._next_region, planner, region))
            await self._send(planner, region, their_tables)
        sent = pb.Sent(
            cached_tokens=request.cached,
            computing_s=request.timeline.computing_s,
            chunks=request.chunks,
        )
        await _reply(self._stream, pb.PrefillReply(sent=sent))

    def _next_region(self, planner: CopyPlanner, last: Region) -> Region | None:
        return planner.next_region(last, self._request.computed, self._request.partial)

    async def _until(self, find: Callable[[], T | None]) -> T:
        """Sends heartbeats meanwhile. Raises the request's error, if it ends with one."""
        heartbeat_at = asyncio.get_running_loop().time() + HEARTBEAT_S
        while not isinstance(self._request.outcome, RequestError):
            if found := find():
                return found
            self._changed.clear()
            try:
                async with asyncio.timeout_at(heartbeat_at):
                    await self._changed.wait()
            except TimeoutError:
                await _reply(self._stream, pb.PrefillReply(working=pb.Working()))
                heartbeat_at = asyncio.get_running_loop().time() + HEARTBEAT_S
        raise self._request.outcome

    async def _send(self, planner: CopyPlanner, region: Region, their_tables: Tables) -> None:
        dp_rank = self._request.dp_rank
        ours = covering(region, self._routes.source, self._request.tables)
        theirs = covering(region, self._routes.destination, their_tables)
        shipments = planner.plan(region, dp_rank, ours, theirs)
        size_bytes = sum(shipment.size_bytes for shipment in shipments)
        sending = pb.Sending(tables=tables_to_wire(ours), dp_rank=dp_rank, **region._asdict())
        async with asyncio.timeout(transfer_limit_s(size_bytes)), self._site.moving(size_bytes):
            await self._stream.write(pb.PrefillReply(sending=sending))
            await self._links.send(shipments)
