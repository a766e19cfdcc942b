"""Restores a prompt's blocks into the prefix cache, where admission then finds an ordinary hit.

A request comes here when its turn has come. It stays in the queue meanwhile, and keeps its claim to
the blocks that it would have taken. It is let go if the disk falls `max_delay_s` behind computing.
The late call is left to end by itself, and until it has, no request waits for the disk.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from disagg_worker.core.request import Request, State
from disagg_worker.engine.engine import Engine
from disagg_worker.kv_cache.groups import KVCacheGroup, WindowedKVCacheGroup
from disagg_worker.kv_cache.manager import KVCacheManager
from disagg_worker.kv_disk.ranks import DiskError, DiskSetup, GroupFiles, Reporter
from disagg_worker.scheduler.admission import Allocation
from disagg_worker.utils.tasks import Background

# Of the time that computing would take, a lookup may use this share, and reading the rest.
_LOOKUP_SHARE = 0.25
# Most lookups miss, so they start with one block and grow by this factor.
_LOOKUP_GROWTH, _MOST_LOOKED_UP = 4, 256


@dataclass(eq=False, slots=True)
class _Job:
    request: Request
    manager: KVCacheManager
    files: Sequence[GroupFiles]
    # In blocks: the prefix that the worker had, and the longest that the request could use.
    cached: int
    wanted: int
    # How much longer the disk may take, besides what it earns by each call.
    credit_s: float
    has_found_files: bool = False
    queue_timer: asyncio.TimerHandle | None = None


class _LetGoError(Exception):
    """The request waits no longer."""


class Restorer:
    def __init__(
        self,
        engine: Engine,
        setup: DiskSetup,
        files: Sequence[Sequence[GroupFiles]],
        swapped: Callable[[], Awaitable[None]],
        reporter: Reporter,
        background: Background,
    ) -> None:
        self._engine, self._setup, self._files, self._swapped = engine, setup, files, swapped
        self._reporter, self._background = reporter, background
        self._size = engine.scheduler.config.block_tokens
        self._jobs: dict[_Job, None] = {}
        self._overdue = 0
        # For the staging buffers. Jobs take turns by the batch, so a long one holds up no other.
        self._staging = asyncio.Lock()

    def defers(self, allocation: Allocation) -> bool:
        """Whether the request must wait for the disk, which is asked once for each admission."""
        request, manager = allocation.request, allocation.manager
        if request.disk_asked_at == request.preemptions:
            return False
        request.disk_asked_at = request.preemptions
        cached = allocation.cached // self._size
        wanted = min(len(request.hashes), request.reusable_tokens // self._size)
        if cached >= wanted or self._overdue:
            return False
        files = self._files[manager.dp_rank]
        job = _Job(request, manager, files, cached, wanted, self._setup.max_delay_s)
        if (left_s := _queue_time_left_s(request)) < math.inf:
            # A wait for the disk must not be what gets it refused.
            job.queue_timer = asyncio.get_running_loop().call_later(left_s / 2, self._let_go, job)
        request.restoring, request.dp_rank = True, manager.dp_rank
        request.promised = allocation.blocks_needed()
        self._jobs[job] = None
        self._background.start(self._run(job))
        return True

    async def _run(self, job: _Job) -> None:
        with suppress(DiskError, _LetGoError):
            if (end := await self._longest_prefix(job)) > job.cached:
                await self._restore(job, end)
        self._let_go(job)

    def _let_go(self, job: _Job) -> None:
        if job not in self._jobs:
            return
        del self._jobs[job]
        if job.queue_timer is not None:
            job.queue_timer.cancel()
        job.request.restoring = False
        if job.has_found_files:
            self._record_hit(job)
        self._engine.readmit()

    def _record_hit(self, job: _Job) -> None:
        request, size = job.request, self._size
        blocks = job.manager.longest_prefix(request, handed_off=False).blocks
        if blocks > job.cached and not request.preemptions:
            request.disk_tokens = (blocks - job.cached) * size
        if blocks == job.wanted:
            self._engine.scheduler.keep_last_block_local(request)

    # ---- Deadlines ----

    @contextmanager
    def _timed(self, job: _Job, blocks: float) -> Iterator[None]:
        """Around a call to the disk that saves computing this many blocks."""
        self._check_waiting(job)
        loop, is_late = asyncio.get_running_loop(), False
        token_s = self._engine.budget.token_s or self._setup.assumed_token_s
        limit_s = job.credit_s + blocks * self._size * token_s

        def expire() -> None:
            nonlocal is_late
            is_late = True
            self._overdue += 1
            self._reporter.totals.timeouts += 1
            self._reporter.warn("it is slower than computing", f"a read took over {limit_s:.2f} s")
            for each in list(self._jobs):
                self._let_go(each)

        ends_at, timer = loop.time() + limit_s, loop.call_later(limit_s, expire)
        try:
            yield
        finally:
            timer.cancel()
            self._overdue -= is_late
        job.credit_s = ends_at - loop.time()
        self._check_waiting(job)

    def _check_waiting(self, job: _Job) -> None:
        if job not in self._jobs or job.request.state is not State.WAITING:
            raise _LetGoError

    # ---- Looking up ----

    async def _longest_prefix(self, job: _Job) -> int:
        """Returns the most blocks that the worker and the disk have between them, in all groups."""
        end, first_group = job.wanted, job.manager.groups[0]
        if not isinstance(first_group, WindowedKVCacheGroup):
            end = await self._unbroken_until(job, first_group, job.files[0])
        known: list[dict[int, bool]] = [{} for _ in job.files]
        while end > job.cached and not await self._ends_a_window(job, end, known):
            end -= 1
        return end

    async def _unbroken_until(self, job: _Job, group: KVCacheGroup, files: GroupFiles) -> int:
        end, count = job.cached, 1
        while end < job.wanted:
            indexes = range(end, min(job.wanted, end + count))
            held = await self._held(job, group, files, indexes)
            if len(held) < len(indexes):
                return min(set(indexes) - held)
            end, count = indexes.stop, min(count * _LOOKUP_GROWTH, _MOST_LOOKED_UP)
        return end

    async def _ends_a_window(self, job: _Job, end: int, known: list[dict[int, bool]]) -> bool:
        """Whether every sliding-window group has the blocks before `end`. It looks further back
        than it must, and keeps the answers in `known`, for the shorter prefixes."""
        for group, files, held in zip(job.manager.groups, job.files, known, strict=True):
            if not isinstance(group, WindowedKVCacheGroup):
                continue
            first = self._needed(job, group, job.cached + 1).start
            for index in reversed(self._needed(job, group, end)):
                if index not in held:
                    count = min(1 + len(held) * _LOOKUP_GROWTH, _MOST_LOOKED_UP)
                    indexes = range(max(first, index + 1 - count), index + 1)
                    found = await self._held(job, group, files, indexes)
                    held |= {each: each in found for each in indexes}
                if not held[index]:
                    return False
        return True

    async def _held(
        self, job: _Job, group: KVCacheGroup, files: GroupFiles, indexes: range
    ) -> set[int]:
        hashes = job.request.hashes
        if not (lacking := _lacking(job, group, indexes)):
            return set(indexes)
        with self._timed(job, len(lacking) * _LOOKUP_SHARE / len(job.files)):
            found = await files.find([hashes[index] for index in lacking])
        job.has_found_files |= any(found)
        return set(indexes) - {i for i, good in zip(lacking, found, strict=True) if not good}

    def _needed(self, job: _Job, group: KVCacheGroup, end: int) -> range:
        """Returns the group's blocks without which computing cannot resume at `end`."""
        return range(group.first(job.request, end * self._size), end)

    # ---- Reading ----

    async def _restore(self, job: _Job, end: int) -> None:
        hashes = job.request.hashes
        plan = [
            (group, files, self._needed(job, group, end))
            for group, files in zip(job.manager.groups, job.files, strict=True)
        ]
        total_bytes = sum(len(_lacking(job, g, needed)) * f.block_bytes for g, f, needed in plan)
        worth = (end - job.cached) * (1 - _LOOKUP_SHARE) / max(1, total_bytes)
        for group, files, needed in plan:
            for start in needed[:: files.batch_blocks]:
                async with self._staging:
                    # Another request may have brought some meanwhile.
                    batch = _lacking(job, group, range(start, end)[: files.batch_blocks])
                    if not batch:
                        continue
                    with self._timed(job, len(batch) * files.block_bytes * worth):
                        good = await files.read([hashes[index] for index in batch])
                    # Or making room could evict the blocks that these are to follow.
                    group.pool.refresh(hashes[needed.start : end])
                    staged = [hashes[index] for index in batch[:good]]
                    if await self._cache(group, files, staged) < len(batch):
                        return

    async def _cache(self, group: KVCacheGroup, files: GroupFiles, hashes: list[bytes]) -> int:
        """Moves as many staged blocks into the prefix cache as there is room for."""
        if not (blocks := group.lend(len(hashes))):
            return 0
        try:
            # Their old contents may still be on the way to the host tier.
            await self._swapped()
            await files.to_pool(blocks)
            for block, digest in zip(blocks, hashes, strict=False):
                group.pool.publish(block, digest)
            self._reporter.totals.restored_blocks += len(blocks)
        finally:
            group.take_back()
            self._engine.readmit()
        return len(blocks)


def _lacking(job: _Job, group: KVCacheGroup, indexes: range) -> list[int]:
    hashes, cached = job.request.hashes, group.pool.hashes
    return [index for index in indexes if hashes[index] not in cached]


def _queue_time_left_s(request: Request) -> float:
    if (params := request.params) is None:
        return math.inf
    if request.timeline.admitted is not None:
        return params.pause_limit_s
    return request.timeline.arrived + params.queue_limit_s - asyncio.get_running_loop().time()
