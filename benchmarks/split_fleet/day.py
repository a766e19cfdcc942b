"""A day of shifting traffic, and its SLO. Both were fixed before any set-up was run."""

import math
import random
from typing import NamedTuple

from benchmarks.split_fleet import gpu

HOURS = range(24)
# Each kind's mean prompt and answer, and the hour at which it is nearly all of the work.
KINDS = {"reasoning": (300, 1000, 3), "documents": (8000, 100, 11), "chat": (1000, 300, 19)}
# The offered work, as a share of what the fleet could do if every step were full.
NIGHT_LOAD, PEAK_LOAD, PEAK_HOUR = 0.4, 0.75, 15

# The SLO of the `serving` section: 5 lone prefills to the first token, and a p99 gap of 4 lone
# ones. Nobody asks for a first token in less than half a second.
GAP_LIMIT_S = 4 * gpu.step_s(1, 2048)


def first_token_limit_s(prompt):
    return max(0.5, 5 * gpu.prefill_s(prompt))


class Arrival(NamedTuple):
    at_s: float
    hour: int
    prompt: int
    answer: int


def load(hour):
    return NIGHT_LOAD + (PEAK_LOAD - NIGHT_LOAD) * _nearness(hour, PEAK_HOUR)


def shares(hour):
    weights = {kind: _nearness(hour, peak) ** 3 for kind, (*_, peak) in KINDS.items()}
    return {kind: weight / sum(weights.values()) for kind, weight in weights.items()}


def arrivals(workers, sample_s, seed, hours=HOURS, scale=1.0):
    """Poisson arrivals for `sample_s` of each hour, end to end. Lengths vary by half each way."""
    rng, found = random.Random(seed), []
    for place, hour in enumerate(hours):
        for kind, share in shares(hour).items():
            prompt, answer, _ = KINDS[kind]
            rate, at_s = scale * workers * load(hour) * share / gpu.work_s(prompt, answer), 0.0
            while rate and (at_s := at_s + rng.expovariate(rate)) < sample_s:
                lengths = (round(mean * rng.uniform(0.5, 1.5)) for mean in (prompt, answer))
                found.append(Arrival(place * sample_s + at_s, hour, *lengths))
    return sorted(found)


def _nearness(hour, peak):
    return (1 + math.cos((hour - peak) * math.tau / 24)) / 2
