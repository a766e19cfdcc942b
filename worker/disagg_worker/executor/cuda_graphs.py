"""Which padded shape a step runs at, and the CUDA graphs of its stages.

A captured shape, and an exact one's tokens and outputs, follow from the sequences of all ranks
together. So every rank decides alike, and calls the same collectives, without asking the others.
"""

from bisect import bisect_left
from collections.abc import Iterable
from functools import partial

import numpy as np

from disagg_api.sizes import ceil_div
from disagg_worker.batch.planning import is_long
from disagg_worker.batch.step import Columns, Step, StepShape
from disagg_worker.config import RuntimeSettings
from disagg_worker.executor.device import Capture, Work
from disagg_worker.sampling.device.sampler import Stage

# The sequences in a graph for prompts. Each costs a row of logits, used or not.
PREFILL_GRAPH_SEQS = 32


class CudaGraphs:
    def __init__(self, largest: StepShape, settings: RuntimeSettings) -> None:
        self.largest, self._widest = largest, largest.decode_query_len
        self._dp_rank, self._dp_size = settings.shard.dp_rank, settings.shard.topology.dp_size
        self._most_seqs = min(max(settings.graph_sizes, default=0), largest.seqs)
        # Decode graphs go by the sequences of the busiest DP rank, which may be all of them.
        sizes = {ceil_div(min(s, largest.seqs), self._dp_size) for s in settings.graph_sizes}
        while sizes and max(sizes) < self._most_seqs:
            sizes.add(min(2 * max(sizes), self._most_seqs))
        self._sizes = sorted(sizes)
        tokens = sorted({min(count, largest.tokens) for count in settings.prefill_graph_tokens})
        self._prefills = list(map(self._for_prefill, tokens))
        self._graphs: dict[tuple[object, StepShape], Work] = {}

    def shapes(self, *, is_draft: bool) -> list[StepShape]:
        """The largest comes first, so that the others fit in the memory that it took."""
        widths, prefills = ((1,), []) if is_draft else ((self._widest, 1), self._prefills)
        decodes = (self._for_decode(size, width) for width in widths for size in self._sizes)
        return sorted({*decodes, *prefills}, reverse=True)

    def shape_for(self, columns: Columns) -> StepShape:
        """A step with any drafts is padded as if every sequence had them all."""
        lengths = columns.lengths
        tokens, seqs, outputs = int(lengths.sum()), len(lengths), int(columns.outputs.sum())
        for shape in self._captured_for(columns):
            if tokens <= shape.tokens and seqs <= shape.seqs and outputs <= shape.outputs:
                return shape
        local = lengths[columns.dp_ranks == self._dp_rank]
        longest = local.max(initial=1)
        return StepShape(
            tokens=max(tokens, 1),
            seqs=max(seqs, 1),
            outputs=max(outputs, 1),
            local_tokens=max(int(local.sum()), 1),
            local_seqs=max(len(local), 1),
            decode_query_len=1 if longest == 1 else self._widest,
            prefill=bool(longest > self._widest),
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

    def _captured_for(self, columns: Columns) -> list[StepShape]:
        if (longest := columns.lengths.max(initial=1)) > self._widest:
            return [] if is_long(columns.lengths, columns.starts).any() else self._prefills
        index = bisect_left(self._sizes, np.bincount(columns.dp_ranks).max(initial=0))
        width = 1 if longest == 1 else self._widest
        return [self._for_decode(size, width) for size in self._sizes[index : index + 1]]

    def _for_decode(self, local_seqs: int, width: int) -> StepShape:
        seqs = min(local_seqs * self._dp_size, self._most_seqs)
        tokens, local_tokens = (min(n * width, self.largest.tokens) for n in (seqs, local_seqs))
        outputs = min(tokens, self.largest.outputs)
        return StepShape(tokens, seqs, outputs, local_tokens, local_seqs, width, captured=True)

    def _for_prefill(self, tokens: int) -> StepShape:
        seqs = min(PREFILL_GRAPH_SEQS, tokens, self.largest.seqs)
        outputs = min(seqs * self._widest, tokens, self.largest.outputs)
        sizes = (tokens, seqs, outputs, tokens, seqs, self._widest)
        return StepShape(*sizes, prefill=True, captured=True)
