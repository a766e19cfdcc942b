"""Divides a step's attention into pieces of like cost, one for each group of GPU programs.

A sequence's rows are cut into runs. A run whose context is more than its share of the step's is
split along that context, and its pieces are merged afterwards. So a batch of short requests is not
split at all, and one long request fills the card. The number of pieces has a bound that does not
depend on the lengths, which keeps the grid static.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from disagg_api.sizes import ceil_div

# A shorter share would cost more to merge than it saves, and more so for a run of many rows.
_LEAST_SHARE_TOKENS = 256
_LEAST_SHARE_TOKENS_PER_ROW = 8
# A piece is (first own row, rows, its index in the run, pieces in the run).
PIECE_FIELDS = 4

Integers = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class SplitKVPlan:
    """The static side of one attention launch."""

    run_rows: int
    runs: int
    # A step's context is cut into about this many shares.
    shares: int

    @property
    def pieces(self) -> int:
        return self.runs + self.shares if self.runs else 0

    @property
    def split_runs(self) -> int:
        """Each is longer than one share."""
        return min(self.runs, self.shares - 1)

    @property
    def split_pieces(self) -> int:
        return self.split_runs + self.shares

    def divide(
        self, first_rows: Integers, rows: Integers, ends: Integers
    ) -> tuple[Integers, Integers]:
        """From each sequence's first row, row count and context length: the pieces, and the index
        of each split run's first piece.

        The longest runs come first, so that they start first, and so split pieces come first.
        """
        sequence, index = spread(ceil_div(rows, self.run_rows))
        skipped = index * self.run_rows
        left = rows[sequence] - skipped
        run_rows = np.minimum(left, self.run_rows)
        contexts = ends[sequence] - left + run_rows
        runs = np.stack([first_rows[sequence] + skipped, run_rows], axis=1)

        order = np.argsort(-contexts, kind="stable")
        least = max(_LEAST_SHARE_TOKENS, _LEAST_SHARE_TOKENS_PER_ROW * self.run_rows)
        share = max(least, ceil_div(int(contexts.sum()), self.shares))
        counts = ceil_div(contexts[order], share)
        run, piece = spread(counts)
        pieces = np.column_stack([runs[order[run]], piece, counts[run]])
        return pieces, np.flatnonzero((piece == 0) & (counts[run] > 1))


def spread(counts: Integers) -> tuple[Integers, Integers]:
    """For `counts[i]` parts of each i: every part's i, and its place among the parts of that i."""
    dp_size = np.repeat(np.arange(len(counts)), counts)
    return dp_size, np.arange(len(dp_size)) - (counts.cumsum() - counts)[dp_size]
