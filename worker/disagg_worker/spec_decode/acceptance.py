"""The rules that may take a draft which is not the sampler's own pick.

`exact` needs no rule: the sampler picks, and the draft passes if it is that token.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from disagg_worker.sampling.gumbel import Floats, draw, key_of, probabilities, uniform
from disagg_worker.sampling.history import SamplePosition, history, note, settled
from disagg_worker.sampling.sampler import AcceptanceRule

if TYPE_CHECKING:
    from disagg_api.spec.speculation import Relaxed, Speculation


def acceptance_for(spec: Speculation) -> AcceptanceRule | None:
    if spec.acceptance == "rejection":
        return RejectionSampler()
    return RelaxedAcceptance(spec.relaxed) if spec.acceptance == "relaxed" else None


@dataclass(slots=True)
class DraftProbs:
    """The distributions that a request's latest drafts were drawn from, from position `start`."""

    start: int = 0
    drawn_from: list[Floats] = field(default_factory=list)

    def restart(self, start: int) -> None:
        self.start, self.drawn_from = start, []


class _Purpose(IntEnum):
    """The draft was drawn with the position's plain key, so neither of these may use it."""

    TEST = 1
    REPLACEMENT = 2


class RejectionSampler:
    """A draft drawn from q passes with probability p / q, and is otherwise replaced by a draw from
    what p has beyond q. Together that is a draw from p."""

    def applies(self, row: SamplePosition) -> bool:
        # A step that was thrown away has left the distributions of other drafts.
        proposal, first = note(row.seq, DraftProbs), settled(row.seq)
        return proposal.start == first and row.position - first < len(proposal.drawn_from)

    def decide(self, logits: Floats, row: SamplePosition, draft: int) -> int:
        target = probabilities(logits, row.sampling)
        drafter = note(row.seq, DraftProbs).drawn_from[row.position - settled(row.seq)]
        chance = uniform(key_of(row.sampling, row.position, _Purpose.TEST))
        if chance * float(drafter[draft]) < float(target[draft]):
            return draft
        beyond = np.maximum(target - drafter, 0)
        # Only rounding can leave nothing beyond.
        weights = beyond if beyond.any() else target
        return draw(weights, key_of(row.sampling, row.position, _Purpose.REPLACEMENT))


@dataclass(slots=True)
class _Phase:
    scanned: int = 0
    thinking: bool = False


@dataclass(frozen=True, slots=True)
class RelaxedAcceptance:
    """The last marker before a token, in the prompt or after it, says whether the model thinks. So
    every worker that has the tokens knows the phase."""

    spec: Relaxed

    def applies(self, row: SamplePosition) -> bool:
        seq, phase = row.seq, note(row.seq, _Phase)
        if (end := settled(seq)) > phase.scanned:
            phase.thinking = self._after(history(seq, phase.scanned, end), phase.thinking)
            phase.scanned = end
        return self._after(history(seq, end, row.position), phase.thinking)

    def decide(self, logits: Floats, row: SamplePosition, draft: int) -> int | None:
        own = logits[draft]
        ahead = np.count_nonzero(logits > own) + np.count_nonzero(logits[:draft] == own)
        if own == -np.inf or ahead >= self.spec.top_k:
            return None
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp(logits - logits.max())
        behind = (1 - weights[draft]) / weights.sum(dtype=np.float64)
        return draft if behind <= self.spec.delta else None

    def _after(self, tokens: list[int], thinking: bool) -> bool:
        markers = (self.spec.begin_thinking_token, self.spec.end_thinking_token)
        last = next((token for token in reversed(tokens) if token in markers), None)
        return thinking if last is None else last == markers[0]
