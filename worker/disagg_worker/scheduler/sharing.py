"""Blocks that are being copied between this worker's prefix cache and a peer's.

A copy is a `Request` that only holds blocks: it is in no queue and no step. It gets them at once or
not at all, so no pool ever waits for a peer's. What arrives is an ordinary cached prefix.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import add
from typing import TYPE_CHECKING

from disagg_worker.core.request import Event, Finish, Request, State
from disagg_worker.kv_cache.groups import PrefixHit
from disagg_worker.scheduler.admission import Allocation, allocations

if TYPE_CHECKING:
    from disagg_worker.kv_cache.manager import KVCacheManager
    from disagg_worker.scheduler.scheduler import Scheduler

# Gives, for a prefix of so many tokens, the first one that a peer needs in each cache group.
FirstTokens = Callable[[int], tuple[int, ...]]


class Sharing:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._size = scheduler.config.block_tokens
        self.copies: dict[Request, None] = {}
        # Copies that must wait for the host tier: the last swap of each, and whom to tell.
        self._held_back: dict[Request, tuple[int, Callable[[], None]]] = {}
        # DP ranks on which a stream waits for the copies' blocks. No more begin there.
        self._in_the_way: set[int] = set()
        # For each DP rank whose pool is nearly full, the answer that should make room.
        self._crowded_out: dict[int, Request] = {}

    def prefix_of(self, request: Request, tokens: int) -> Request:
        """Returns a copy, with no blocks yet, of the request's first `tokens`."""
        self._scheduler.extend_hashes(request)
        after = request.tokens[tokens] if tokens < len(request.tokens) else request.next_token
        copy = Request(
            request.tokens[:tokens], salt=request.salt, share=request.share, next_token=after
        )
        copy.hashes = request.hashes[: tokens // self._size]
        return copy

    def cached_tokens(self, request: Request) -> int:
        self._scheduler.extend_hashes(request)
        return allocations(request, self._scheduler.managers)[0].cached

    def best_rank(self, copy: Request) -> int:
        return allocations(copy, self._scheduler.managers)[0].manager.dp_rank

    def lend(
        self,
        wanted: Request,
        min_tokens: int,
        unit_tokens: int,
        first_tokens: FirstTokens,
        on_ready: Callable[[], None],
    ) -> Request | None:
        """Holds the longest cached prefix of `wanted` that ends on a multiple of `unit_tokens`."""
        managers = self._scheduler.managers
        found = [self._longest(each, wanted, unit_tokens, first_tokens) for each in managers]
        best = max(filter(None, found), key=lambda each: each.cached, default=None)
        if best is None or best.cached < min_tokens:
            return None
        fits = best.fits([0] * len(best.manager.groups), tightly=True)
        return self._open(best, on_ready) if fits else None

    def borrow(self, copy: Request, dp_rank: int, on_ready: Callable[[], None]) -> Request | None:
        """Allocates the blocks that the cache lacks of `copy`, if there are some to spare."""
        manager = self._scheduler.managers[dp_rank]
        start = manager.longest_prefix(copy, handed_off=True)
        allocation = Allocation(copy, manager, start, start.blocks * self._size, handed_off=True)
        promised = [0] * len(manager.groups)
        for other in self._scheduler.waiting:
            if other.dp_rank == dp_rank and (other.restoring or other in self._scheduler.transfers):
                promised = list(map(add, promised, other.promised))
        if allocation.cached == len(copy.tokens) or not allocation.fits(promised, tightly=False):
            return None
        return self._open(allocation, on_ready)

    def arrived(self, copy: Request) -> None:
        """Adds a borrowed prefix to the cache, once its sender has confirmed it."""
        filled = range(copy.computed // self._size, len(copy.tokens) // self._size)
        copy.computed = len(copy.tokens)
        self._scheduler.managers[copy.dp_rank].advance(copy, filled)

    def release(self, copy: Request) -> None:
        """Lets go of the blocks. No link may touch them any more."""
        del self.copies[copy]
        self._held_back.pop(copy, None)
        self._in_the_way &= {each.dp_rank for each in self.copies}
        self._scheduler.end(copy, Finish.HANDED_OFF)
        self._scheduler.transfer_over(copy)

    def will_free_blocks(self, dp_rank: int) -> bool:
        """Whether a stream that needs a block should wait for the copies, and not preempt."""
        if any(each.dp_rank == dp_rank for each in self.copies):
            self._in_the_way.add(dp_rank)
        return dp_rank in self._in_the_way

    def swapped(self, last_done: int) -> None:
        for copy, (last, on_ready) in list(self._held_back.items()):
            if last <= last_done:
                del self._held_back[copy]
                on_ready()

    def _longest(
        self, manager: KVCacheManager, wanted: Request, unit_tokens: int, first_tokens: FirstTokens
    ) -> Allocation | None:
        self._scheduler.extend_hashes(wanted)
        cached = manager.longest_prefix(wanted, handed_off=False).position
        # A peer with larger blocks needs more of a window than this worker would.
        while tokens := cached - cached % unit_tokens:
            copy = self.prefix_of(wanted, tokens)
            copy.keep_from = first_tokens(tokens)
            cached = manager.longest_prefix(copy, handed_off=False).position
            if cached == tokens:
                start = PrefixHit(tokens // self._size, tokens)
                return Allocation(copy, manager, start, tokens, handed_off=False)
        return None

    def _open(self, allocation: Allocation, on_ready: Callable[[], None]) -> Request | None:
        scheduler, copy, manager = self._scheduler, allocation.request, allocation.manager
        if manager.dp_rank in self._in_the_way:
            return None
        copy.number, copy.in_transfer = scheduler.next_number(), True
        copy.apply(Event.COPYING)
        scheduler.active.add(copy)
        manager.open(copy, allocation.start, handed_off=allocation.handed_off)
        copy.computed = allocation.cached
        self.copies[copy] = None
        # A link must not overwrite a block being swapped out, or send one being swapped in.
        swaps = scheduler.swaps
        last = swaps.last_asked if allocation.handed_off else swaps.last_restore
        self._held_back[copy] = last, on_ready
        self.swapped(swaps.last_done)
        return copy

    # ---- Answers that should move ----

    def foresee_preemption(self, manager: KVCacheManager) -> None:
        """Asks for the newest answer to be moved while there is not a block for each to grow by.
        Once it is preempted, the others take the blocks that its successor would need."""
        if self.copies or not self._scheduler.config.prefix_reuse:
            return
        if earlier := self._crowded_out.pop(manager.dp_rank, None):
            earlier.wants_move = earlier.is_leaving or earlier.state is not State.RUNNING
        if any(group.free_blocks < group.growing for group in manager.groups):
            answers = (r for r in reversed(manager.requests) if r.state is State.RUNNING)
            newest = next((r for r in answers if r.params is not None and r.prefilled), None)
            if newest is not None and len(manager.requests) > 1:
                self._crowded_out[manager.dp_rank], newest.wants_move = newest, True

    def cache_state(self, request: Request) -> None:
        """Caches its latest recurrent state now, and not only when its last step has ended."""
        if request.state is State.RUNNING and (full := request.computed // self._size):
            request.snapshots = {*request.snapshots, full - 1}
            self._scheduler.managers[request.dp_rank].advance(request, range(full - 1, full))

    def offer(self, request: Request) -> None:
        """Asks for an answer to leave. Wherever it stops, its recurrent state is cached."""
        assert request.params is not None
        request.wants_move = request.is_leaving = True
        if request.state is State.RUNNING:
            full = (len(request.tokens) - 1) // self._size
            later = range(full, request.params.max_length // self._size)
            request.snapshots = {*request.snapshots, *later}
            self.cache_state(request)
