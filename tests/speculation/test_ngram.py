"""The n-gram index against a search of the whole history."""

from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg_api.spec.speculation import Ngram
from disagg_worker.spec_decode import ngram
from disagg_worker.spec_decode.ngram import EDIT_TOKENS, LOOKBACK_TOKENS, MAX_CANDIDATES, NgramIndex
from tests.support.properties import seeded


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


@seeded(150)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), max_size=MAX_CANDIDATES // 4 + 1),
    st.integers(1, 3),
    st.integers(0, 3),
    st.integers(1, 6),
)
def test_but_for_edits_each_step_gives_what_a_search_would(steps, shortest, more, count):
    index, known = index_of([], shortest, shortest + more), []
    for newest in steps:
        expected = searched(known, newest, shortest, shortest + more, count)
        with patch.object(ngram, "EDIT_TOKENS", 0):
            assert index.continuation(newest, count) == expected
        index.extend(newest)
        known += newest


def test_a_longer_match_beats_a_nearer_one():
    assert index_of([1, 2, 3, 70, 71, 9, 2, 3, 80, 81, 1, 2]).continuation([3], 2) == [70, 71]


@pytest.mark.parametrize(
    ("edit", "drafts"),
    [
        pytest.param([99, 16], [17, 18], id="replaced"),
        pytest.param([98, 99, 15], [16, 17], id="inserted"),
        pytest.param([19], [20, 21], id="deleted"),
        pytest.param([99, 16, 17], [*range(18, 26)], id="and goes on"),
        pytest.param([99], [], id="not back yet"),
        pytest.param([15 + EDIT_TOKENS], [], id="too much deleted"),
        pytest.param([*range(90, 90 + EDIT_TOKENS), 15], [], id="too much inserted"),
    ],
)
def test_a_copy_is_taken_up_again_one_token_after_an_edit(edit, drafts):
    text = [*range(10, 40), *range(10, 15), *edit]
    for newest in (1, 3):
        assert index_of(text[:-newest]).continuation(text[-newest:], 8) == drafts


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
