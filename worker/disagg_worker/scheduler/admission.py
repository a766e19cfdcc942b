"""Admission: which waiting requests start, on which DP rank, and with what cached prefix.

A prompt takes blocks only when its tokens are about to be computed: locally, once less than a
step's worth is ahead of it, and for a hand-off, once the prefill worker has started on it.

Workers that compute prompts for each other could each keep their blocks, or a prefix, for a
hand-off that waits in the other's queue. So one that waits for a worker with a lower id lets
others' prompts pass. Every cycle of waits has such a worker, and one that keeps its blocks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import add, attrgetter
from typing import TYPE_CHECKING

from disagg_api.errors import Code, RequestError
from disagg_api.fairness import Ledger
from disagg_worker.core.kv_layout import NO_BLOCK
from disagg_worker.core.request import QUEUED, Request, State
from disagg_worker.core.scheduler_config import SchedulerConfig
from disagg_worker.kv_cache.groups import PrefixHit
from disagg_worker.kv_cache.manager import KVCacheManager
from disagg_worker.scheduler import preemption
from disagg_worker.scheduler.fair_order import AGEING_RATE, fair_order

if TYPE_CHECKING:
    from disagg_worker.scheduler.scheduler import Scheduler

# Watermark: a request leaves as many blocks free as it takes, up to this part of the pool.
HEADROOM_DIVISOR = 32


@dataclass(frozen=True, slots=True)
class Allocation:
    """Where a waiting request would start, and with what cached prefix."""

    request: Request
    manager: KVCacheManager
    start: PrefixHit
    # Tokens in the local prefix cache.
    cached: int
    handed_off: bool

    def blocks_needed(self) -> list[int]:
        return [group.blocks_needed(self.request, self.start) for group in self.manager.groups]

    def fits(self, promised: Sequence[int], *, tightly: bool) -> bool:
        """Whether it fits beside the blocks `promised` to others. Unless `tightly`, it also leaves
        a block per growing request, against preemption, and headroom for windows and small
        prompts."""
        request, others = self.request, self.manager.requests or any(promised)
        for group, needed, taken in zip(
            self.manager.groups, self.blocks_needed(), promised, strict=True
        ):
            if others and not tightly:
                headroom = min(needed, group.pool.total // HEADROOM_DIVISOR)
                needed += group.growing + max(headroom, group.margin(request, self.start))
            if needed + taken > group.free_blocks:
                return False
        return True

    def awaits_prefix(self) -> bool:
        """Whether another request is about to fill the block that this one lacks first. Waiting
        means that a burst of prompts with one prefix computes and transfers that prefix once."""
        return self.manager.will_fill(self.request, self.start.blocks)


def allocations(request: Request, managers: Sequence[KVCacheManager]) -> list[Allocation]:
    """Returns one allocation per DP rank, best first. A cached token offsets only one token of
    load, or a common system prompt would draw every request to one rank."""
    found = [allocation_on(manager, request) for manager in managers]
    return sorted(found, key=_cost) if len(found) > 1 else found


def _cost(allocation: Allocation) -> tuple[bool, int, int]:
    request, manager = allocation.request, allocation.manager
    restored_elsewhere = request.disk_tokens > 0 and request.dp_rank != manager.dp_rank
    return restored_elsewhere, manager.load - allocation.cached, -allocation.cached


def allocation_on(manager: KVCacheManager, request: Request) -> Allocation:
    start, params = manager.longest_prefix(request, handed_off=False), request.params
    cached = start.position
    handed_off = (
        params is not None
        and params.prefill is not None
        and request.handoff_tokens - cached > params.local_prefill_tokens
    )
    if handed_off:
        start = manager.longest_prefix(request, handed_off=True)
    return Allocation(request, manager, start, cached, handed_off)


# One in this many transfers is reserved for clients that have none pending.
RESERVED_TRANSFERS_DIVISOR = 4


class Admission:
    """One admission round, over the requests in fair order. Each round makes a new one."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._config = config = scheduler.config
        self._may_preempt = not config.reserve and not scheduler.gate.closed
        self._nothing = [0] * len(config.block_counts)
        # Totals over the requests ahead in the order: prompt tokens left, blocks promised on each
        # DP rank, and clients with a pending transfer.
        self._backlog = 0
        self._promised: defaultdict[int, list[int]] = defaultdict(lambda: self._nothing)
        self._pending_clients: set[bytes] = set()
        self._slot_ledger: Ledger[Request] | None = None
        self._gives_way = _any_gives_way(scheduler)

    def run(self, served: int) -> None:
        scheduler = self._scheduler
        scheduler.adapters.begin_round()
        for request in [each for each in scheduler.transfers if each.state is State.GRANTED]:
            self._commit(request)
        order = self._in_order(served)
        for priority, request in enumerate(order):
            request.priority = priority
        has_blocks = True
        for request in order:
            if request.state is State.WAITING and (has_blocks or self._passes(request)):
                has_blocks &= self._try(request)
            if request.lost_its_blocks and request.state in (State.REQUESTED, State.GRANTED):
                has_blocks = False  # Or later requests would grow into its blocks again.
            if request.state is State.RECEIVED and self._has_slot_for(request):
                scheduler.join_batch(request)
            self._count(request)
        if not self._gives_way and _any_gives_way(scheduler):
            # It began to wait in this round. In a cycle of waits, nothing would cause another.
            Admission(scheduler).run(0)

    def _passes(self, request: Request) -> bool:
        return self._gives_way and request.params is None

    def _in_order(self, served: int) -> list[Request]:
        scheduler = self._scheduler
        received = [each for each in scheduler.transfers if each.state is State.RECEIVED]
        queue = [*scheduler.waiting, *received, *scheduler.unfinished_prompts()]
        if len(queue) < 2:
            for request in queue:  # Or it would be overtaken by each prompt that comes alone.
                request.credit += AGEING_RATE * served
            return queue
        for request in queue:
            if request.state not in QUEUED:
                request.uncached = request.prompt_left
            elif request.uncached is None:
                self._allocations(request)
        # A batch slot is charged as its share of the pool's tokens.
        config, queued = self._config, set(queue)
        slot_tokens = config.block_counts[0] * config.block_tokens // config.max_batch_size
        held = Ledger(
            (r, r.share, len(r.tokens) + slot_tokens) for r in scheduler.active if r not in queued
        )
        return fair_order(sorted(queue, key=attrgetter("number")), held, served)

    def _count(self, request: Request) -> None:
        if request in self._scheduler.batch:
            self._backlog += request.prompt_left
        elif request.restoring:
            dp_rank = request.dp_rank
            self._promised[dp_rank] = list(map(add, self._promised[dp_rank], request.promised))
        elif request.state in (State.REQUESTED, State.GRANTED, State.RECEIVED):
            self._pending_clients.add(request.share.client)
            if request.state is not State.RECEIVED:
                dp_rank = request.dp_rank
                self._promised[dp_rank] = list(map(add, self._promised[dp_rank], request.promised))

    def _try(self, request: Request) -> bool:
        """Starts the request if possible. Returns whether later requests may take blocks."""
        if (
            request.in_transfer
            or request.is_fetching
            or request.restoring
            or request.awaits_adapter
        ):
            return True
        if request.yields_to and request.yields_to.is_waiting:
            return True
        request.yields_to = None
        # The prefix lookup is slow, so first see whether it could start at all.
        params = request.params
        may_request = bool(params and params.prefill) and self._has_transfer_for(request)
        if not may_request and not self._may_compute(request):
            return True
        choices = self._allocations(request)
        if choices[0].awaits_prefix() and not self._passes(request):
            return True
        choices = [
            c for c in choices if (may_request if c.handed_off else self._may_compute(request))
        ]
        if not choices:
            return True
        allocation = next(filter(self._fits, choices), None) or self._by_preempting(choices[0])
        if allocation is None:
            return _waits_for_older(choices[0])
        if self._scheduler.defers(allocation):
            return True
        if allocation.handed_off:
            self._scheduler.request_transfer(allocation)
            if request.adapter:
                self._scheduler.adapters.prefetch(request.adapter)
        elif self._has_slot_for(request):
            self._scheduler.open(allocation)
        return True

    def _commit(self, request: Request) -> None:
        """Allocates a granted hand-off's blocks, preempting if it may, or withdraws it."""
        scheduler = self._scheduler
        allocation = allocation_on(scheduler.managers[request.dp_rank], request)
        # Later requests left it the promised blocks, but perhaps no headroom.
        fits = allocation.fits(self._nothing, tightly=True)
        if allocation.handed_off and (fits or self._by_preempting(allocation)):
            scheduler.open(allocation)
        elif not allocation.handed_off or not scheduler.preempted:
            # Prefill must not wait for this pool. What it has computed stays in its cache.
            request.lost_its_blocks = allocation.handed_off
            scheduler.withdraw(request)

    def _allocations(self, request: Request) -> list[Allocation]:
        choices = allocations(request, self._scheduler.managers)
        request.uncached = request.reusable_tokens - choices[0].cached
        return choices

    def _fits(self, allocation: Allocation) -> bool:
        promised = self._promised[allocation.manager.dp_rank]
        promised = self._nothing if self._passes(allocation.request) else promised
        return allocation.fits(promised, tightly=self._scheduler.gate.closed)

    def _has_transfer_for(self, request: Request) -> bool:
        most, transfers = self._config.max_transfers, self._scheduler.transfers
        if request.share.client in self._pending_clients:
            most -= most // RESERVED_TRANSFERS_DIVISOR
        if len(transfers) >= most:
            return False
        # Hand-offs that end together hold up the event loop, so beside another request's stream
        # one request's choices arrive a few at a time.
        own = sum(each.share == request.share for each in transfers)
        return own < max(1, self._config.interactive_tokens // 2) or all(
            each.share == request.share or not each.has_begun for each in self._scheduler.batch
        )

    def _may_compute(self, request: Request) -> bool:
        if self._backlog >= self._config.max_batch_tokens and request.uncached != 0:
            return False
        if not self._has_free_slot() and self._victim_for_slot(request) is None:
            return False
        return request.adapter is None or self._scheduler.adapters.may_have(request.adapter)

    # ---- Preemption ----

    def _has_free_slot(self) -> bool:
        return len(self._scheduler.batch) < self._config.max_batch_size

    def _has_slot_for(self, request: Request) -> bool:
        if request.adapter and not self._scheduler.adapters.claim(request.adapter):
            return False
        if not self._has_free_slot() and (victim := self._victim_for_slot(request)):
            self._scheduler.preempt(victim, request)
        self._slot_ledger = None if self._has_free_slot() else self._slot_ledger
        return self._has_free_slot()

    def _victim_for_slot(self, request: Request) -> Request | None:
        scheduler = self._scheduler
        if not self._may_preempt or scheduler.preempted:
            return None
        if self._slot_ledger is None:
            self._slot_ledger = Ledger((each, each.share, 1) for each in scheduler.batch)
        return self._slot_ledger.to_preempt(request.share, 1, preemption.is_preemptible)

    def _by_preempting(self, allocation: Allocation) -> Allocation | None:
        """Preempts until the allocation fits. None if it cannot, or a victim is still pinned."""
        scheduler, request, manager = self._scheduler, allocation.request, allocation.manager
        while self._may_preempt and not scheduler.preempted:
            victim = preemption.for_blocks(
                request, sum(allocation.blocks_needed()), manager.requests
            )
            if victim is None:
                break
            scheduler.preempt(victim, request)
            self._slot_ledger = None
            # The victim's blocks are cached now, so the allocation is still valid.
            if self._fits(allocation):
                return allocation
        return None


def _any_gives_way(scheduler: Scheduler) -> bool:
    return any(r.gives_way and r.state is State.REQUESTED for r in scheduler.transfers)


def _waits_for_older(allocation: Allocation) -> bool:
    """Whether later requests may backfill. They may only while older requests keep this one out
    anyway, or it could starve."""
    request, manager = allocation.request, allocation.manager
    older = [each.tables for each in manager.requests if each.number < request.number]
    held = (sum(len(t) - t.count(NO_BLOCK) for t in tables) for tables in zip(*older, strict=True))
    groups = zip(manager.groups, allocation.blocks_needed(), held, strict=False)
    return any(taken + needed > group.pool.total for group, needed, taken in groups)


class BatchGate:
    """For benchmarks: holds first tokens back until a whole batch is prefilled. While closed, it
    accepts only requests of which a whole batch fits, so it never waits for blocks."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.closed = False
        self._config = config

    def arrive(self, request: Request, manager: KVCacheManager, *, alone: bool) -> None:
        """Closes the gate on an idle worker's first request. Raises if a batch cannot fit."""
        config = self._config
        if config.batch_gate is None or request.params is None or not (alone or self.closed):
            return
        by_blocks = config.dp_size * manager.capacity(request)
        fit = min(by_blocks, config.max_batch_size)
        if fit < config.batch_gate:
            knob = "kvCache.maxTokens" if fit == by_blocks else "maxBatchSize"
            raise RequestError(
                Code.GATE_CANNOT_FILL,
                f"engine.batchGate waits for {config.batch_gate} requests, but only {fit} of this "
                f"size fit in the worker. Lower it, or raise engine.{knob}",
            )
        self.closed = True

    def open_if_full(self, active: Iterable[Request]) -> None:
        if self.closed and self._config.batch_gate is not None:
            ready = sum(r.state is State.RUNNING and r.uncomputed == 1 for r in active)
            self.closed = ready < self._config.batch_gate
