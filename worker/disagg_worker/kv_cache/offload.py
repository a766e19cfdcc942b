"""KV offloading: evicted blocks are swapped out to host memory, and back in on a prefix hit.

Only the bookkeeping is here. The executor runs swaps in order, ahead of the next step, so steps
need no care. A hand-off does, since it touches blocks beside the steps.
"""

from collections import ChainMap
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from disagg_worker.kv_cache.block_pool import BlockPool, OnHashesChanged


class SwapOp(NamedTuple):
    """Copies one group's `blocks` to those `slots` of its offload pool, or back."""

    dp_rank: int
    group: int
    blocks: Sequence[int]
    slots: Sequence[int]
    to_host: bool


@dataclass(slots=True)
class SwapQueue:
    """The swaps of all of a worker's pools, in one order, numbered from 1."""

    unlaunched: list[SwapOp] = field(default_factory=list)
    last_asked: int = 0
    last_restore: int = 0
    last_done: int = 0
    saved_blocks: int = 0
    restored_blocks: int = 0

    def ask(self, swap: SwapOp) -> None:
        self.unlaunched.append(swap)
        self.last_asked += 1
        if swap.to_host:
            self.saved_blocks += len(swap.blocks)
        else:
            self.restored_blocks += len(swap.blocks)
            self.last_restore = self.last_asked

    def take(self) -> list[SwapOp]:
        taken, self.unlaunched = self.unlaunched, []
        return taken


class OffloadingBlockPool(BlockPool):
    """A pool that offloads evictions. `match` numbers the host's blocks after the pool's own."""

    def __init__(
        self,
        blocks: int,
        slots: int,
        notify: OnHashesChanged,
        swaps: SwapQueue,
        *,
        dp_rank: int,
        group: int,
    ) -> None:
        super().__init__(blocks, notify)
        self.host_pool = BlockPool(slots, notify)
        self._swaps = swaps
        self._pool_id = dp_rank, group

    @property
    def hashes(self) -> Collection[bytes]:
        return ChainMap(self._block_of, self.host_pool._block_of)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        blocks, in_pool, in_host = [], self._block_of, self.host_pool._block_of
        for digest in hashes:
            if digest in in_pool:
                blocks.append(in_pool[digest])
            elif digest in in_host:
                blocks.append(self.total + in_host[digest])
            else:
                break
        return blocks

    def cost(self, matched: Sequence[int], fresh: int) -> int:
        here = [block for block in matched if block < self.total]
        return super().cost(here, len(matched) - len(here) + fresh)

    def take(self, matched: Sequence[int], fresh: int) -> list[int]:
        """Swaps matched host blocks in. They leave the host, so that no block is stored twice."""
        total = self.total
        # Referenced first, or the evictions below might be swapped out over them.
        slots = self.host_pool.take([block - total for block in matched if block >= total], 0)
        here = [block for block in matched if block < total]
        new = super().take(here, len(slots) + fresh)[len(here) :]
        if slots:
            self._swaps.ask(SwapOp(*self._pool_id, new[: len(slots)], slots, to_host=False))
        for block, digest in zip(new, self.host_pool.withdraw(slots), strict=False):
            self.publish(block, digest)
        self.host_pool.release(slots)
        rest = iter(new)
        return [*(block if block < total else next(rest) for block in matched), *rest]

    def _evicted(self, blocks: Sequence[int], hashes: Sequence[bytes]) -> None:
        host_pool, hash_of = self.host_pool, dict(zip(blocks, hashes, strict=True))
        # A recomputed block may still be in the host pool.
        wanted = [block for block, digest in hash_of.items() if digest not in host_pool._block_of]
        wanted = wanted[max(0, len(wanted) - host_pool.available) :]
        if not wanted:
            return
        blocks, slots = sorted(wanted), host_pool.allocate(len(wanted))
        slot_of = dict(zip(blocks, slots, strict=True))
        for block, slot in slot_of.items():
            host_pool.publish(slot, hash_of[block])
        host_pool.release([slot_of[block] for block in reversed(wanted)])
        self._swaps.ask(SwapOp(*self._pool_id, blocks, slots, to_host=True))
