"""The receiving end of a transfer session: one Prefill stream and the links that it owns.

The stream is the lease on both sides' blocks. The peer is not trusted: data lands only in the
request's own blocks, and an unexpected message ends this session and nothing else.
"""

import asyncio
import contextlib
import hashlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace

from disagg_api.errors import Code, RequestError
from disagg_api.sizes import ceil_div
from disagg_api.streams import PrefillCall, StreamEndedError, error_from_wire
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.request import Peer, Request, TransferResult
from disagg_worker.kv_cache.copy_plan import CopyPlanner, Region, covering
from disagg_worker.kv_cache.rank_mapping import rank_mapping
from disagg_worker.kv_transfer.context import (
    RESERVE_LIMIT_S,
    SILENCE_LIMIT_S,
    TransferContext,
    adapter_to_wire,
    layout_to_wire,
    peer_layout,
    source_to_wire,
    tables_from_wire,
    tables_to_wire,
    transfer_limit_s,
)
from disagg_worker.kv_transfer.links import Links
from disagg_worker.kv_transfer.transport.interface import LinkError
from disagg_worker.utils.tasks import Background

MAX_UNREAD_REPLIES = 64
FULL_RETRY_S = 0.25
# What errors call a session's transfers.
HANDOFF = "the hand-off from the prefill worker"
FETCH = "the fetch from the worker"


class KVTransferSession:
    """Fetches KV into one data-parallel rank's pool. After a RequestError it must be closed."""

    def __init__(
        self,
        context: TransferContext,
        peer: Peer,
        dp_rank: int,
        call: PrefillCall,
        background: Background,
        what: str = HANDOFF,
    ) -> None:
        self._what = what
        self.peer = peer
        self.dp_rank = dp_rank
        self.failure: RequestError | None = None
        self._context = context
        self._call = call
        self._links = Links(context)
        self._mapping = rank_mapping(context.layout, context.layout, dp_rank)
        self._replies: asyncio.Queue[pb.PrefillReply] = asyncio.Queue(MAX_UNREAD_REPLIES)
        self._deadline: asyncio.Timeout | None = None
        self._job_numbers = itertools.count()
        # Reads all the time, because only the stream can tell that a peer froze mid-transfer.
        self.listening = background.start(self._listen())

    async def open(self, trial_bytes: int) -> None:
        context = self._context
        trial = hashlib.shake_128(context.incarnation.encode()).digest(trial_bytes)
        hello = pb.OpenTransfer(
            incarnation=self.peer.incarnation,
            fingerprint=context.fingerprint,
            transport=context.transport,
            layout=layout_to_wire(context.layout),
            trial=trial,
            dp_rank=self.dp_rank,
        )
        async with self._within(SILENCE_LIMIT_S):
            await self._call.write(pb.PrefillCall(open=hello))
            opened = (await self._replies.get()).opened
            try:
                source = peer_layout(context.layout, opened.layout)
                self._mapping = rank_mapping(source, context.layout, self.dp_rank)
            except ValueError as error:
                raise self._failed(str(error)) from None
            pairs = self._mapping.pairs
            if len(opened.handshakes) != len(pairs):
                raise self._failed(f"it offered {len(opened.handshakes)} of {len(pairs)} links")
            echoes = await self._links.connect(pairs, opened.handshakes, trial_bytes)
        if echoes != {trial}:
            raise self._failed("the trial transfer arrived changed")

    async def fetch(
        self, request: Request, reserve: Callable[[], Awaitable[None]]
    ) -> TransferResult:
        """Fills the request's blocks. `reserve` allocates them once prefill has started the job."""
        while not await self._offer(request):
            async with self._within(SILENCE_LIMIT_S):
                await asyncio.sleep(FULL_RETRY_S)
        async with self._within(RESERVE_LIMIT_S):
            await reserve()
        return await self.receive(request)

    async def ask(self, wanted: Request, min_tokens: int) -> int:
        """Has the peer hold its cached prefix of `wanted`, and returns its length, or 0."""
        job = pb.PrefillRequest(
            token_ids=wanted.tokens,
            number=next(self._job_numbers),
            next_token_id=wanted.next_token,
            cache_salt=wanted.salt,
            min_tokens=min_tokens,
        )
        async with self._within(SILENCE_LIMIT_S):
            await self._call.write(pb.PrefillCall(fetch=job))
            reply = await self._replies.get()
        if reply.HasField("missing"):
            return 0
        tokens = reply.started.tokens
        if (
            not min_tokens <= tokens <= len(wanted.tokens)
            or tokens % self._context.layout.block_tokens
        ):
            raise self._failed(f"it offered {tokens} tokens")
        return tokens

    async def receive(self, request: Request) -> TransferResult:
        """Fills the blocks that the request lacks, from a job that the peer has started."""
        destination = pb.Destination(
            start=request.computed,
            tables=tables_to_wire(request.tables),
            tokens=request.handoff_tokens,
        )
        async with self._within(SILENCE_LIMIT_S):
            await self._call.write(pb.PrefillCall(destination=destination))
        planner = CopyPlanner(self._mapping, request.computed, request.handoff_tokens)
        arrived, size_bytes = planner.nothing_yet, 0
        while True:
            async with self._within(SILENCE_LIMIT_S):
                reply = await self._replies.get()
            match reply.WhichOneof("reply"):
                case "working":
                    pass
                case "sending":
                    arrived = self._announced(reply.sending, planner, arrived)
                    size_bytes += await self._receive(reply.sending, planner, arrived, request)
                case "sent" if planner.is_last(arrived):
                    sent = reply.sent
                    return TransferResult(
                        sent.cached_tokens,
                        sent.computing_s,
                        sent.chunks,
                        size_bytes,
                        sent.disk_tokens,
                        sent.fetched_tokens,
                    )
                case kind:
                    raise self._failed(f"it said {kind!r} out of turn")

    async def close(self) -> None:
        self.listening.cancel()
        self._call.close()
        await self._links.close()

    async def _offer(self, request: Request) -> bool:
        """Queues the job on the prefill worker and waits for it to start. False if it is full."""
        total = request.handoff_tokens
        job = pb.PrefillRequest(
            token_ids=request.tokens[:total],
            number=next(self._job_numbers),
            next_token_id=request.tokens[total],
            cache_salt=request.salt,
            adapter=adapter_to_wire(request.adapter),
            traceparent=request.traceparent,
            share=request.share.to_wire(),
            source=self._source_for_prefill(request),
        )
        async with self._within(SILENCE_LIMIT_S):
            await self._call.write(pb.PrefillCall(request=job))
        kind: str | None = "working"
        while kind == "working":
            async with self._within(SILENCE_LIMIT_S):
                kind = (await self._replies.get()).WhichOneof("reply")
        if kind not in ("started", "full"):
            raise self._failed(f"it said {kind!r} out of turn")
        return kind == "started"

    def _source_for_prefill(self, request: Request) -> pb.Source | None:
        source = request.params.prefill_source if request.params else None
        if source is not None and source.peer.incarnation == self._context.incarnation:
            source = replace(source, tokens=request.reusable_tokens - (request.uncached or 0))
        return source_to_wire(source) if source and source.tokens else None

    def _announced(self, sending: pb.Sending, planner: CopyPlanner, last: Region) -> Region:
        source = self._mapping.source
        region = Region(sending.start, sending.end, sending.first_layer, sending.end_layer)
        if not planner.follows(last, region):
            raise self._failed(f"it announced {region} after {last}")
        blocks = ceil_div(region.end, source.block_tokens) - region.start // source.block_tokens
        named = [len(table.blocks) for table in sending.tables]
        if named != [blocks] * len(source.groups) or sending.dp_rank >= source.topology.dp_size:
            raise self._failed(f"it named the wrong number of blocks, or no pool, for {region}")
        return region

    async def _receive(
        self, sending: pb.Sending, planner: CopyPlanner, region: Region, request: Request
    ) -> int:
        ours = covering(region, self._context.layout, request.tables)
        batches = planner.plan(region, sending.dp_rank, tables_from_wire(sending.tables), ours)
        size_bytes = sum(batch.size_bytes for batch in batches)
        async with self._within(transfer_limit_s(size_bytes)), self._context.moving(size_bytes):
            await self._links.receive(batches)
        return size_bytes

    async def _listen(self) -> None:
        try:
            while not (reply := await self._call.read()).HasField("error"):
                await self._replies.put(reply)
            error = error_from_wire(reply.error)
            # A refusal that no retry can cure keeps its status.
            self.failure = self._failed(error.message) if error.code.meaning.retryable else error
        except StreamEndedError as error:
            self.failure = self._failed(str(error))
        if self._deadline is not None and not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time())

    @contextlib.asynccontextmanager
    async def _within(self, limit_s: float) -> AsyncIterator[None]:
        """Raises RequestError if the block times out, or the stream ends meanwhile."""
        if self.failure is not None:
            raise self.failure
        limit_s = self._context.limit_s(limit_s)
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
        message = f"{self._what} at {self.peer.address} failed: {reason}"
        return RequestError(Code.HANDOFF_FAILED, message)
