"""The sending end of a transfer session: sends KV as it is computed, or from the prefix cache."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

from disagg_api.errors import Code, RequestError
from disagg_api.fairness import Share
from disagg_api.sizes import ceil_div
from disagg_api.streams import PrefillStream, StreamEndedError, error_to_wire
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.request import Finish, LayerProgress, Request, State
from disagg_worker.engine.engine import Watcher
from disagg_worker.kv_cache.copy_plan import CopyPlanner, Region, Tables, covering
from disagg_worker.kv_cache.rank_mapping import RankMapping, rank_mapping
from disagg_worker.kv_transfer.context import (
    HEARTBEAT_S,
    RESERVE_LIMIT_S,
    SILENCE_LIMIT_S,
    TransferContext,
    adapter_from_wire,
    layout_to_wire,
    peer_layout,
    source_from_wire,
    tables_from_wire,
    tables_to_wire,
    transfer_limit_s,
)
from disagg_worker.kv_transfer.links import Links
from disagg_worker.kv_transfer.transport.interface import LinkError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Host(Protocol):
    """What a transfer session needs of its worker."""

    def prefill_job(self, request: Request, watcher: Watcher) -> None:
        """Submits the job, or raises RequestError."""

    @property
    def lends(self) -> bool: ...


async def serve_session(context: TransferContext, stream: PrefillStream, host: Host) -> None:
    """Serves jobs until the caller hangs up or one fails."""
    try:
        await _serve(context, stream, host)
    except StreamEndedError:
        pass
    except RequestError as error:
        await refuse(stream, error)
    except (LinkError, TimeoutError) as error:
        reason = str(error) or "the decode worker did not take its data in time"
        log.info("a transfer session ended: %s", reason)
        await refuse(stream, RequestError(Code.HANDOFF_FAILED, reason))


async def refuse(stream: PrefillStream, error: RequestError) -> None:
    with contextlib.suppress(StreamEndedError, TimeoutError):
        await _reply(stream, pb.PrefillReply(error=error_to_wire(error)))


async def _serve(context: TransferContext, stream: PrefillStream, host: Host) -> None:
    async def announce(handshakes: list[bytes]) -> None:
        opened = pb.TransferOpened(handshakes=handshakes, layout=layout_to_wire(context.layout))
        await stream.write(pb.PrefillReply(opened=opened))

    links = Links(context)
    try:
        async with asyncio.timeout(context.limit_s(SILENCE_LIMIT_S)):
            call = await stream.read()
            mapping = _check_peer(context, call)
            await links.accept(mapping.pairs, announce, call.open.trial)
        for number in itertools.count():
            call = await stream.read()
            kind = _Loan if call.HasField("fetch") else _Handoff
            await kind(context, stream, links, mapping, _checked_job(call, number)).run(host)
    finally:
        await links.close()


def _check_peer(context: TransferContext, call: pb.PrefillCall) -> RankMapping:
    theirs = call.open
    if not theirs.trial:
        raise _refusal("a transfer session must start with OpenTransfer")
    if theirs.incarnation != context.incarnation:
        raise _refusal("the worker at this address has restarted")
    if theirs.fingerprint != context.fingerprint:
        raise _refusal("the two workers differ in weights, config, KV format or protocol version")
    if theirs.transport != context.transport:
        raise _refusal(f"one worker uses {theirs.transport!r} and one {context.transport!r}")
    try:
        return rank_mapping(
            context.layout, peer_layout(context.layout, theirs.layout), theirs.dp_rank
        )
    except ValueError as error:
        raise _refusal(str(error)) from None


def _checked_job(call: pb.PrefillCall, number: int) -> pb.PrefillRequest:
    job = call.fetch if call.HasField("fetch") else call.request
    if not job.token_ids:
        raise _refusal("expected a job")
    if job.number != number:
        raise _refusal(f"expected job {number} of this transfer session, and got job {job.number}")
    return job


def _checked_destination(call: pb.PrefillCall, tokens: int, mapping: RankMapping) -> pb.Destination:
    destination, size = call.destination, mapping.destination.block_tokens
    if not destination.start < tokens or destination.start % size:
        raise _refusal("expected a destination that starts at one of its prompt's blocks")
    enough = [len(table.blocks) >= ceil_div(tokens, size) for table in destination.tables]
    if enough != [True] * len(mapping.destination.groups):
        raise _refusal("the destination has too few blocks for its prompt")
    return destination


def _refusal(reason: str) -> RequestError:
    return RequestError(Code.HANDOFF_FAILED, reason)


async def _reply(stream: PrefillStream, reply: pb.PrefillReply) -> None:
    async with asyncio.timeout(SILENCE_LIMIT_S):
        await stream.write(reply)


class _Job:
    def __init__(
        self,
        context: TransferContext,
        stream: PrefillStream,
        links: Links,
        mapping: RankMapping,
        job: pb.PrefillRequest,
    ) -> None:
        self._context = context
        self._stream = stream
        self._links = links
        self._mapping = mapping
        self._min_tokens = job.min_tokens
        self._request = Request(
            list(job.token_ids),
            next_token=job.next_token_id,
            salt=job.cache_salt,
            adapter=adapter_from_wire(job.adapter),
            traceparent=job.traceparent,
            share=Share.from_wire(job.share),
            source=source_from_wire(job.source),
        )
        self._changed = asyncio.Event()

    def _first_tokens(self, tokens: int) -> tuple[int, ...]:
        # What the caller has cached is not known yet.
        return CopyPlanner(self._mapping, 0, tokens).first_tokens

    async def _send(self, planner: CopyPlanner, region: Region, their_tables: Tables) -> None:
        dp_rank = self._request.dp_rank
        ours = covering(region, self._mapping.source, self._request.tables)
        theirs = covering(region, self._mapping.destination, their_tables)
        batches = planner.plan(region, dp_rank, ours, theirs)
        size_bytes = sum(batch.size_bytes for batch in batches)
        sending = pb.Sending(tables=tables_to_wire(ours), dp_rank=dp_rank, **region._asdict())
        limit_s = self._context.limit_s(transfer_limit_s(size_bytes))
        async with asyncio.timeout(limit_s), self._context.moving(size_bytes):
            await self._stream.write(pb.PrefillReply(sending=sending))
            await self._links.send(batches)


class _Loan(_Job):
    """Sends what the prefix cache has. It waits for no block, no batch slot and no computation."""

    async def run(self, host: Host) -> None:
        engine, mapping = self._context.engine, self._mapping
        sharing, copy = engine.scheduler.sharing, None
        if host.lends:
            unit = max(mapping.source.block_tokens, mapping.destination.block_tokens)
            copy = sharing.lend(
                self._request, self._min_tokens, unit, self._first_tokens, self._changed.set
            )
        if copy is None:
            await _reply(self._stream, pb.PrefillReply(missing=pb.Missing()))
            return
        self._request = copy
        engine.wake()
        try:
            await self._send_all(len(copy.tokens))
        except BaseException:
            await self._links.close()
            raise
        finally:
            sharing.release(copy)
            engine.wake()

    async def _send_all(self, tokens: int) -> None:
        async with asyncio.timeout(self._context.limit_s(SILENCE_LIMIT_S)):
            await self._stream.write(pb.PrefillReply(started=pb.Started(tokens=tokens)))
            destination = _checked_destination(await self._stream.read(), tokens, self._mapping)
            await self._changed.wait()  # For blocks that come from the host tier.
        if destination.tokens != tokens:
            raise _refusal("the destination is that of another fetch")
        their_tables = tables_from_wire(destination.tables)
        planner = CopyPlanner(self._mapping, destination.start, tokens)
        region = planner.nothing_yet
        while following := planner.next_region(region, tokens, LayerProgress()):
            await self._send(planner, region := following, their_tables)
        await _reply(self._stream, pb.PrefillReply(sent=pb.Sent()))
        self._context.totals.lent_tokens += tokens - destination.start


class _Handoff(_Job):
    """Prefills a prompt, and sends each chunk while the next is computed."""

    async def run(self, host: Host) -> None:
        engine, request = self._context.engine, self._request
        request.keep_from = self._first_tokens(len(request.tokens))
        try:
            if not await self._wait_for_turn(host):
                await _reply(self._stream, pb.PrefillReply(full=pb.Full()))
                return
            await _reply(self._stream, pb.PrefillReply(started=pb.Started()))
            async with asyncio.timeout(self._context.limit_s(RESERVE_LIMIT_S)):
                call = await self._stream.read()
            await self._send_all(_checked_destination(call, len(request.tokens), self._mapping))
        except BaseException:
            engine.end(request, Finish.CANCELLED)
            await self._links.close()
            raise
        finally:
            engine.transfer_over(request)
        self._context.totals.handoffs += 1
        engine.end(request, Finish.HANDED_OFF)

    async def _wait_for_turn(self, host: Host) -> bool:
        """Submits the request and waits until it is scheduled. False if the queue is full."""
        request = self._request
        try:
            host.prefill_job(request, lambda _: self._changed.set())
            return await self._until(lambda: request.state is not State.WAITING)
        except RequestError as error:
            if request.outcome is None:  # It was refused, and is in no queue.
                request.end(error)
            if error.code is Code.OVERLOADED:
                return False
            raise

    async def _send_all(self, destination: pb.Destination) -> None:
        request, their_tables = self._request, tables_from_wire(destination.tables)
        planner = CopyPlanner(self._mapping, destination.start, len(request.tokens))
        region = planner.nothing_yet
        while not planner.is_last(region):
            region = await self._until(partial(self._next_region, planner, region))
            await self._send(planner, region, their_tables)
        sent = pb.Sent(
            cached_tokens=request.cached,
            computing_s=request.timeline.prefill_s or 0.0,
            chunks=request.chunks,
            disk_tokens=request.disk_tokens,
            fetched_tokens=request.fetched_tokens,
        )
        await _reply(self._stream, pb.PrefillReply(sent=sent))

    def _next_region(self, planner: CopyPlanner, last: Region) -> Region | None:
        return planner.next_region(last, self._request.computed, self._request.partial)

    async def _until(self, find: Callable[[], T | None]) -> T:
        """Waits, sending heartbeats, until `find` returns a value. Raises the request's error."""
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
