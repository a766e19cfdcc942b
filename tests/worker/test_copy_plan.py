import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import NO_BLOCK, AttentionWindow, CacheSpec, KvLayout
from disagg_worker.core.request import LayerProgress
from disagg_worker.core.topology import Topology
from disagg_worker.kv_cache.copy_plan import MAX_BATCH_BYTES, CopyPlanner, Region, covering
from disagg_worker.kv_cache.rank_mapping import RankMapping, RankPair
from tests.support.properties import seeded

BLOCKS = 12
DENSE = tuple(CacheSpec(layer=layer, heads=2, width=2) for layer in range(3))
LATENT = tuple(CacheSpec(layer=layer, parts=1, width=3) for layer in range(3))
MIXED = (
    CacheSpec(layer=0, heads=4, width=2, attention_window=AttentionWindow(5)),
    CacheSpec(layer=0, name="compressed", parts=1, width=3, tokens_per_row=2),
    CacheSpec(layer=1, heads=2, width=1, attention_window=AttentionWindow(8, chunked=True)),
    CacheSpec(layer=2, heads=4, width=2),
    CacheSpec(layer=3, parts=1, width=3),  # A drafter's.
)
WINDOWED = tuple(
    CacheSpec(layer=layer, width=1, attention_window=AttentionWindow(3)) for layer in range(3)
)


def layout(block_tokens, caches=DENSE, **topology):
    return KvLayout(caches, 3, "float32", block_tokens, Topology(**topology))


def planner_for(source, destination, total):
    return CopyPlanner(RankMapping(source, destination, 0), 0, total)


class Side:
    """A worker's memory as numbered cells, by rank and group, and one sequence's place in it."""

    def __init__(self, data, caches, total):
        self.layout = kv = layout(
            data.draw(st.sampled_from([2, 4, 8])),
            caches,
            tensor=data.draw(st.sampled_from([1, 2, 4])),
            pipeline=data.draw(st.integers(1, 3)),
            attention_data=data.draw(st.booleans()),
        )
        self.dp_rank = data.draw(st.integers(0, kv.topology.dp_size - 1))
        blocks = ceil_div(total, kv.block_tokens)
        self.tables = [data.draw(st.permutations(range(BLOCKS)))[:blocks] for _ in kv.groups]
        self.cells, self.writes = (
            [[np.zeros(BLOCKS * size // 4, int) for size in rank.block_bytes] for rank in kv.ranks]
            for _ in range(2)
        )

    def forget_before(self, first_tokens):
        for table, first in zip(self.tables, first_tokens, strict=True):
            gone = first // self.layout.block_tokens
            table[:gone] = [NO_BLOCK] * gone

    def rows(self, memory, first_tokens, total):
        """Each row of each cache that the sequence holds, and the numbers that name its cells."""
        size = self.layout.block_tokens
        for shard in self.layout.topology.shards_of(self.dp_rank):
            for slot in self.layout.ranks[shard.rank].caches:
                spec, at = slot.spec, slot.offset // 4
                blocks = memory[shard.rank][slot.group].reshape(BLOCKS, -1)
                shape = (spec.parts, len(slot.heads), slot.rows, spec.width)
                part, head, column = np.ix_(range(spec.parts), slot.heads, range(spec.width))
                cache = self.layout.caches.index(spec)
                for token in range(first_tokens[slot.group], total, spec.tokens_per_row):
                    block = blocks[self.tables[slot.group][token // size]]
                    rows = block[at : at + slot.size_bytes // 4].reshape(shape)
                    name = 1 + (((cache * 100 + token) * 10 + part) * 10 + head) * 10 + column
                    yield rows[:, :, token % size // spec.tokens_per_row], name


def regions(data, planner, layers, total):
    """As a sender would announce them, while steps and their layers end at random."""
    last, computed, partial = planner.nothing_yet, 0, LayerProgress()
    while not planner.is_last(last):
        region = planner.next_region(last, computed, partial)
        if region is None:
            if partial.layers == layers or (partial.layers and data.draw(st.booleans())):
                computed, partial = partial.end, LayerProgress()
            else:
                end = partial.end or data.draw(st.integers(computed + 1, total))
                partial = LayerProgress(end, partial.layers + 1)
            continue
        assert planner.follows(last, region)
        assert not planner.follows(region, region)
        assert region.end <= computed or (
            region.end <= partial.end and region.end_layer <= partial.layers
        )
        yield (last := region)


@seeded(150)
@given(st.data(), st.sampled_from([DENSE, LATENT, MIXED, WINDOWED]), st.integers(1, 24))
def test_any_two_layouts_write_each_wanted_cell_once_and_no_other(data, caches, total):
    source, destination = Side(data, caches, total), Side(data, caches, total)
    size = destination.layout.block_tokens
    start = data.draw(st.sampled_from(range(0, total, size)))
    mapping = RankMapping(source.layout, destination.layout, destination.dp_rank)
    planner = CopyPlanner(mapping, start, total)
    firsts = [max(start, g.first_block(total, size) * size) for g in destination.layout.groups]
    for side in (source, destination):
        side.forget_before(firsts)
    for row, name in source.rows(source.cells, firsts, total):
        row[:] = name

    for region in regions(data, planner, source.layout.layers, total):
        tables = [covering(region, side.layout, side.tables) for side in (source, destination)]
        for pair, copies, _ in planner.plan(region, source.dp_rank, *tables):
            assert pair in mapping.pairs
            for group, *places in copies:
                at, to, cells = (place // 4 for place in places)
                assert min(at, to) >= 0
                sent = source.cells[pair.source][group][at : at + cells]
                destination.cells[pair.destination][group][to : to + cells] = sent
                destination.writes[pair.destination][group][to : to + cells] += 1

    for row, name in destination.rows(destination.cells, firsts, total):
        assert (row == name).all()
    whole_units = ceil_div(total, mapping.unit_tokens) * mapping.unit_tokens
    for writes, _ in destination.rows(destination.writes, firsts, whole_units):
        assert (writes == 1).all()
        writes[:] = 0
    assert not any(group.any() for rank in destination.writes for group in rank)


def test_blocks_that_are_neighbours_on_both_sides_move_as_one_message():
    kv = layout(4)
    (size,) = kv.ranks[0].block_bytes
    plan = planner_for(kv, kv, 15).plan(Region(0, 15, 0, 3), 0, [[2, 3, 4, 5]], [[6, 7, 8, 0]])
    ((pair, copies, packed),) = plan
    assert (pair, packed) == (RankPair(0, 0), False)
    assert copies.tolist() == [[0, 2 * size, 6 * size, 3 * size], [0, 5 * size, 0, size]]


@pytest.mark.parametrize("caches", [DENSE, LATENT])
def test_equal_groups_send_whole_blocks_rank_to_rank(caches):
    kv = layout(4, caches, tensor=4)
    plan = planner_for(kv, kv, 4).plan(Region(0, 4, 0, 3), 0, [[1]], [[2]])
    assert [(batch.pair, batch.packed) for batch in plan] == [
        ((rank, rank), False) for rank in range(4)
    ]


def test_an_mla_latent_goes_once_to_the_one_rank_that_owns_the_request():
    mapping = RankMapping(
        layout(4, LATENT, tensor=4), layout(4, LATENT, tensor=2, attention_data=True), 1
    )
    assert mapping.pairs == [(1, 1)]


def test_a_long_cached_prefix_goes_in_bounded_batches():
    kv = layout(4)
    (size,) = kv.ranks[0].block_bytes
    planner = planner_for(kv, kv, 10**7)
    end = planner.next_region(planner.nothing_yet, 10**7, LayerProgress()).end
    assert MAX_BATCH_BYTES - size < end // 4 * size <= MAX_BATCH_BYTES


def test_a_window_costs_the_same_however_long_the_prompt_is():
    kv, total = layout(4, WINDOWED), 10**7
    planner = planner_for(kv, kv, total)
    region = planner.next_region(planner.nothing_yet, total, LayerProgress())
    assert planner.is_last(region)
    (batch,) = planner.plan(region, 0, [range(total // 4)], [range(total // 4)])
    assert batch.size_bytes == kv.ranks[0].block_bytes[0]


def test_a_running_step_s_finished_layers_are_sent_before_it_ends():
    planner = planner_for(layout(4), layout(4), 10)
    first = planner.next_region(planner.nothing_yet, 0, LayerProgress(10, 2))
    assert first == Region(0, 10, 0, 2)
    assert planner.next_region(first, 0, LayerProgress(10, 3)) is None
    assert planner.next_region(first, 10, LayerProgress()) == Region(0, 10, 2, 3)


@pytest.mark.parametrize(
    ("destination", "dp_rank", "reason"),
    [
        (layout(0, MIXED), 0, "cannot be copied"),
        (layout(6, MIXED), 0, "cannot be copied"),
        (layout(1, MIXED), 0, "cannot hold rows"),
        (layout(4, MIXED, tensor=2), 1, "no pool 1"),
    ],
)
def test_a_pair_that_cannot_be_planned_is_refused(destination, dp_rank, reason):
    with pytest.raises(ValueError, match=reason):
        RankMapping(layout(4, MIXED), destination, dp_rank)
