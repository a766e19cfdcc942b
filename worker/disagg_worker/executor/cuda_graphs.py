"""Which capacity a pass runs at.

The rows and outputs, which size the collectives, and whether a graph is replayed follow from the
chunks of all owners together. So every rank decides alike without asking the others.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.executor.interface import ForwardMode
from disagg_worker.ops.triton.batch import BatchCapacity


@dataclass(frozen=True, slots=True)
class Shapes:
    largest: BatchCapacity
    drafts: int
    # The numbers of sequences that graphs are captured for, in rising order.
    graph_sizes: Sequence[int]
    dp_rank: int

    def graphs(self, mode: ForwardMode) -> list[BatchCapacity]:
        """The largest comes first, so that the others fit in the memory that it took."""
        widths = (self._widest(mode), 1)
        found = (self._graph(mode, size, width) for width in widths for size in self.graph_sizes)
        return sorted(dict.fromkeys(found), key=lambda capacity: -capacity.rows)

    def graph_for(self, mode: ForwardMode, seqs: Sequence[ScheduledSeq]) -> BatchCapacity | None:
        """A pass with any drafts is padded as if every sequence had them all."""
        index = bisect_left(self.graph_sizes, len(seqs))
        longest = max((len(seq.tokens) for seq in seqs), default=1)
        most = self._widest(mode)
        if index == len(self.graph_sizes) or longest > most:
            return None
        capacity = self._graph(mode, self.graph_sizes[index], 1 if longest == 1 else most)
        return capacity if sum(seq.outputs for seq in seqs) <= capacity.outputs else None

    def exactly(self, seqs: Sequence[ScheduledSeq]) -> BatchCapacity:
        own = [len(seq.tokens) for seq in seqs if seq.dp_rank == self.dp_rank]
        return self._capacity(
            rows=max(sum(len(seq.tokens) for seq in seqs), 1),
            own_rows=max(sum(own), 1),
            outputs=max(sum(seq.outputs for seq in seqs), 1),
            sequences=max(len(own), 1),
            prefill=max(own, default=0) > self.largest.decode_rows,
        )

    def _widest(self, mode: ForwardMode) -> int:
        """The most rows of a sequence that is past its prompt."""
        if mode is ForwardMode.TARGET:
            return 1 + self.drafts
        return self.largest.decode_rows if mode is ForwardMode.DRAFT else 1

    def _graph(self, mode: ForwardMode, size: int, width: int) -> BatchCapacity:
        """Any one rank may own all its sequences. A drafter wants one output of each."""
        rows = min(size * width, self.largest.rows)
        outputs = min(rows if mode is ForwardMode.TARGET else size, self.largest.outputs)
        return self._capacity(rows, rows, outputs, size, prefill=False)

    def _capacity(
        self, rows: int, own_rows: int, outputs: int, sequences: int, prefill: bool
    ) -> BatchCapacity:
        return replace(
            self.largest,
            rows=rows,
            own_rows=own_rows,
            outputs=outputs,
            sequences=sequences,
            prefill_shares=self.largest.prefill_shares if prefill else 0,
        )
