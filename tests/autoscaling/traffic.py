"""Days of requests: a daily curve, a shifting mix of lengths, ramps, bursts and Poisson noise."""

from dataclasses import dataclass

import numpy as np

HOUR_S = 3600
DAY_S = 24 * HOUR_S
PEAK_PER_S = 4
# Mean prompt and answer at the two ends of the mix. Each is log-normal, and cut at a limit.
PREFILL_HEAVY, DECODE_HEAVY = (4000, 500), (1000, 2000)
SPREAD = 0.6
LONGEST = (12288, 8192)


@dataclass(frozen=True)
class Shape:
    """Evenly spaced from midnight: the rate as a share of the peak, and how decode-heavy it is."""

    rate: tuple[float, ...]
    mix: tuple[float, ...]
    # The mean number of requests that arrive together.
    clump: float = 1
    # From 14:00 to 15:00, with no warning, the rate is this many times as high.
    step: float = 1


_OFFICE = (0.2, 0.12, 0.12, 0.25, 0.7, 1, 0.85, 0.95, 0.9, 0.6, 0.45, 0.3)
_READ_THEN_WRITE = (0.5, 0.2, 0, 0, 0.4, 0.9, 1, 0.8)
SHAPES = {
    "office": Shape(_OFFICE, _READ_THEN_WRITE),
    "evening": Shape(
        (0.55, 0.25, 0.15, 0.2, 0.35, 0.5, 0.6, 0.6, 0.7, 0.85, 1, 0.9),
        (1, 0.7, 0.3, 0, 0, 0.1, 0.5, 0.9),
    ),
    "two-peaks": Shape(
        (0.25, 0.2, 0.3, 0.7, 1, 0.65, 0.4, 0.5, 0.85, 1, 0.6, 0.35),
        (0.6, 0.9, 1, 1, 0.5, 0, 0, 0.2),
    ),
    "clumped": Shape(_OFFICE, _READ_THEN_WRITE, clump=3),
    "step": Shape(_OFFICE, _READ_THEN_WRITE, step=3),
}


def requests(shape: Shape, seed: int) -> list[tuple[float, int, int]]:
    """When each arrives, and the tokens of its prompt and of its answer."""
    random = np.random.default_rng(seed)
    clock = np.arange(DAY_S)
    rate = PEAK_PER_S * _daily(shape.rate, clock) * _surprises(random, clock)
    rate[14 * HOUR_S : 15 * HOUR_S] *= shape.step
    times = np.repeat(clock, random.poisson(rate / shape.clump))
    times = np.sort(times + random.random(len(times)))
    times = np.repeat(times, random.geometric(1 / shape.clump, len(times)))
    mix = _daily(shape.mix, times)
    lengths = []
    for first, last, longest in zip(PREFILL_HEAVY, DECODE_HEAVY, LONGEST, strict=True):
        noise = random.lognormal(-(SPREAD**2) / 2, SPREAD, len(times))
        lengths.append(np.clip((first + mix * (last - first)) * noise, 8, longest).astype(int))
    return list(zip(times.tolist(), *(each.tolist() for each in lengths), strict=True))


def _daily(values, times):
    return np.interp(
        times, np.linspace(0, DAY_S, len(values), endpoint=False), values, period=DAY_S
    )


def _surprises(random, clock):
    """Three ramps of 30-50% over 15 minutes, which stay for 30 and leave over 15. Eight bursts of
    15-30%, which come at once and last one to three minutes."""
    extra = np.zeros(len(clock))
    for start in random.uniform(0, DAY_S - HOUR_S, 3):
        height = random.uniform(0.3, 0.5)
        extra += np.interp(clock - start, (0, 900, 2700, 3600), (0, height, height, 0))
    for start in random.integers(0, DAY_S, 8):
        extra[start : start + random.integers(60, 180)] += random.uniform(0.15, 0.3)
    return 1 + extra
