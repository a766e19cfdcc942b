"""One role's demand: a linear forecast of its load, and the recent peak that delays scale-down."""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import fmean, linear_regression

from disagg_operator.autoscaler.budget import RolePool
from disagg_operator.autoscaler.capacity import Capacity

MIN_POINTS_FOR_TREND = 8
# A step looks like a steep ramp, so no trend is believed beyond this much growth.
MAX_GROWTH = 0.5
# A slope within this many standard errors of zero counts as noise.
NOISE_ERRORS = 3
# A worker is spare only if this much more would have fitted without it.
SPARE_MARGIN = 1.25
# For this many start-ups after a worker has gone, only the load that is there can bring one back.
SETTLING_START_UPS = 2
# The most of a role that goes in one poll.
MAX_SHRINK = 0.25


class Forecast:
    def __init__(self) -> None:
        # The load as of the last point, without its noise.
        self.level = 0.0
        self._growth_per_s = 0.0
        self._times: deque[float] = deque()
        self._loads: deque[float] = deque()

    def add(self, now: float, load: float, window_s: float) -> None:
        times, loads = self._times, self._loads
        times.append(now)
        loads.append(load)
        while len(times) > MIN_POINTS_FOR_TREND and times[0] < now - window_s:
            times.popleft()
            loads.popleft()
        self.level, self._growth_per_s = fmean(loads), 0.0
        if len(times) >= MIN_POINTS_FOR_TREND:
            self._fit([time - now for time in times])

    def after(self, horizon_s: float) -> float:
        """Returns the forecast load. It never predicts a fall, so workers go only once spare."""
        return self.level + min(self._growth_per_s * horizon_s, MAX_GROWTH * self.level)

    def _fit(self, ages: list[float]) -> None:
        slope, level = linear_regression(ages, self._loads)
        misfit = sum((y - level - slope * x) ** 2 for x, y in zip(ages, self._loads, strict=True))
        middle = fmean(ages)
        error = math.sqrt(misfit / (len(ages) - 2) / sum((x - middle) ** 2 for x in ages))
        trend = math.copysign(max(abs(slope) - NOISE_ERRORS * error, 0), slope)
        self.level = min(max(self.level - trend * middle, min(self._loads)), max(self._loads))
        self._growth_per_s = max(trend, 0)


@dataclass(slots=True)
class Demand:
    capacity: Capacity
    forecast: Forecast = field(default_factory=Forecast)
    target_s: float = 0.0
    expected: float = 0.0
    need: float = 0.0
    # A monotonic deque of (time watched, need) for the sliding-window maximum. It starts at
    # infinity, so that nothing scales down before a whole window has been watched.
    peaks: deque[tuple[float, float]] = field(default_factory=lambda: deque([(0.0, math.inf)]))
    replicas: int = 0
    shrank_at: float = -math.inf

    def note_replicas(self, replicas: int, now: float) -> None:
        if replicas < self.replicas:
            self.shrank_at = now
        self.replicas = replicas

    def is_settling(self, pool: RolePool, now: float) -> bool:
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
