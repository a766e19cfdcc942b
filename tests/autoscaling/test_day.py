"""One of the days that `make simulate-autoscaling` reports, with a short cut past its search."""

from tests.autoscaling.day import FLAP_S, MAY_MISS, Run, gpus, misses_at_most, settings
from tests.autoscaling.traffic import HOUR_S, SHAPES, requests

PLENTY = 24


def test_a_day_meets_the_targets_on_far_fewer_gpus_than_any_fixed_fleet_and_does_not_flap():
    day = requests(SHAPES["office"], seed=101)
    outcome = Run(settings(), seed=101).whole_day(day)
    assert outcome.met >= 1 - MAY_MISS
    assert outcome.reversals(FLAP_S) == 0
    assert outcome.reversals() <= 16

    # In its busiest hours alone, each of these misses more than the whole day may.
    for first_hour, prefill, decode in ((8, 5, PLENTY), (13, PLENTY, 6)):
        busiest = [each for each in day if 0 <= each[0] / HOUR_S - first_hour < 4]
        assert not misses_at_most(MAY_MISS * len(day), busiest, prefill, decode)
    assert outcome.gpu_hours <= 0.7 * 24 * gpus({"prefill": 6, "decode": 7})
