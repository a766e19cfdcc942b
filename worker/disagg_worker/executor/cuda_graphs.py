"""Which padded shape a step runs at, and the CUDA graphs of its stages.

The tokens and outputs, which size the collectives, and whether a graph is replayed, follow from
the sequences of all ranks together. So every rank decides alike without asking the others.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import partial

from disagg_worker.batch.step import Columns, Step, StepShape
from disagg_worker.executor.device import Capture, Work
from disagg_worker.sampling.device.sampler import Stage


class CudaGraphs:
    def __init__(
        self, largest: StepShape, max_drafts: int, batch_sizes: Sequence[int], dp_rank: int
    ) -> None:
        self.largest, self._widest, self._dp_rank = largest, 1 + max_drafts, dp_rank
        self._sizes = sorted({min(size, largest.seqs) for size in batch_sizes})
        self._graphs: dict[tuple[object, StepShape], Work] = {}

    def shapes(self, *, with_drafts: bool) -> list[StepShape]:
        """The largest comes first, so that the others fit in the memory that it took."""
        widths = (self._widest, 1) if with_drafts else (1,)
        found = (self._padded(size, width) for width in widths for size in self._sizes)
        return sorted(dict.fromkeys(found), reverse=True)

    def shape_for(self, columns: Columns) -> StepShape:
        """A step with any drafts is padded as if every sequence had them all."""
        seqs, longest, outputs = (
            len(columns.lengths),
            columns.lengths.max(initial=1),
            columns.outputs,
        )
        if (index := bisect_left(self._sizes, seqs)) < len(self._sizes) and longest <= self._widest:
            shape = self._padded(self._sizes[index], 1 if longest == 1 else self._widest)
            if outputs.sum() <= shape.outputs:
                return shape
        local = columns.lengths[columns.dp_ranks == self._dp_rank]
        return StepShape(
            tokens=max(int(columns.lengths.sum()), 1),
            seqs=max(seqs, 1),
            outputs=max(int(outputs.sum()), 1),
            local_tokens=max(int(local.sum()), 1),
            local_seqs=max(len(local), 1),
            prefill=bool(local.max(initial=0) > self._widest),
        )

    def capture(self, capture: Capture, stages: Iterable[tuple[object, Stage]], step: Step) -> None:
        for key, stage in stages:
            self._graphs[key, step.shape] = capture(partial(stage, step))

    def run(self, stages: Iterable[tuple[object, Stage]], step: Step) -> None:
        for key, stage in stages:
            if replay := self._graphs.get((key, step.shape)):
                replay()
            else:
                stage(step)

    def clear(self) -> None:
        self._graphs.clear()

    def _padded(self, seqs: int, width: int) -> StepShape:
        """Under data-parallel attention, any one rank may have all the sequences."""
        tokens = min(seqs * width, self.largest.tokens)
        return StepShape(
            tokens, seqs, min(tokens, self.largest.outputs), tokens, seqs, captured=True
        )
