"""What one role needs and has lately needed, and so how many workers it should have."""

import math
from collections import deque
from dataclasses import dataclass, field

from disagg_operator.autoscaling.budget import Pool
from disagg_operator.autoscaling.capacity import Capacity
from disagg_operator.autoscaling.forecast import Forecast

# A worker is spare only if this much more would have fitted without it.
SPARE_MARGIN = 1.25
# For this many start-ups after a worker has gone, only the load that is there can bring one back.
SETTLING_START_UPS = 2
# The most of a role that goes in one poll.
MAX_SHRINK = 0.25


@dataclass(slots=True)
class Demand:
    capacity: Capacity
    forecast: Forecast = field(default_factory=Forecast)
    target_s: float = 0.0
    expected: float = 0.0
    need: float = 0.0
    # When, in time watched, each need was found that no later one has reached. The first is the
    # peak. No need is known for the time before the start, so that counts as too high for any.
    peaks: deque[tuple[float, float]] = field(default_factory=lambda: deque([(0.0, math.inf)]))
    replicas: int = 0
    shrank_at: float = -math.inf

    def note_replicas(self, replicas: int, now: float) -> None:
        if replicas < self.replicas:
            self.shrank_at = now
        self.replicas = replicas

    def is_settling(self, pool: Pool, now: float) -> bool:
        """Whether it has just shrunk, and still carries the load with no forecast or headroom."""
        is_recent = now <= self.shrank_at + SETTLING_START_UPS * pool.start_up_s
        return is_recent and self.capacity.need(self.forecast.level, self.target_s) <= pool.replicas

    def note_need(self, need: float, watched_s: float, window_s: float) -> None:
        self.need = need
        while self.peaks and self.peaks[-1][1] <= need:
            self.peaks.pop()
        self.peaks.append((watched_s, need))
        while self.peaks[0][0] < watched_s - window_s:
            self.peaks.popleft()

    def goal(self, replicas: int, *, may_shrink: bool) -> int:
        if self.need > replicas or not may_shrink:
            return max(math.ceil(self.need), replicas)
        kept = math.ceil(min(self.peaks[0][1] * SPARE_MARGIN, replicas))
        return max(kept, replicas - math.ceil(replicas * MAX_SHRINK))
