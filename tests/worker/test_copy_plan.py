import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg_worker.core.copy_plan import MAX_BATCH_BYTES, Copy, CopyPlanner, Region, covering
from disagg_worker.core.layout import KvLayout, blocks_for
from disagg_worker.core.request import Partial

BLOCKS = 12


def layout(block_tokens):
    return KvLayout(layers=3, kv_heads=2, head_dim=2, element_bytes=4, block_tokens=block_tokens)


def by_token(cells, kv, table):
    """[token, plane, dimension] of the sequence with this block table."""
    blocks = cells.reshape(BLOCKS, kv.planes, kv.block_tokens, kv.head_dim)[table]
    return blocks.transpose(0, 2, 1, 3).reshape(-1, kv.planes, kv.head_dim)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.data())
def test_unequal_block_sizes_write_each_destination_cell_exactly_once(data):
    source, destination = (layout(data.draw(st.sampled_from([2, 4, 8]))) for _ in range(2))
    total = data.draw(st.integers(1, 24))
    start = data.draw(st.sampled_from(range(0, total, destination.block_tokens)))
    theirs, ours = (
        data.draw(st.permutations(range(BLOCKS)))[: blocks_for(total, kv.block_tokens)]
        for kv in (source, destination)
    )
    planner = CopyPlanner(source, destination)
    sent_cells = np.arange(BLOCKS * source.block_bytes // 4)
    cells, writes = np.zeros((2, BLOCKS * destination.block_bytes // 4), int)

    last, computed, partial = planner.nothing_before(start), 0, Partial()
    while not planner.is_last(last, total):
        region = planner.next_region(last, computed, partial, total)
        if region is None:
            if partial.layers == source.layers or (partial.layers and data.draw(st.booleans())):
                computed, partial = partial.end, Partial()
            else:
                end = partial.end or data.draw(st.integers(computed + 1, total))
                partial = Partial(end, partial.layers + 1)
            continue
        assert planner.follows(last, region, total)
        assert not planner.follows(region, region, total)
        assert region.end <= computed or (
            region.end <= partial.end and region.end_layer <= partial.layers
        )
        tables = theirs[covering(region, source)], ours[covering(region, destination)]
        for at, to, size in planner.plan(region, *tables):
            cells[to // 4 : (to + size) // 4] = sent_cells[at // 4 : (at + size) // 4]
            writes[to // 4 : (to + size) // 4] += 1
        last = region

    arrived = by_token(cells, destination, ours)[start:total]
    assert (arrived == by_token(sent_cells, source, theirs)[start:total]).all()
    ours_written = by_token(writes, destination, ours)
    assert (ours_written[start:total] == 1).all()
    assert ours_written[start:].sum() == writes.sum()


def test_blocks_that_are_neighbours_on_both_sides_move_as_one_message():
    kv = layout(4)
    size = kv.block_bytes
    assert CopyPlanner(kv, kv).plan(Region(0, 15, 0, 3), [2, 3, 4, 5], [6, 7, 8, 0]) == [
        Copy(2 * size, 6 * size, 3 * size),
        Copy(5 * size, 0, size),
    ]


def test_a_long_cached_prefix_goes_in_bounded_batches():
    kv = layout(4)
    planner = CopyPlanner(kv, kv)
    end = planner.next_region(planner.nothing_before(0), 10**7, Partial(), 10**7).end
    assert MAX_BATCH_BYTES - kv.block_bytes < end * kv.token_bytes <= MAX_BATCH_BYTES


def test_a_running_step_s_finished_layers_are_sent_before_it_ends():
    planner = CopyPlanner(layout(4), layout(4))
    first = planner.next_region(planner.nothing_before(0), 0, Partial(10, 2), 10)
    assert first == Region(0, 10, 0, 2)
    assert planner.next_region(first, 0, Partial(10, 3), 10) is None
    assert planner.next_region(first, 10, Partial(), 10) == Region(0, 10, 2, 3)


@pytest.mark.parametrize("block_tokens", [0, 6])
def test_a_pair_that_cannot_be_planned_is_refused(block_tokens):
    with pytest.raises(ValueError, match="cannot be copied"):
        CopyPlanner(layout(4), layout(block_tokens))
