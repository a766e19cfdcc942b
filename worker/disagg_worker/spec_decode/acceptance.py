"""Rejection sampling and relaxed acceptance, on the host.

`exact` acceptance needs no rule: the sampler picks, and the draft passes if it is that token.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.sampling.gumbel import Floats, draw, key_of, probabilities, uniform
from disagg_worker.sampling.sampler import AcceptanceRule
from disagg_worker.sampling.state import state_of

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


class Purpose(IntEnum):
    """Keys two further draws. The draft was drawn with the position's plain key."""

    TEST = 1
    REPLACEMENT = 2


class RejectionSampler:
    """A draft drawn from q passes with probability p / q, and is otherwise replaced by a draw from
    max(p - q, 0). Together that is a draw from p."""

    def decide(self, logits: Floats, seq: ScheduledSeq, position: int, draft: int) -> int | None:
        proposed, depth, params = state_of(seq, DraftProbs), position - seq.settled, seq.sampling
        # A step that was dropped has left the distributions of other drafts.
        if params is None or proposed.start != seq.settled or depth >= len(proposed.drawn_from):
            return None
        p, q = probabilities(logits, params), proposed.drawn_from[depth]
        if uniform(key_of(params, position, Purpose.TEST)) * float(q[draft]) < float(p[draft]):
            return draft
        residual = np.maximum(p - q, 0)
        # Only rounding can leave no residual.
        return draw(
            residual if residual.any() else p, key_of(params, position, Purpose.REPLACEMENT)
        )


@dataclass(slots=True)
class _Phase:
    scanned: int = 0
    thinking: bool = False


@dataclass(frozen=True, slots=True)
class RelaxedAcceptance:
    """Accepts a draft that is nearly the likeliest token, while the model is thinking."""

    spec: Relaxed

    def decide(self, logits: Floats, seq: ScheduledSeq, position: int, draft: int) -> int | None:
        if not self._is_thinking(seq, position):
            return None
        own = logits[draft]
        ahead = np.count_nonzero(logits > own) + np.count_nonzero(logits[:draft] == own)
        if own == -np.inf or ahead >= self.spec.top_k:
            return None
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp(logits - logits.max())
        behind = (1 - weights[draft]) / weights.sum(dtype=np.float64)
        return draft if behind <= self.spec.delta else None

    def _is_thinking(self, seq: ScheduledSeq, position: int) -> bool:
        phase = state_of(seq, _Phase)
        if seq.settled < phase.scanned:  # A step was dropped.
            phase.scanned, phase.thinking = 0, False
        phase.thinking = thinks_after(
            seq.history(phase.scanned, seq.settled), phase.thinking, self.spec
        )
        phase.scanned = seq.settled
        return thinks_after(seq.history(seq.settled, position), phase.thinking, self.spec)


def thinks_after(tokens: list[int], before: bool, spec: Relaxed) -> bool:
    """The last marker decides, so every worker that has the tokens knows the phase."""
    markers = (spec.begin_thinking_token, spec.end_thinking_token)
    last = next((token for token in reversed(tokens) if token in markers), None)
    return before if last is None else last == markers[0]
