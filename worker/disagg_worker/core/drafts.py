"""How many drafts a request verifies and asks for, going by how its earlier ones fared.

A request whose drafts fail stops verifying them, but still asks for one now and then. Comparing
that with the token that comes anyway shows when to go on, and costs the target no row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

# A draft is worth its row if it is at least this likely to be accepted.
MIN_ACCEPTANCE = 0.2
# The weight of the latest draft in the estimate.
EMA_WEIGHT = 0.2
STEPS_BETWEEN_PROBES = 6
# A lookup that has just fallen silent often goes on soon, so it is awaited for this many steps.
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
    # Guesses at what follows the request's tokens.
    drafts: Sequence[int] = ()
    # What the newest step was asked to propose.
    asked: int = 0
    acceptance: AcceptanceStats = field(default_factory=AcceptanceStats)
    # That a draft is right, if those before it were.
    _acceptance_rate: float = 1.0
    _depth: int = MAX_DEPTH
    # How many more times the drafter may have nothing to say, and still be awaited.
    _patience: int = 1
    # A drafter that has ever had nothing to say is a lookup, and asking it is free.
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
        """From a step that verified so many drafts, gave `tokens`, and proposed `new` ones."""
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
        # Never certain either way, so that one right guess is enough to go on.
        self._acceptance_rate = min(max(rate, 0.01), 0.99)
        self._depth = int(math.log(MIN_ACCEPTANCE, self._acceptance_rate))
