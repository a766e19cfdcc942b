"""The copy plan: which bytes of a prompt's KV go where in the peer's pool, and when.

Both ends of a transfer derive the same plan. Tokens move in units of the smaller block size. A
prompt's last unit moves whole, and the receiver never reads past its last token.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.core.request import LayerProgress
from disagg_worker.kv_cache.offload import SwapOp
from disagg_worker.kv_cache.rank_mapping import HeadSlice, RankMapping, RankPair

# About the most that one rank sends or receives at once.
MAX_BATCH_BYTES = 64 << 20

Tables: TypeAlias = Sequence[Sequence[int]]
# A row for each copy. Offsets count from the start of the group's blocks in each rank's memory.
# It is an array because workers that shard heads differently need a million for a long prompt.
Copies: TypeAlias = NDArray[np.int64]
_COLUMNS = 4
GROUP, SOURCE, DESTINATION, SIZE = range(_COLUMNS)


class Region(NamedTuple):
    """Tokens [start, end) in layers [first_layer, end_layer)."""

    start: int
    end: int
    first_layer: int
    end_layer: int


class _Units(NamedTuple):
    """The block of each unit of tokens on one side, and the unit's index within that block."""

    blocks: NDArray[np.int64]
    places: NDArray[np.int64]

    def part(self, which: slice) -> "_Units":
        return _Units(self.blocks[which], self.places[which])


_Sides: TypeAlias = tuple[_Units, _Units]


class TransferBatch(NamedTuple):
    """The copies that one link carries for a region. Partial blocks are `packed` in one message."""

    pair: RankPair
    copies: Copies
    packed: bool

    @property
    def size_bytes(self) -> int:
        return int(self.copies[:, SIZE].sum())


class CopyPlanner:
    """Plans tokens [start, total). A sliding-window group sends only the tokens in its window."""

    def __init__(self, mapping: RankMapping, start: int, total: int) -> None:
        self._mapping, self._total = mapping, total
        self._layers = mapping.source.layers
        self.nothing_yet = Region(start, start, 0, self._layers)
        size = mapping.destination.block_tokens
        self.first_tokens = tuple(
            max(start, attention_window.first_block(total, size) * size)
            for attention_window in mapping.destination.groups
        )
        sides = (_token_bytes(mapping.source), _token_bytes(mapping.destination))
        self._token_bytes = [max(sizes) for sizes in zip(*sides, strict=True)]

    # ---- Regions: what is ready to send ----

    def is_last(self, region: Region) -> bool:
        return region.end == self._total and region.end_layer == self._layers

    def next_region(self, last: Region, computed: int, partial: LayerProgress) -> Region | None:
        """Returns the largest computed region after `last`, up to about MAX_BATCH_BYTES."""
        layers = self._layers
        start, end, first_layer = last.start, last.end, last.end_layer
        if first_layer == layers:
            start, first_layer = last.end, 0
            end = self._end(start, computed, MAX_BATCH_BYTES)
            if end <= start:
                end = self._end(start, partial.end, MAX_BATCH_BYTES * layers)
        # The last layer waits for the step to end, since only then is it known to have worked.
        begun = min(partial.layers, layers - 1) if end <= partial.end else 0
        ready = layers if end <= computed else begun
        if end <= start or ready <= first_layer:
            return None
        fitting = MAX_BATCH_BYTES * layers // max(1, self._bytes(start, end))
        return Region(start, end, first_layer, min(ready, first_layer + max(1, fitting)))

    def follows(self, last: Region, region: Region) -> bool:
        """Whether a sender that sent `last` may send `region` next."""
        if last.end_layer < self._layers:
            continues = region[:3] == (last.start, last.end, last.end_layer)
        else:
            continues = (region.start, region.first_layer) == (last.end, 0)
        return (
            continues
            and region.start < region.end <= self._total
            and (region.end == self._total or region.end % self._mapping.unit_tokens == 0)
            and region.first_layer < region.end_layer <= self._layers
        )

    def _end(self, start: int, available: int, most_bytes: int) -> int:
        unit = self._mapping.unit_tokens
        whole_units = available if available == self._total else available - available % unit
        ends = range(start + unit, whole_units + unit, unit)
        fitting = bisect_right(ends, most_bytes, key=lambda end: self._bytes(start, end))
        return min(whole_units, start + max(1, fitting) * unit)

    def _bytes(self, start: int, end: int) -> int:
        groups = zip(self.first_tokens, self._token_bytes, strict=True)
        return sum(max(0, end - max(start, first)) * size for first, size in groups)

    # ---- Copies: a region's byte ranges ----

    def plan(
        self, region: Region, source_dp_rank: int, source: Tables, destination: Tables
    ) -> list[TransferBatch]:
        """Returns a batch for each link. Both block tables must be sliced by `covering`."""
        mapping, batches = self._mapping, []
        units = [
            (
                self._units(mapping.source, ours, region, first),
                self._units(mapping.destination, theirs, region, first),
            )
            for first, ours, theirs in zip(self.first_tokens, source, destination, strict=True)
        ]
        for pair, slices in mapping.slices[source_dp_rank].items():
            wanted = [p for p in slices if region.first_layer <= p.layer < region.end_layer]
            copies, packed = [], False
            for group, sides in enumerate(units):
                own = [p for p in wanted if p.group == group]
                sizes = self._block_bytes(pair, group)
                for sent, of_units in self._pieces(region, group, own, sides):
                    # Head slices merge only between equal block sizes, where a unit is a block.
                    runs = _merged([(group, p.source, p.destination, p.size) for p in sent])
                    copies.append(_merged(_repeated(runs, of_units, sizes)))
                    packed |= any((size, size) != sizes for size in runs[:, SIZE].tolist())
            if any(map(len, copies)):
                batches.append(TransferBatch(pair, np.concatenate(copies), packed))
        return batches

    def _pieces(
        self, region: Region, group: int, slices: list[HeadSlice], sides: _Sides
    ) -> list[tuple[list[HeadSlice], _Sides]]:
        """Pairs slices with the units that have them. A partial block has no recurrent state."""
        mapping = self._mapping
        if not (mapping.source.groups[group].recurrent and region.end % mapping.unit_tokens):
            return [(slices, sides)]
        full, last = (
            (sides[0].part(part), sides[1].part(part)) for part in (slice(-1), slice(-1, None))
        )
        return [(slices, full), ([each for each in slices if not each.is_state], last)]

    def _block_bytes(self, pair: RankPair, group: int) -> tuple[int, int]:
        return (
            self._mapping.source.ranks[pair.source].block_bytes[group],
            self._mapping.destination.ranks[pair.destination].block_bytes[group],
        )

    def _units(self, layout: KvLayout, table: Sequence[int], region: Region, first: int) -> _Units:
        size, unit, start = layout.block_tokens, self._mapping.unit_tokens, max(region.start, first)
        blocks = np.array(table[start // size - region.start // size :], np.int64)
        indexes, slots = np.divmod(np.arange(start, region.end, unit), size)
        return _Units(blocks[indexes - start // size], slots // unit)


def covering(region: Region, layout: KvLayout, tables: Tables) -> list[Sequence[int]]:
    """Slices each block table to the blocks that hold the region."""
    size = layout.block_tokens
    return [table[region.start // size : ceil_div(region.end, size)] for table in tables]


def copies_of(swap: SwapOp, block_bytes: int) -> Copies:
    """Returns a swap's copies. The pool and the offload pool have the same block layout."""
    ends = (swap.blocks, swap.slots) if swap.to_host else (swap.slots, swap.blocks)
    places = np.zeros(len(swap.blocks), np.int64)
    source, destination = (_Units(np.array(blocks, np.int64), places) for blocks in ends)
    block = np.array([(swap.group, 0, 0, block_bytes)], np.int64)
    return _merged(_repeated(block, (source, destination), (block_bytes, block_bytes)))


def _token_bytes(layout: KvLayout) -> list[int]:
    """Returns each group's bytes per token, on the rank that holds the most."""
    by_group = zip(*(rank.block_bytes for rank in layout.ranks), strict=True)
    return [ceil_div(max(sizes), layout.block_tokens) for sizes in by_group]


def _repeated(runs: Copies, sides: _Sides, block_bytes: tuple[int, int]) -> Copies:
    """Repeats one unit's copies for every unit, at that unit's block and offset."""
    copies = runs[None].repeat(len(sides[0].blocks), 0)
    for column, units, size in zip((SOURCE, DESTINATION), sides, block_bytes, strict=True):
        copies[:, :, column] += units.blocks[:, None] * size + units.places[:, None] * runs[:, SIZE]
    return copies.reshape(-1, _COLUMNS)


def _merged(pieces: ArrayLike) -> Copies:
    """Coalesces copies that are contiguous in both source and destination."""
    copies = np.asarray(pieces, np.int64).reshape(-1, _COLUMNS)
    if len(copies) < 2:
        return copies
    apart = copies[1:, SOURCE] != copies[:-1, SOURCE] + copies[:-1, SIZE]
    apart |= copies[1:, DESTINATION] != copies[:-1, DESTINATION] + copies[:-1, SIZE]
    if apart.all():
        return copies
    firsts = np.append(0, apart.nonzero()[0] + 1)
    merged: Copies = copies[firsts]
    merged[:, SIZE] = np.add.reduceat(copies[:, SIZE], firsts)
    return merged
