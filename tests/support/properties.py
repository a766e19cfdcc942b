"""The settings of every property test: the same cases in each run, however busy the machine is."""

from hypothesis import HealthCheck, settings  # noqa: TID251


def seeded(examples=100):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
