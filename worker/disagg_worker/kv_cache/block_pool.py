"""One cache group's blocks, with hash-based prefix caching, reference counts and LRU eviction.

A block is free, cached (reusable until evicted) or held. A shared block is full and read-only.
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias

from disagg_worker.kv_cache.unsaved import UnsavedBlocks

OnHashesChanged: TypeAlias = Callable[[Sequence[bytes]], None]


class Usage(NamedTuple):
    total: int
    free: int
    cached: int
    held: int


class BlockPool:
    def __init__(self, block_count: int, notify: OnHashesChanged = lambda _: None) -> None:
        self._notify = notify
        self.total = block_count
        self._holders = [0] * block_count
        # A min-heap, so that allocations tend to be contiguous and transfer as one message.
        self._free = list(range(block_count))
        self._lru: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        # Set if there is a disk tier.
        self.unsaved: UnsavedBlocks | None = None

    @property
    def available(self) -> int:
        return len(self._free) + len(self._lru)

    @property
    def hashes(self) -> Collection[bytes]:
        return self._block_of.keys()

    @property
    def usage(self) -> Usage:
        total = self.total
        return Usage(total, len(self._free), len(self._lru), total - self.available)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the blocks of the longest cached prefix. Changes nothing."""
        blocks = []
        for digest in hashes:
            block = self._block_of.get(digest)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def cost(self, matched: Sequence[int], fresh: int) -> int:
        """Returns by how much `take` would lower `available`."""
        return fresh + sum(self._holders[block] == 0 for block in matched)

    def take(self, matched: Sequence[int], fresh: int) -> list[int]:
        """References the `matched` prefix blocks, and allocates `fresh` new ones."""
        for block in matched:
            self._lru.pop(block, None)
            self._holders[block] += 1
        return [*matched, *self.allocate(fresh)]

    def allocate(self, count: int) -> list[int]:
        """Allocates blocks, evicting the least recently used, and returns them in rising order."""
        free = self._free
        blocks: list[int] = []
        while free and len(blocks) < count:
            blocks.append(heapq.heappop(free))
        if lacking := count - len(blocks):
            cached = self._lru
            evicted = list(islice(cached, lacking))
            for block in evicted:
                del cached[block]
            assert len(evicted) == lacking
            self._evicted(evicted, self.withdraw(evicted))
            blocks += evicted
            blocks.sort()
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def publish(self, block: int, digest: bytes) -> None:
        """Adds a full block to the prefix cache, unless its hash is there already."""
        assert self._holders[block] > 0
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._hash_of[block] = digest
            self._notify([digest])
            if self.unsaved is not None:
                self.unsaved.filled(block, digest)

    def refresh(self, hashes: Sequence[bytes]) -> None:
        """Makes those of a prefix's blocks that are cached the last to be evicted."""
        for digest in reversed(hashes):
            if (block := self._block_of.get(digest, -1)) in self._lru:
                self._lru.move_to_end(block)

    def release(self, blocks: Sequence[int]) -> None:
        # Last first, so that a prefix outlives the blocks that are useless without it.
        for block in reversed(blocks):
            assert self._holders[block] > 0
            self._holders[block] -= 1
            if self.unsaved is not None and block in self._hash_of:
                self.unsaved.released(block, self._hash_of[block])
            if self._holders[block] > 0:
                continue
            if block in self._hash_of:
                self._lru[block] = None
            else:
                heapq.heappush(self._free, block)

    def withdraw(self, blocks: Sequence[int]) -> list[bytes]:
        """Removes blocks from the prefix cache, and returns their hashes."""
        hashes = list(map(self._hash_of.pop, blocks))
        for digest in hashes:
            del self._block_of[digest]
        self._notify(hashes)
        if self.unsaved is not None:
            self.unsaved.evicted(blocks)
        return hashes

    def _evicted(self, blocks: Sequence[int], hashes: Sequence[bytes]) -> None:
        """Hook for offloading: these blocks, in LRU order, are about to be overwritten."""


def total_usage(pools: Iterable[BlockPool]) -> Usage:
    return Usage(*map(sum, zip(Usage(0, 0, 0, 0), *(pool.usage for pool in pools), strict=True)))
