"""The rest of every step, on the leader: from the target's pass to tokens, and any new drafts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.core.sequence import Chunk, Outcome
from disagg_worker.executor.interface import Pass, Passes
from disagg_worker.sampling.chooser import Chooser
from disagg_worker.sampling.controls import steering_of
from disagg_worker.sampling.rows import Outputs, settled
from disagg_worker.spec_decode.acceptance import acceptance_for
from disagg_worker.spec_decode.drafter import Drafter
from disagg_worker.spec_decode.neural import NeuralDrafter, draft_programs
from disagg_worker.spec_decode.ngram import NgramDrafter

if TYPE_CHECKING:
    from disagg_api.spec.speculation import Speculation


@dataclass(frozen=True, slots=True)
class Decoding:
    passes: Passes
    chooser: Chooser
    drafter: Drafter | None = None
    drafter_has_caches: bool = False

    @classmethod
    def of(cls, passes: Passes, spec: Speculation, layout: KvLayout, max_rows: int) -> Self:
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
        return cls(passes, Chooser(acceptance_for(spec)), drafter, spec.has_caches)

    def is_plain(self, chunks: Sequence[Chunk]) -> bool:
        """Whether the target's pass and a device's own sampler are the whole step. Then `finish`
        changes neither the passes nor a request's notes, and may run on any thread."""
        if self.drafter_has_caches:
            return False
        return not any(c.drafts or c.propose or c.scored or steering_of(c) for c in chunks)

    def finish(self, chunks: Sequence[Chunk], launched: Pass) -> list[Outcome]:
        """Waits for the target's pass over these chunks, and does the rest of the step."""
        for chunk in chunks:
            if (steering := steering_of(chunk)) and steering.constraint:
                steering.constraint.follow(chunk, settled(chunk))  # While a device is still busy.
        outputs = Outputs(launched, on_device=self.passes.asynchronous)
        outcomes = self.chooser.outcomes(chunks, outputs)
        if self.drafter is None or self.is_plain(chunks):
            return outcomes
        drafts = self.drafter.propose(chunks, outcomes)
        return [outcome._replace(drafts=new) for outcome, new in zip(outcomes, drafts, strict=True)]
