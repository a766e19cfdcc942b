"""The settings of every property test: the same cases in each run, however busy the machine is."""

import os

from hypothesis import HealthCheck, settings  # noqa: TID251

SCALE = int(os.environ.get("DISAGG_FUZZ_SCALE", "1"))


def seeded(examples=100):
    return settings(
        max_examples=examples * SCALE,
        derandomize=True,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
