"""Block allocation in one cache group, for full or sliding-window attention.

Full attention allocates all of a prompt's blocks at once. A sliding-window group reserves only
enough to advance token by token. A larger step borrows unreserved blocks, and returns them as the
window moves on, so no prompt waits for another.
"""

from collections.abc import Sequence
from typing import NamedTuple

from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import NO_BLOCK, BlockTable, table_of
from disagg_worker.core.request import Request
from disagg_worker.core.scheduler_config import SchedulerConfig
from disagg_worker.kv_cache.block_pool import BlockPool

_GONE = table_of([NO_BLOCK])


class PrefixHit(NamedTuple):
    """A prefix-cache hit of `blocks`. Computing starts at `position`; a hand-off fills the gap."""

    blocks: int
    position: int


class KVCacheGroup:
    """A full-attention group, and the base of the sliding-window one."""

    def __init__(self, config: SchedulerConfig, index: int, pool: BlockPool) -> None:
        self.pool = pool
        # How many of its requests `may_grow`.
        self.growing = 0
        # The blocks that the disk tier is filling.
        self.lent: list[int] = []
        self._config = config
        self._index = index
        self._size = config.block_tokens

    @property
    def free_blocks(self) -> int:
        return self.pool.available

    def first(self, request: Request, position: int) -> int:
        """Returns the index of the first block that the request holds at `position`."""
        return 0

    def secured_blocks(self, request: Request) -> int:
        """Returns the length that its block table can reach without taking `free_blocks`."""
        return len(request.tables[self._index])

    def lacking(self, request: Request, length: int) -> int:
        """Returns by how much growing its table to `length` would lower `free_blocks`."""
        return max(0, length - self.secured_blocks(request))

    def reach(self, request: Request, length: int, free_blocks: int) -> int:
        """Returns how far towards `length` its table can grow with `free_blocks`."""
        return min(length, self.secured_blocks(request) + free_blocks)

    def may_grow(self, request: Request) -> bool:
        return request.params is not None and not self._config.reserve

    def matched(self, request: Request, start: PrefixHit) -> list[int]:
        return self.pool.match(request.hashes[self.first(request, start.position) : start.blocks])

    def blocks_needed(self, request: Request, start: PrefixHit) -> int:
        """Returns by how much `open` would lower `free_blocks`."""
        return self.pool.cost(self.matched(request, start), self._target(request) - start.blocks)

    def margin(self, request: Request, start: PrefixHit) -> int:
        """Returns the extra blocks that its prompt would like to borrow."""
        return 0

    def open(self, request: Request, start: PrefixHit) -> BlockTable:
        self.growing += self.may_grow(request)
        blocks = self.pool.take(self.matched(request, start), self._target(request) - start.blocks)
        request.held_blocks += len(blocks)
        return table_of(blocks)

    def grow(self, request: Request, length: int) -> None:
        table = request.tables[self._index]
        if (more := length - len(table)) > 0:
            self._replace(request, table + table_of(self.pool.allocate(more)), more)

    def grow_each(self, requests: Sequence[Request]) -> None:
        """Extends each request's table to one block beyond its `allocated_tokens`."""
        index, size = self._index, self._size
        short = [r for r in requests if len(r.tables[index]) * size == r.allocated_tokens]
        blocks = table_of(self.pool.allocate(len(short)))
        for place, request in enumerate(short):
            self._replace(request, request.tables[index] + blocks[place : place + 1], 1)

    def advance(self, request: Request, filled: range) -> None:
        """Adds the newly `filled` blocks to the prefix cache."""
        table = request.tables[self._index]
        for index in range(filled.start, min(filled.stop, len(request.hashes))):
            if table[index] != NO_BLOCK:
                self.pool.publish(table[index], request.hashes[index])

    def trim(self, request: Request) -> None:
        """Frees the blocks that only rejected drafts or an abandoned step needed."""
        self._cut(request, self._target(request))

    def close(self, request: Request) -> None:
        self.growing -= self.may_grow(request)
        self.pool.release([block for block in request.tables[self._index] if block != NO_BLOCK])

    def lend(self, most: int) -> list[int]:
        """Allocates blocks for a moment, of those that no running request is about to need."""
        assert not self.lent
        self.lent = self.pool.allocate(max(0, min(most, self.free_blocks - self.growing)))
        return self.lent

    def take_back(self) -> None:
        self.pool.release(self.lent)
        self.lent = []

    def _target(self, request: Request) -> int:
        """Returns the block table length that an admitted request is guaranteed."""
        if self._config.reserve and request.params is not None:
            # The last token is never computed.
            return ceil_div(request.params.max_length - 1, self._size)
        return ceil_div(len(request.tokens), self._size)

    def _cut(self, request: Request, length: int) -> None:
        table = request.tables[self._index]
        if length < len(table):
            self.pool.release(table[length:])
            self._replace(request, table[:length], length - len(table))

    def _replace(self, request: Request, table: BlockTable, more_blocks: int) -> None:
        request.tables = request.tables.copy()
        request.tables[self._index] = table
        request.held_blocks += more_blocks
        if request.held_blocks > request.peak_blocks:
            request.peak_blocks = request.held_blocks


class WindowedKVCacheGroup(KVCacheGroup):
    """A sliding-window group. Shared blocks are reserved in full, since each sharer moves on."""

    def __init__(self, config: SchedulerConfig, index: int, pool: BlockPool) -> None:
        super().__init__(config, index, pool)
        self._window = config.attention_windows[index]
        self._enough = config.blocks_to_finish(self._window)
        self._reserved = 0

    @property
    def free_blocks(self) -> int:
        return self.pool.total - self._reserved - len(self.lent)

    def first(self, request: Request, position: int) -> int:
        first = self._window.first_block(position, self._size)
        if request.keep_from:
            return min(first, request.keep_from[self._index] // self._size)
        return first

    def secured_blocks(self, request: Request) -> int:
        return self.first(request, request.computed) + request.reserved_blocks[self._index]

    def may_grow(self, request: Request) -> bool:
        return super().may_grow(request) and request.reserved_blocks[self._index] < self._enough

    def blocks_needed(self, request: Request, start: PrefixHit) -> int:
        return self._need(request, start.position)

    def margin(self, request: Request, start: PrefixHit) -> int:
        ahead = ceil_div(len(request.tokens), self._size) - self.first(request, start.position)
        step = ceil_div(self._config.max_batch_tokens, self._size)
        return max(0, min(ahead - self.blocks_needed(request, start), step, self.pool.total // 4))

    def open(self, request: Request, start: PrefixHit) -> BlockTable:
        self.growing += self.may_grow(request)
        self._reserve(request, self.blocks_needed(request, start))
        first, matched = self.first(request, start.position), self.matched(request, start)
        fresh = ceil_div(start.position, self._size) - first - len(matched)
        request.held_blocks += len(matched) + fresh
        return _GONE * first + table_of(self.pool.take(matched, fresh))

    def grow(self, request: Request, length: int) -> None:
        self._borrow(request, length)
        super().grow(request, length)

    def grow_each(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._borrow(request, request.allocated_tokens // self._size + 1)
        super().grow_each(requests)

    def advance(self, request: Request, filled: range) -> None:
        super().advance(request, filled)
        self._slide(request, filled)

    def _slide(self, request: Request, filled: range) -> None:
        table, first = request.tables[self._index], self.first(request, request.computed)
        passed = table[self.first(request, filled.start * self._size) : first]
        if behind := [block for block in passed if block != NO_BLOCK]:
            # Oldest first: the nearer to the end, the likelier that a later prompt needs it.
            self.pool.release(behind[::-1])
            self._replace(request, _GONE * first + table[first:], -len(behind))
        self._give_back(request)

    def trim(self, request: Request) -> None:
        self._cut(request, request.computed // self._size + 1)
        self._give_back(request)

    def close(self, request: Request) -> None:
        self._reserve(request, 0)
        super().close(request)

    def _need(self, request: Request, position: int) -> int:
        """Returns its peak blocks from `position` to its target, advancing token by token."""
        target, enough = self._target(request), self._enough
        if request.keep_from:
            enough = max(enough, target - request.keep_from[self._index] // self._size)
        return min(enough, target - self.first(request, position))

    def _borrow(self, request: Request, length: int) -> None:
        if more := self.lacking(request, length):
            self._reserve(request, request.reserved_blocks[self._index] + more)

    def _held(self, request: Request) -> int:
        return len(request.tables[self._index]) - self.first(request, request.computed)

    def _give_back(self, request: Request) -> None:
        needed = max(self._held(request), self._need(request, request.computed))
        self._reserve(request, min(request.reserved_blocks[self._index], needed))

    def _reserve(self, request: Request, blocks: int) -> None:
        self._reserved += blocks - request.reserved_blocks[self._index]
        self.growing -= self.may_grow(request)
        request.reserved_blocks[self._index] = blocks
        self.growing += self.may_grow(request)
        assert self.free_blocks >= 0
