"""Adaptive speculation length: each request's draft depth follows its acceptance rate.

A request whose drafts fail stops verifying them, but still proposes one now and then. Comparing it
with the sampled token shows when to resume, at no cost to the target model.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

# A draft is verified only if it is at least this likely to be accepted.
MIN_ACCEPTANCE = 0.2
EMA_WEIGHT = 0.2
STEPS_BETWEEN_PROBES = 6
# N-gram lookup often matches again soon after a miss, so it is awaited for this many steps.
PATIENCE_STEPS = 4
MAX_DEPTH = 1 << 10


@dataclass(slots=True)
class AcceptanceStats:
    """Entry i counts the steps that verified a draft at position i, and those that accepted it."""

    drafted: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)

    def count(self, drafted: int, accepted: int) -> None:
        for position in range(drafted):
            if position == len(self.drafted):
                self.drafted.append(0)
                self.accepted.append(0)
            self.drafted[position] += 1
            self.accepted[position] += position < accepted


@dataclass(slots=True)
class DraftState:
    drafts: Sequence[int] = ()
    # Drafts that the newest step was asked to propose.
    asked: int = 0
    acceptance: AcceptanceStats = field(default_factory=AcceptanceStats)
    # The probability that a draft is accepted, given that those before it were.
    _acceptance_rate: float = 1.0
    _depth: int = MAX_DEPTH
    # Empty proposals left before the scheduler stops waiting for this request's drafts.
    _patience: int = 1
    # Only n-gram lookup ever proposes nothing, and probing it is free.
    _is_lookup: bool = False
    _steps_to_probe: int = 0

    @property
    def awaited(self) -> bool:
        """Whether the next step should wait for the running one's n-gram drafts."""
        return bool(self.asked and self._depth and self._patience)

    def draft_counts(self, most: int, *, carried: bool) -> tuple[int, int]:
        """Returns how many drafts to verify, and how many to propose.

        If `carried`, those to verify are the ones that the running step will propose."""
        if self._depth:
            most = min(most, self._depth)
            return min(most, self.asked if carried else len(self.drafts)), most
        return 0, min(most, int(self._is_lookup or not self._steps_to_probe))

    def learn(self, verified: int, tokens: Sequence[int], asked: int, new: Sequence[int]) -> None:
        """Updates the rate after a step that sampled `tokens` and proposed the `new` drafts."""
        self._steps_to_probe = max(0, self._steps_to_probe - 1)
        if verified:
            accepted = len(tokens) - 1
            self.acceptance.count(verified, accepted)
            self._update(accepted, missed=accepted < verified)
        elif self.drafts:
            right = self.drafts[0] == tokens[0]
            self._update(int(right), missed=not right)
        self.drafts = new
        if asked:
            self._patience = PATIENCE_STEPS if new else max(0, self._patience - 1)
            self._is_lookup |= not new

    def _update(self, right: int, *, missed: bool) -> None:
        rate = 1 - (1 - self._acceptance_rate) * (1 - EMA_WEIGHT) ** right
        if missed:
            rate *= 1 - EMA_WEIGHT
            self._steps_to_probe = STEPS_BETWEEN_PROBES
        # Clamped, so that one accepted draft is enough to resume.
        self._acceptance_rate = min(max(rate, 0.01), 0.99)
        self._depth = int(math.log(MIN_ACCEPTANCE, self._acceptance_rate))
