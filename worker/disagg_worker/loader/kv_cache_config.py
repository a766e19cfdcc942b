"""How many blocks each cache group gets, out of the memory that every stage has left.

Groups grow together, block for block, which is the right proportion for short requests. A windowed
group stops where a full batch can use no more, and the rest goes to the one that keeps everything.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from disagg_api.sizes import ceil_div
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.kv_layout import FULL_ATTENTION, AttentionWindow, KvLayout, window_blocks

# A sliding-window group holds a full batch this many times, to leave blocks for prefix caching.
WINDOW_HEADROOM = 2

Counts: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class KVCacheConfig:
    """Block counts per cache group, for one DP rank. Groups grow block for block, but a
    sliding-window group stops where a full batch can use no more."""

    settings: RuntimeSettings
    layout: KvLayout

    @property
    def host_blocks(self) -> int:
        """Blocks per group in the offload pool."""
        return self._blocks(self.settings.kv_host_tokens)

    def for_request(self, tokens: int) -> Counts:
        """Returns the fewest blocks that one request of that length needs."""
        blocks = self._blocks(tokens)
        return tuple(
            blocks if group == FULL_ATTENTION else min(blocks, self._window(group, draft_tokens=0))
            for group in self.layout.groups
        )

    def for_pool(self, tokens: int) -> Counts:
        blocks = self._blocks(tokens)
        if FULL_ATTENTION not in self.layout.groups:
            return (blocks,) * len(self.layout.groups)
        return blocks, *(min(blocks, self._useful(group)) for group in self.layout.groups[1:])

    def longest_request(self, counts: Counts, limit: int) -> int:
        def fits(tokens: int) -> bool:
            pairs = zip(self.for_request(tokens), counts, strict=True)
            return all(needed <= count for needed, count in pairs)

        return largest(fits, limit)

    def requests(self, counts: Counts, tokens: int) -> int:
        """Returns how many requests of that length all DP ranks hold at once."""
        pairs = zip(counts, self.for_request(tokens), strict=True)
        return self.layout.topology.dp_size * min(count // needed for count, needed in pairs)

    def _useful(self, group: AttentionWindow) -> int:
        requests = ceil_div(self.settings.max_batch_size, self.layout.topology.dp_size)
        each = self._window(group, self.settings.speculation.most_drafts)
        # With overlap, two steps are under way at a time.
        return WINDOW_HEADROOM * requests * each + self._blocks(2 * self.settings.max_batch_tokens)

    def _window(self, group: AttentionWindow, draft_tokens: int) -> int:
        block_tokens = self.layout.block_tokens
        return window_blocks(group, block_tokens, step_tokens=1, draft_tokens=draft_tokens)

    def _blocks(self, tokens: int) -> int:
        return ceil_div(tokens, self.layout.block_tokens)


def at_least(counts: Sequence[int], floor: Sequence[int]) -> Counts:
    return tuple(map(max, counts, floor))


def largest(fits: Callable[[int], bool], limit: int) -> int:
    """Bisects for the largest number up to `limit` that fits, or 0."""
    return bisect_left(range(1, limit + 1), True, key=lambda number: not fits(number))
