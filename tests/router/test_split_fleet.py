"""The benchmark's GPU fleet, for a few seconds: `auto` does the work that fixed roles cannot."""

import pytest

from benchmarks.split_fleet import day, gpu
from benchmarks.split_fleet.model import SetUp, simulate


def goodput(setup, hour):
    arrivals = day.arrivals(4, 20, seed=0, hours=[hour], scale=1.2)
    return simulate(setup, arrivals).good.total() / len(arrivals)


@pytest.mark.parametrize(("hour", "prefills"), [(11, 1), (3, 3)])
def test_auto_makes_up_for_the_wrong_split(hour, prefills):
    assert goodput(SetUp(prefills, 4 - prefills, "auto"), hour) > 0.95
    assert goodput(SetUp(prefills, 4 - prefills), hour) < 0.85


def test_under_a_tight_target_streams_make_way_for_prompts():
    """Beside streams, next to no time is left for them."""
    assert goodput(SetUp(2, 2, "auto", target_s=1.5 * gpu.WEIGHTS_S), 11) > 0.8
