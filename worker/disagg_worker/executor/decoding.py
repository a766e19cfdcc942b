"""The rest of every step, on the leader: from the target's pass to tokens, and any new drafts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.core.sequence import ScheduledSeq, SeqOutput
from disagg_worker.executor.interface import ForwardOutput, ModelRunner
from disagg_worker.sampling.history import Outputs, settled
from disagg_worker.sampling.logits_processors import processors_of
from disagg_worker.sampling.sampler import Sampler
from disagg_worker.spec_decode.acceptance import acceptance_for
from disagg_worker.spec_decode.drafter import Drafter
from disagg_worker.spec_decode.neural import NeuralDrafter, draft_programs
from disagg_worker.spec_decode.ngram import NgramDrafter

if TYPE_CHECKING:
    from disagg_api.spec.speculation import Speculation


@dataclass(frozen=True, slots=True)
class Decoding:
    passes: ModelRunner
    chooser: Sampler
    drafter: Drafter | None = None
    drafter_has_caches: bool = False

    @classmethod
    def of(cls, passes: ModelRunner, spec: Speculation, layout: KvLayout, max_rows: int) -> Self:
        drafter: Drafter | None = None
        if spec.method == "ngram":
            drafter = NgramDrafter(spec.ngram)
        elif spec.has_caches:
            drafter = NeuralDrafter(
                passes=passes,
                programs=draft_programs(spec, layout.layers - layout.target_layers),
                looks_ahead=spec.looks_ahead,
                max_rows=max_rows,
                keeps_probabilities=spec.acceptance == "rejection",
            )
        return cls(passes, Sampler(acceptance_for(spec)), drafter, spec.has_caches)

    def is_plain(self, seqs: Sequence[ScheduledSeq]) -> bool:
        """Whether the target's pass and a device's own sampler are the whole step. Then `finish`
        changes neither the passes nor a request's notes, and may run on any thread."""
        if self.drafter_has_caches:
            return False
        return not any(c.drafts or c.propose or c.scored or processors_of(c) for c in seqs)

    def finish(self, seqs: Sequence[ScheduledSeq], launched: ForwardOutput) -> list[SeqOutput]:
        """Waits for the target's pass over these chunks, and does the rest of the step."""
        for seq in seqs:
            if (processors := processors_of(seq)) and processors.constraint:
                processors.constraint.follow(seq, settled(seq))  # While a device is still busy.
        outputs = Outputs(launched, on_device=self.passes.asynchronous)
        seq_outputs = self.chooser.seq_outputs(seqs, outputs)
        if self.drafter is None or self.is_plain(seqs):
            return seq_outputs
        drafts = self.drafter.propose(seqs, seq_outputs)
        return [
            output._replace(drafts=new) for output, new in zip(seq_outputs, drafts, strict=True)
        ]
