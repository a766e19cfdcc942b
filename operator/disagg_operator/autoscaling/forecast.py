"""The load one start-up from now: a line through the recent past."""

import math
from collections import deque
from statistics import fmean, linear_regression

MIN_POINTS_FOR_TREND = 8
# A step looks like a steep ramp, so no trend is believed beyond this much growth.
MAX_GROWTH = 0.5
# The standard errors of a slope that are put down to noise.
NOISE_ERRORS = 3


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
        """Never below the level: a worker goes when it is spare, and not when it may be."""
        return self.level + min(self._growth_per_s * horizon_s, MAX_GROWTH * self.level)

    def _fit(self, ages: list[float]) -> None:
        slope, level = linear_regression(ages, self._loads)
        misfit = sum((y - level - slope * x) ** 2 for x, y in zip(ages, self._loads, strict=True))
        middle = fmean(ages)
        error = math.sqrt(misfit / (len(ages) - 2) / sum((x - middle) ** 2 for x in ages))
        trend = math.copysign(max(abs(slope) - NOISE_ERRORS * error, 0), slope)
        self.level = min(max(self.level - trend * middle, min(self._loads)), max(self._loads))
        self._growth_per_s = max(trend, 0)
