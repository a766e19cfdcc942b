"""Split-KV (FlashDecoding): divides a step's attention into work items of like cost.

A sequence's queries are cut into tiles. A tile with at least twice its share of the step's context
is split along that context, and the parts are merged by their log-sum-exp. So a batch of short
requests is not split at all, and one long request fills the GPU. The number of work items has a
bound that does not depend on the lengths, which keeps the grid static for CUDA graphs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from disagg_api.sizes import ceil_div
from disagg_worker.batch.input_batch import Integers, aligned_slices, fill, spread
from disagg_worker.core.sequence import NONE

# A shorter split would cost more to merge than it saves, and more so for a tile of many queries.
_MIN_SPLIT_TOKENS = 256
_MIN_SPLIT_TOKENS_PER_QUERY = 8
# A work item is (first local token, tokens, its index among its tile's splits, their number).
ITEM_FIELDS = 4
PREFILL_TILE_TOKENS = 128


@dataclass(frozen=True, slots=True)
class SplitKVPlan:
    """The static side of one attention launch."""

    tile_tokens: int
    query_tiles: int
    # A step's context is cut into about this many splits.
    num_splits: int

    @property
    def work_items(self) -> int:
        return self.query_tiles + self.num_splits if self.query_tiles else 0

    @property
    def split_tiles(self) -> int:
        """The most tiles that can be split, since each is longer than one split."""
        return min(self.query_tiles, self.num_splits - 1)

    @property
    def split_items(self) -> int:
        return self.split_tiles + self.num_splits

    def divide(
        self, first_rows: Integers, rows: Integers, ends: Integers
    ) -> tuple[Integers, Integers]:
        """Returns the work items, and the index of each split tile's first one.

        The longest tiles come first, so that they start first, and so split ones come first."""
        sequence, index = spread(ceil_div(rows, self.tile_tokens))
        skipped = index * self.tile_tokens
        left = rows[sequence] - skipped
        tile_tokens = np.minimum(left, self.tile_tokens)
        contexts = ends[sequence] - left + tile_tokens
        query_tiles = np.stack([first_rows[sequence] + skipped, tile_tokens], axis=1)

        order = np.argsort(-contexts, kind="stable")
        least = max(_MIN_SPLIT_TOKENS, _MIN_SPLIT_TOKENS_PER_QUERY * self.tile_tokens)
        # Rounding up would start a second wave of programs for a few splits.
        shares = contexts[order] * self.num_splits // max(int(contexts.sum()), 1)
        counts = np.minimum(shares, ceil_div(contexts[order], least)).clip(min=1)
        run, piece = spread(counts)
        work_items = np.column_stack([query_tiles[order[run]], piece, counts[run]])
        return work_items, np.flatnonzero((piece == 0) & (counts[run] > 1))


class AttentionPlan(NamedTuple):
    decode: SplitKVPlan
    prefill: SplitKVPlan
    # What `SplitKVPlan.divide` gives, on the device.
    decode_work: tuple[Tensor, Tensor]
    prefill_work: tuple[Tensor, Tensor]


class SplitKVPlanner:
    """Sequences of up to `decode_query_len` tokens go to the kernel that is tiled for decode.
    With no `prefill_splits`, there may be no others."""

    def __init__(
        self,
        tokens: int,
        sequences: int,
        decode_query_len: int,
        decode_splits: int,
        prefill_splits: int,
    ) -> None:
        prompts = min(sequences, tokens // (decode_query_len + 1))
        tiles = (tokens + prompts * (PREFILL_TILE_TOKENS - 1)) // PREFILL_TILE_TOKENS
        self._decode = SplitKVPlan(decode_query_len, sequences, decode_splits)
        self._prefill = SplitKVPlan(
            PREFILL_TILE_TOKENS, tiles if prefill_splits else 0, prefill_splits or 1
        )
        plans = (self._decode, self._prefill)
        sizes = [
            size for plan in plans for size in (plan.work_items * ITEM_FIELDS, plan.split_tiles)
        ]
        self._parts, self.words = aligned_slices(sizes)

    def write(self, plan: NDArray[np.int32], query_lens: Integers, seq_lens: Integers) -> None:
        firsts, decodes = query_lens.cumsum() - query_lens, query_lens <= self._decode.tile_tokens
        if not self._prefill.query_tiles and not decodes.all():
            raise ValueError("a sequence has more tokens than this shape allows")
        parts = [plan[part] for part in self._parts]
        for kind, chosen, items, merges in (
            (self._decode, decodes, parts[0], parts[1]),
            (self._prefill, ~decodes, parts[2], parts[3]),
        ):
            if kind.query_tiles:
                work, split = kind.divide(firsts[chosen], query_lens[chosen], seq_lens[chosen])
                fill(items, work.ravel(), 0)
                fill(merges, split, NONE)

    def view(self, plan: Tensor) -> AttentionPlan:
        parts = [plan[part] for part in self._parts]
        return AttentionPlan(
            self._decode, self._prefill, (parts[0], parts[1]), (parts[2], parts[3])
        )
