"""The n-gram index against a search of the whole history."""

from hypothesis import given, settings
from hypothesis import strategies as st

from disagg_api.spec.speculation import Ngram
from disagg_worker.speculation.ngram import LOOKBACK_TOKENS, MAX_CANDIDATES, NgramIndex


def index_of(tokens, shortest=2, longest=4):
    index = NgramIndex(Ngram(minMatch=shortest, maxMatch=longest))
    index.extend(tokens)
    return index


def searched(known, newest, shortest, longest, count):
    text = known + newest
    for size in range(longest, shortest - 1, -1):
        for place in range(len(known), size - 1, -1):
            if text[place - size : place] == text[-size:]:
                count = count if size == longest else min(count, size - shortest + 1)
                for offset in range(count):
                    text.append(text[place + offset])
                return text[-count:]
    return []


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), max_size=MAX_CANDIDATES // 4 + 1),
    st.integers(1, 3),
    st.integers(0, 3),
    st.integers(1, 6),
)
def test_each_step_gives_what_a_search_would(steps, shortest, more, count):
    index, known = index_of([], shortest, shortest + more), []
    for newest in steps:
        expected = searched(known, newest, shortest, shortest + more, count)
        assert index.continuation(newest, count) == expected
        index.extend(newest)
        known += newest


def test_a_longer_match_beats_a_nearer_one():
    assert index_of([1, 2, 3, 70, 71, 9, 2, 3, 80, 81, 1, 2]).continuation([3], 2) == [70, 71]


def test_a_lookup_leaves_no_trace():
    index = index_of([1, 2, 3])
    assert index.continuation([7, 8, 9], 2) == []
    assert index.continuation([7, 8], 2) == []
    assert index.continuation([1, 2], 4) == [3]


def test_drafts_grow_with_the_match_and_go_round_a_loop():
    index = index_of([1, 2, 3, 1, 2, 3])
    assert index.continuation([9, 1, 2], 5) == [3]
    assert index.continuation([9, 3, 1, 2], 5) == [3, 9]
    assert index.continuation([1], 5) == [2, 3, 1, 2, 3]


def test_it_looks_back_a_bounded_way():
    index = index_of([1, 2, 3, *range(100, 100 + LOOKBACK_TOKENS - 8)])
    assert index.continuation([1, 2], 1) == [3]
    index.extend(range(50, 60))
    assert index.continuation([1, 2], 1) == []
    assert index.continuation([200, 201], 1) == [202]
