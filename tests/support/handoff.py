"""A hand-off inside one process, by the real copy plan."""

from disagg_worker.core.request import LayerProgress
from disagg_worker.kv_cache.copy_plan import CopyPlanner, covering
from disagg_worker.kv_cache.rank_mapping import RankMapping


def hand_off(source, destination, total, *, start=0, dp_size=(0, 0)):
    """Each side is (layout, block_counts, each rank's pool as an array of bytes, tables)."""
    layouts, counts, pools, tables = zip(source, destination, strict=True)
    planner = CopyPlanner(RankMapping(*layouts, dp_size[1]), start, total)
    region = planner.nothing_yet
    while not planner.is_last(region):
        region = planner.next_region(region, total, LayerProgress())
        allocated_tokens = [covering(region, *side) for side in zip(layouts, tables, strict=True)]
        for pair, copies, _ in planner.plan(region, dp_size[0], *allocated_tokens):
            froms = layouts[0].ranks[pair.source].group_offsets(counts[0])
            tos = layouts[1].ranks[pair.destination].group_offsets(counts[1])
            for group, at, to, size in copies:
                at, to = froms[group] + at, tos[group] + to
                pools[1][pair.destination][to : to + size] = pools[0][pair.source][at : at + size]
