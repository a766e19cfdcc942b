from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from disagg_api.blocks import block_hashes
from disagg_worker.kv_cache.block_pool import BlockPool
from tests.support.properties import seeded


def cache(pool, *names):
    blocks = pool.take((), len(names))
    for block, name in zip(blocks, names, strict=True):
        pool.publish(block, name)
    pool.release(blocks)
    return blocks


def test_a_released_prefix_is_found_again_up_to_its_first_difference():
    pool = BlockPool(4)
    blocks = cache(pool, b"a", b"b", b"c")
    assert pool.match([b"a", b"b", b"x", b"c"]) == blocks[:2]
    assert pool.usage == (4, 1, 3, 0)


def test_free_blocks_go_first_and_then_the_end_of_the_least_recent_prefix():
    pool = BlockPool(5)
    old, new = cache(pool, b"a", b"b"), cache(pool, b"x", b"y")
    pool.take((), 2)
    assert pool.match([b"a", b"b"]) == old[:1]
    assert pool.match([b"x", b"y"]) == new


def test_taking_a_match_never_evicts_it():
    pool = BlockPool(2)
    (first,), (second,) = cache(pool, b"a"), cache(pool, b"x")
    assert pool.take([first], 1) == [first, second]


def test_a_second_copy_of_a_block_is_freed_and_not_cached():
    pool = BlockPool(2)
    cache(pool, b"a", b"a")
    assert pool.usage == (2, 1, 1, 0)


def test_equal_tokens_after_different_prefixes_have_different_hashes():
    one, other = ([*block_hashes(b"", [first, 3], 1, looks_ahead=False)] for first in (1, 2))
    assert one[1] != other[1]


@seeded()
@given(st.lists(st.integers(0, 5) | st.text("ab", min_size=1, max_size=4), max_size=40))
def test_every_block_is_free_cached_or_held_and_keeps_its_content(actions):
    pool, holds, content = BlockPool(8), [], {}
    for action in actions:
        if isinstance(action, int):
            if holds:
                pool.release(holds.pop(action % len(holds)))
        else:
            names = [action[: end + 1].encode() for end in range(len(action))]
            matched = pool.match(names)
            if pool.cost(matched, len(names) - len(matched)) > pool.available:
                continue
            blocks = pool.take(matched, len(names) - len(matched))
            for block, name in list(zip(blocks, names, strict=True))[len(matched) :]:
                assert not any(block in hold for hold in holds)
                content[block] = name
                pool.publish(block, name)
            assert [content[block] for block in blocks] == names
            holds.append(blocks)
        assert pool.usage.held == len(Counter(block for hold in holds for block in hold))
