import pytest

from benchmarks.scale.growth import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_ten_times_the_size_runs_no_more_lines_for_each_item(case):
    assert case.growth_in_lines(case.size // 4) < 1.05
