"""Where a waiting request would start, with what prefix, and whether it should yet."""

from collections.abc import Sequence
from dataclasses import dataclass

from disagg_worker.core.request import Request
from disagg_worker.kv_cache.groups import PrefixHit
from disagg_worker.kv_cache.manager import KVCacheManager

# Watermark: a request leaves as many blocks free as it takes, up to this part of the pool.
HEADROOM_DIVISOR = 32


@dataclass(frozen=True, slots=True)
class Allocation:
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

    def is_about_to_improve(self) -> bool:
        """Whether another request is about to fill the block that this one lacks first. Waiting
        means that a burst of prompts with one prefix computes and transfers that prefix once."""
        return self.manager.will_fill(self.request, self.start.blocks)


def allocations(request: Request, managers: Sequence[KVCacheManager]) -> list[Allocation]:
    """Returns one allocation per DP rank, best first. A cached token offsets only one token of
    load, or a common system prompt would draw every request to one rank."""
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
