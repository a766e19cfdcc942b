"""Where a waiting request would start, with what prefix, and whether it should yet."""

from collections.abc import Sequence
from dataclasses import dataclass

from disagg_worker.core.request import Request
from disagg_worker.kv_cache.groups import PrefixHit
from disagg_worker.kv_cache.manager import KVCacheManager

# A request leaves as much of a pool free as it takes, up to this part of it.
HEADROOM_DIVISOR = 32


@dataclass(frozen=True, slots=True)
class Allocation:
    request: Request
    manager: KVCacheManager
    start: PrefixHit
    # Tokens that it would not have to compute, even without a hand-off.
    cached: int
    handed_off: bool

    def blocks_needed(self) -> list[int]:
        return [group.blocks_needed(self.request, self.start) for group in self.manager.groups]

    def fits(self, promised: Sequence[int], *, tightly: bool) -> bool:
        """`promised` is what others are about to take of each group.

        Unless `tightly`, it leaves a spare block for each request that grows, or it would be
        preempted at once, room to borrow, or prompts would crawl, and room for smaller requests."""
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

    def is_about_to_improve(self) -> bool:
        """Whether another request is about to fill the block that this one lacks first. Waiting
        means that a burst of prompts with one prefix computes and transfers that prefix once."""
        return self.manager.will_fill(self.request, self.start.blocks)


def allocations(request: Request, managers: Sequence[KVCacheManager]) -> list[Allocation]:
    """Best first. A cached prefix outweighs as many tokens of load and no more, or one common
    system prompt would draw every request to one owner."""
    found = [allocation_on(manager, request) for manager in managers]
    return sorted(found, key=_cost) if len(found) > 1 else found


def _cost(allocation: Allocation) -> tuple[int, int]:
    return allocation.manager.load - allocation.cached, -allocation.cached


def allocation_on(manager: KVCacheManager, request: Request) -> Allocation:
    start, params = manager.longest_prefix(request, handed_off=False), request.generation
    cached = start.position
    handed_off = (
        params is not None
        and params.prefill is not None
        and request.handoff_tokens - cached > params.local_prefill_tokens
    )
    if handed_off:
        start = manager.longest_prefix(request, handed_off=True)
    return Allocation(request, manager, start, cached, handed_off)
