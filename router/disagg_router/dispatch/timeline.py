"""A generation's latency breakdown.

It is always in exactly one phase of the router's clock, so the phases add up to the whole. A
worker's own durations only divide the wait for its first token, and are cut to fit in it.
"""

import math
from dataclasses import dataclass
from enum import StrEnum

from disagg_api.v1 import worker_pb2 as pb


class Phase(StrEnum):
    # Reading, checking and tokenizing.
    RECEIVE = "receive"
    # Waiting for a slot on a worker, and then there for KV blocks.
    QUEUE = "queue"
    PREFILL = "prefill"
    TRANSFER = "transfer"
    # The rest of the wait for the first token: messages on their way.
    NETWORK = "network"
    # On a worker that has given no token, and so has not said what it was doing.
    STARTING = "starting"
    # Attempts that failed before the first token, and the waits after them.
    RETRY = "retry"
    DECODE = "decode"
    # From the last token of a lost worker to the first of the next.
    MIGRATION = "migration"
    # Writing what was left of the reply.
    REPLY = "reply"


@dataclass(slots=True)
class PhaseSpan:
    """A phase's first start and total length, in whole microseconds so that they add up exactly."""

    start_us: int
    length_us: int = 0


def microseconds(time_s: float) -> int:
    return round(time_s * 1e6)


class Timeline:
    __slots__ = ("_arrived_us", "_phase", "_since_us", "spans")

    def __init__(self, arrived_at: float) -> None:
        self.spans: dict[Phase, PhaseSpan] = {}
        self._phase = Phase.RECEIVE
        self._arrived_us = self._since_us = microseconds(arrived_at)

    def enter(self, phase: Phase, now: float) -> None:
        self._spend(self._phase, microseconds(now) - self._since_us)
        self._phase = phase

    def until(self, now: float) -> dict[Phase, PhaseSpan]:
        """Returns the spans so far, the current phase included, in order of their start."""
        copy = Timeline(0)
        copy.spans = {p: PhaseSpan(s.start_us, s.length_us) for p, s in self.spans.items()}
        copy._phase, copy._since_us = self._phase, self._since_us
        copy.enter(self._phase, now)
        return copy.spans

    def total_us(self, now: float) -> int:
        return max(microseconds(now), self._since_us) - self._arrived_us

    def placed(self, now: float) -> None:
        if self._phase is not Phase.MIGRATION:
            self.enter(Phase.STARTING, now)

    def got_first_token(self, stats: pb.Stats, now: float) -> None:
        """Splits an attempt's time to first token by the durations that its worker reported."""
        if self._phase is Phase.STARTING:
            for phase in (Phase.QUEUE, Phase.PREFILL, Phase.TRANSFER):
                told_s = getattr(stats, f"{phase}_s")
                if stats.HasField(f"{phase}_s") and 0 <= told_s < math.inf:  # type: ignore[arg-type]
                    left_s = now - self._since_us / 1e6
                    self._spend(phase, microseconds(min(told_s, left_s)))
            self._phase = Phase.NETWORK
        self.enter(Phase.DECODE, now)

    def requeued(self, last_token_at: float, *, for_lack_of_room: bool) -> None:
        if self._phase is Phase.DECODE:
            self.enter(Phase.MIGRATION, last_token_at)
        elif self._phase is Phase.STARTING:
            self._phase = Phase.QUEUE if for_lack_of_room else Phase.RETRY

    def _spend(self, phase: Phase, length_us: int) -> None:
        # An alarm may give a time a little ahead of the loop's.
        length_us = max(0, length_us)
        self.spans.setdefault(phase, PhaseSpan(self._since_us)).length_us += length_us
        self._since_us += length_us
