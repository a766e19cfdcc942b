"""Which capacity a pass runs at.

The rows and outputs, which size the collectives, and whether a graph is replayed follow from the
chunks of all owners together. So every rank decides alike without asking the others.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from disagg_worker.core.sequence import Chunk
from disagg_worker.executor.interface import Program
from disagg_worker.ops.triton.batch import BatchCapacity


@dataclass(frozen=True, slots=True)
class Shapes:
    largest: BatchCapacity
    drafts: int
    # The numbers of sequences that graphs are captured for, in rising order.
    graph_sizes: Sequence[int]
    owner: int

    def graphs(self, program: Program) -> list[BatchCapacity]:
        """The largest comes first, so that the others fit in the memory that it took."""
        widths = (self._widest(program), 1)
        found = (self._graph(program, size, width) for width in widths for size in self.graph_sizes)
        return sorted(dict.fromkeys(found), key=lambda capacity: -capacity.rows)

    def graph_for(self, program: Program, chunks: Sequence[Chunk]) -> BatchCapacity | None:
        """A pass with any drafts is padded as if every sequence had them all."""
        index = bisect_left(self.graph_sizes, len(chunks))
        longest = max((len(chunk.tokens) for chunk in chunks), default=1)
        most = self._widest(program)
        if index == len(self.graph_sizes) or longest > most:
            return None
        capacity = self._graph(program, self.graph_sizes[index], 1 if longest == 1 else most)
        return capacity if sum(chunk.outputs for chunk in chunks) <= capacity.outputs else None

    def exactly(self, chunks: Sequence[Chunk]) -> BatchCapacity:
        own = [len(chunk.tokens) for chunk in chunks if chunk.owner == self.owner]
        return self._capacity(
            rows=max(sum(len(chunk.tokens) for chunk in chunks), 1),
            own_rows=max(sum(own), 1),
            outputs=max(sum(chunk.outputs for chunk in chunks), 1),
            sequences=max(len(own), 1),
            prefill=max(own, default=0) > self.largest.decode_rows,
        )

    def _widest(self, program: Program) -> int:
        """The most rows of a sequence that is past its prompt."""
        if program is Program.TARGET:
            return 1 + self.drafts
        return self.largest.decode_rows if program is Program.DRAFT else 1

    def _graph(self, program: Program, size: int, width: int) -> BatchCapacity:
        """Any one rank may own all its sequences. A drafter wants one output of each."""
        rows = min(size * width, self.largest.rows)
        outputs = min(rows if program is Program.TARGET else size, self.largest.outputs)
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
