"""Block allocation for recurrent state: a window of two blocks, with gaps in a step's table.

A state is as large as thousands of tokens' KV. So a prompt's chunk gets blocks only at its end,
where the next step starts, and at snapshots. The kernels skip the rest, which are NO_BLOCK. Only
snapshots and a request's last state enter the prefix cache, or decoding would flood it.
"""

from bisect import bisect_right

from disagg_worker.core.kv_layout import NO_BLOCK, table_of
from disagg_worker.core.request import Request
from disagg_worker.kv_cache.groups import PrefixHit, WindowedKVCacheGroup

# Every 8,192 tokens, a snapshot takes about as much memory as the KV since the one before.
SNAPSHOT_BLOCKS = 512
# Two at a chunk's end, and two snapshots.
_CHUNK_BLOCKS = 4


def choose_snapshots(request: Request, shared_blocks: int, block_tokens: int) -> set[int]:
    """Picks the blocks after which later prompts are likely to part from this one.

    `shared_blocks` of it are cached for full attention: an earlier prompt parted from it there."""
    end = (len(request.tokens) - (request.params is not None)) // block_tokens
    # A chat template may rewrite a prompt's last few tokens in the next turn, such as `<think>`.
    before_end = (request.context.prompt_length - block_tokens // 2) // block_tokens
    return {blocks - 1 for blocks in (shared_blocks, before_end, end) if 0 < blocks <= end}


class RecurrentStateGroup(WindowedKVCacheGroup):
    def lacking(self, request: Request, length: int) -> int:
        needed = self._held(request) + len(self._wanted(request, length))
        return max(0, needed - request.reserved_blocks[self._index])

    def reach(self, request: Request, length: int, free_blocks: int) -> int:
        if self.lacking(request, length) <= free_blocks:
            return length
        return bisect_right(range(length), free_blocks, key=lambda n: self.lacking(request, n)) - 1

    def margin(self, request: Request, start: PrefixHit) -> int:
        return min(super().margin(request, start), _CHUNK_BLOCKS)

    def grow(self, request: Request, length: int) -> None:
        table, wanted = request.tables[self._index], self._wanted(request, length)
        if not wanted:
            return
        self._borrow(request, length)
        table = table + table_of([NO_BLOCK]) * (length - len(table))
        for index, block in zip(wanted, self.pool.allocate(len(wanted)), strict=True):
            table[index] = block
        self._replace(request, table, len(wanted))

    def advance(self, request: Request, filled: range) -> None:
        for index in self._snapshots(request, filled):
            self._publish(request, index)
        self._slide(request, filled)

    def close(self, request: Request) -> None:
        # For the conversation's next turn, or for itself if it was preempted.
        self._publish(request, request.computed // self._size - 1)
        request.snapshots = ()
        super().close(request)

    def _wanted(self, request: Request, length: int) -> list[int]:
        """Returns the indexes at which a table that grows to `length` gets blocks."""
        have = len(request.tables[self._index])
        # Beyond its known tokens lie drafts, any of which may be the last to count.
        kept = max(have, min(length - 2, len(request.tokens) // self._size - 1))
        return [*self._snapshots(request, range(have, kept)), *range(kept, length)]

    def _snapshots(self, request: Request, among: range) -> list[int]:
        regular = among[-(among.start + 1) % SNAPSHOT_BLOCKS :: SNAPSHOT_BLOCKS]
        return sorted({*regular, *(index for index in request.snapshots if index in among)})

    def _publish(self, request: Request, index: int) -> None:
        table = request.tables[self._index]
        if 0 <= index < len(request.hashes) and table[index] != NO_BLOCK:
            self.pool.publish(table[index], request.hashes[index])

    def _held(self, request: Request) -> int:
        recent = request.tables[self._index][self.first(request, request.computed) :]
        return len(recent) - recent.count(NO_BLOCK)

    def _cut(self, request: Request, length: int) -> None:
        """Also drops a gap that an abandoned step left, where a shorter one may now end."""
        table = request.tables[self._index]
        if length <= len(table) and table[length - 1] == NO_BLOCK:
            length -= 1
        if length < len(table):
            beyond = [block for block in table[length:] if block != NO_BLOCK]
            self.pool.release(beyond)
            self._replace(request, table[:length], -len(beyond))
