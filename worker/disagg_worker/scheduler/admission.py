"""One pass over the waiting requests, in their fair order, which starts those that can start.

A prompt takes blocks only when its tokens are about to be computed: here, once less than a step's
worth is ahead of it, and for a hand-off, once the prefill worker has started on it.
"""

from __future__ import annotations

from collections import defaultdict
from operator import add, attrgetter
from typing import TYPE_CHECKING

from disagg_api.fairness import Ledger
from disagg_worker.core.kv_layout import NO_BLOCK
from disagg_worker.core.request import QUEUED, Request, State
from disagg_worker.scheduler import preemption
from disagg_worker.scheduler.allocation import Allocation, allocation_on, allocations
from disagg_worker.scheduler.fair_order import fair_order

if TYPE_CHECKING:
    from disagg_worker.scheduler.scheduler import Scheduler

# This part of the transfers is kept for each client's first prompt.
RESERVED_TRANSFERS_DIVISOR = 4


class Admission:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._config = config = scheduler.config
        self._may_preempt = not config.reserve and not scheduler.gate.closed
        self._nothing = [0] * len(config.block_counts)
        # Of the requests ahead: their tokens that are still to be computed here, the blocks that
        # each owner has promised them, and their clients, if they have a transfer pending.
        self._backlog = 0
        self._promised: defaultdict[int, list[int]] = defaultdict(lambda: self._nothing)
        self._pending_clients: set[bytes] = set()
        self._slot_ledger: Ledger[Request] | None = None

    def run(self, served: int) -> None:
        scheduler = self._scheduler
        for request in [each for each in scheduler.transfers if each.state is State.GRANTED]:
            self._commit(request)
        order = self._in_order(served)
        for priority, request in enumerate(order):
            request.priority = priority
        has_blocks = True
        for request in order:
            if has_blocks and request.state is State.WAITING:
                has_blocks = self._try(request)
            if request.state is State.RECEIVED and self._has_slot_for(request):
                scheduler.join_batch(request)
            self._count(request)

    def _in_order(self, served: int) -> list[Request]:
        scheduler = self._scheduler
        received = [each for each in scheduler.transfers if each.state is State.RECEIVED]
        queue = [*scheduler.waiting, *received, *scheduler.unfinished_prompts()]
        if len(queue) < 2:
            return queue
        for request in queue:
            if request.state not in QUEUED:
                request.uncached = request.prompt_left
            elif request.uncached is None:
                self._allocations(request)
        # A place in the batch counts for its part of the pool.
        config, queued = self._config, set(queue)
        slot_tokens = config.block_counts[0] * config.block_tokens // config.max_batch_size
        held = Ledger(
            (r, r.share, len(r.tokens) + slot_tokens) for r in scheduler.active if r not in queued
        )
        return fair_order(sorted(queue, key=attrgetter("number")), held, served)

    def _count(self, request: Request) -> None:
        if request in self._scheduler.batch:
            self._backlog += request.prompt_left
        elif request.state in (State.REQUESTED, State.GRANTED, State.RECEIVED):
            self._pending_clients.add(request.share.client)
            if request.state is not State.RECEIVED:
                manager = request.dp_rank
                self._promised[manager] = list(map(add, self._promised[manager], request.promised))

    def _try(self, request: Request) -> bool:
        """Starts it if it can. Returns whether later requests may take blocks."""
        if request.in_transfer or (request.yields_to and request.yields_to.is_waiting):
            return True
        request.yields_to = None
        # Finding its prefix takes time, so first see whether it could go on either way.
        params = request.generation
        may_request = bool(params and params.prefill) and self._has_transfer_for(request)
        if not may_request and not self._may_compute(request):
            return True
        choices = self._allocations(request)
        if choices[0].is_about_to_improve():
            return True
        choices = [
            c for c in choices if (may_request if c.handed_off else self._may_compute(request))
        ]
        if not choices:
            return True
        allocation = next(filter(self._fits, choices), None) or self._by_preempting(choices[0])
        if allocation is None:
            return _waits_for_older(choices[0])
        if allocation.handed_off:
            self._scheduler.request_transfer(allocation)
        elif self._has_slot_for(request):
            self._scheduler.open(allocation)
        return True

    def _commit(self, request: Request) -> None:
        scheduler = self._scheduler
        allocation = allocation_on(scheduler.managers[request.dp_rank], request)
        # Those behind it have left it its blocks, but perhaps no spare ones.
        fits = allocation.fits(self._nothing, tightly=True)
        if allocation.handed_off and (fits or self._by_preempting(allocation)):
            scheduler.open(allocation)
        elif not allocation.handed_off or not scheduler.preempted:
            # Prefill must not wait for this pool. What it has computed stays in its cache.
            scheduler.withdraw(request)

    def _allocations(self, request: Request) -> list[Allocation]:
        choices = allocations(request, self._scheduler.managers)
        request.uncached = request.reusable_tokens - choices[0].cached
        return choices

    def _fits(self, allocation: Allocation) -> bool:
        promised = self._promised[allocation.manager.number]
        return allocation.fits(promised, tightly=self._scheduler.gate.closed)

    def _has_transfer_for(self, request: Request) -> bool:
        most = self._config.max_transfers
        if request.share.client in self._pending_clients:
            most -= most // RESERVED_TRANSFERS_DIVISOR
        return len(self._scheduler.transfers) < most

    def _may_compute(self, request: Request) -> bool:
        if self._backlog >= self._config.max_batch_tokens and request.uncached != 0:
            return False
        return self._has_free_slot() or self._victim_for_slot(request) is not None

    # ---- Preemption ----

    def _has_free_slot(self) -> bool:
        return len(self._scheduler.batch) < self._config.max_batch_size

    def _has_slot_for(self, request: Request) -> bool:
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
        """None also while a victim's blocks are still pinned."""
        scheduler, request, manager = self._scheduler, allocation.request, allocation.manager
        while self._may_preempt and not scheduler.preempted:
            victim = preemption.for_blocks(
                request, sum(allocation.blocks_needed()), manager.requests
            )
            if victim is None:
                break
            scheduler.preempt(victim, request)
            self._slot_ledger = None
            # The victim's blocks are cached now, so the placement stands.
            if self._fits(allocation):
                return allocation
        return None


def _waits_for_older(allocation: Allocation) -> bool:
    """Backfilling: others may pass a request that older ones keep out anyway. Once only younger
    ones are in its way, nobody passes, or it could wait for ever."""
    request, manager = allocation.request, allocation.manager
    older = [each.tables for each in manager.requests if each.number < request.number]
    held = (sum(len(t) - t.count(NO_BLOCK) for t in tables) for tables in zip(*older, strict=True))
    groups = zip(manager.groups, allocation.blocks_needed(), held, strict=False)
    return any(taken + needed > group.pool.total for group, needed, taken in groups)
