import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg_worker.core.scheduler_config import CHUNKING, equal_share, first_come
from tests.support.properties import seeded


def test_first_come_finishes_the_oldest_prompt_first():
    assert first_come([70, 50, 5], 100) == [70, 30, 0]


def test_equal_share_gives_what_short_prompts_leave_to_the_long_ones():
    assert equal_share([70, 50, 5], 100) == [48, 47, 5]
    assert equal_share([9, 9, 9], 2) == [1, 1, 0]


@pytest.mark.parametrize("policy", CHUNKING.values())
@seeded()
@given(wants=st.lists(st.integers(1, 50), max_size=8), budget=st.integers(0, 200))
def test_a_policy_spends_all_that_it_can_and_no_more(policy, wants, budget):
    grants = policy(wants, budget)
    assert sum(grants) == min(budget, sum(wants))
    assert all(0 <= grant <= want for grant, want in zip(grants, wants, strict=True))
    if policy is equal_share:
        assert all(g == w or g >= max(grants) - 1 for g, w in zip(grants, wants, strict=True))
