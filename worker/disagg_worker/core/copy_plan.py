"""Which bytes of one worker's pools go where in another's, and when, for one prompt.

Both ends of a transfer derive the same plan. A prompt's last unit moves whole; the receiver never
reads the rows past its last token.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from disagg_worker.core.layout import KvLayout, blocks_for
from disagg_worker.core.request import Partial
from disagg_worker.core.routes import Pair, Plane, Routes

# About the most that one rank sends or receives at once.
MAX_BATCH_BYTES = 64 << 20

Tables: TypeAlias = Sequence[Sequence[int]]


class Region(NamedTuple):
    """Tokens [start, end) in layers [first_layer, end_layer)."""

    start: int
    end: int
    first_layer: int
    end_layer: int


class Copy(NamedTuple):
    """The offsets count from the start of the group's blocks in each rank's memory."""

    group: int
    source: int
    destination: int
    size: int


class Shipment(NamedTuple):
    """What one link carries of a region. Parts of blocks are `packed` into one message."""

    pair: Pair
    copies: list[Copy]
    packed: bool

    @property
    def size_bytes(self) -> int:
        return sum(copy.size for copy in self.copies)


class CopyPlanner:
    """For tokens [start, total), of which a windowed group sends only those that it keeps."""

    def __init__(self, routes: Routes, start: int, total: int) -> None:
        self._routes, self._total = routes, total
        self._layers = routes.source.layers
        self.nothing_yet = Region(start, start, 0, self._layers)
        size = routes.destination.block_tokens
        self.first_tokens = tuple(
            max(start, retention.first_block(total, size) * size)
            for retention in routes.destination.groups
        )
        sides = (_token_bytes(routes.source), _token_bytes(routes.destination))
        self._token_bytes = [max(sizes) for sizes in zip(*sides, strict=True)]

    # ---- When ----

    def is_last(self, region: Region) -> bool:
        return region.end == self._total and region.end_layer == self._layers

    def next_region(self, last: Region, computed: int, partial: Partial) -> Region | None:
        """The most that can be sent now, within MAX_BATCH_BYTES where the unit allows."""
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
            and (region.end == self._total or region.end % self._routes.unit_tokens == 0)
            and region.first_layer < region.end_layer <= self._layers
        )

    def _end(self, start: int, available: int, most_bytes: int) -> int:
        unit = self._routes.unit_tokens
        whole_units = available if available == self._total else available - available % unit
        ends = range(start + unit, whole_units + unit, unit)
        fitting = bisect_right(ends, most_bytes, key=lambda end: self._bytes(start, end))
        return min(whole_units, start + max(1, fitting) * unit)

    def _bytes(self, start: int, end: int) -> int:
        groups = zip(self.first_tokens, self._token_bytes, strict=True)
        return sum(max(0, end - max(start, first)) * size for first, size in groups)

    # ---- What ----

    def plan(
        self, region: Region, source_owner: int, source: Tables, destination: Tables
    ) -> list[Shipment]:
        """Each side's tables are what `covering` picks for the region."""
        shipments = []
        for pair, planes in self._routes.planes[source_owner].items():
            wanted = [p for p in planes if region.first_layer <= p.layer < region.end_layer]
            copies: list[Copy] = []
            packed = False
            for group, tables in enumerate(zip(source, destination, strict=True)):
                runs = _merged(self._pieces_of_unit(wanted, group))
                sizes = self._block_bytes(pair, group)
                copies += _merged(self._pieces(region, runs, sizes, *tables))
                packed |= any((run.size, run.size) != sizes for run in runs)
            if copies:
                shipments.append(Shipment(pair, copies, packed))
        return shipments

    def _block_bytes(self, pair: Pair, group: int) -> tuple[int, int]:
        return (
            self._routes.source.ranks[pair.source].block_bytes[group],
            self._routes.destination.ranks[pair.destination].block_bytes[group],
        )

    @staticmethod
    def _pieces_of_unit(planes: Iterable[Plane], group: int) -> Iterator[Copy]:
        return (Copy(group, p.source, p.destination, p.size) for p in planes if p.group == group)

    def _pieces(
        self,
        region: Region,
        runs: Sequence[Copy],
        block_bytes: tuple[int, int],
        source: Sequence[int],
        destination: Sequence[int],
    ) -> Iterator[Copy]:
        """Runs span several planes only between equal blocks, where a unit is a whole block."""
        if not runs:
            return
        routes, group, unit = self._routes, runs[0].group, self._routes.unit_tokens
        for token in range(max(region.start, self.first_tokens[group]), region.end, unit):
            from_block, from_unit = _place(routes.source, source, region.start, token, unit)
            to_block, to_unit = _place(routes.destination, destination, region.start, token, unit)
            for run in runs:
                yield Copy(
                    group,
                    from_block * block_bytes[0] + run.source + from_unit * run.size,
                    to_block * block_bytes[1] + run.destination + to_unit * run.size,
                    run.size,
                )


def covering(region: Region, layout: KvLayout, tables: Tables) -> list[Sequence[int]]:
    """The part of each block table that holds the region."""
    size = layout.block_tokens
    return [table[region.start // size : blocks_for(region.end, size)] for table in tables]


def _token_bytes(layout: KvLayout) -> list[int]:
    """For each group, on the rank that holds most of it."""
    by_group = zip(*(rank.block_bytes for rank in layout.ranks), strict=True)
    return [blocks_for(max(sizes), layout.block_tokens) for sizes in by_group]


def _place(
    layout: KvLayout, blocks: Sequence[int], start: int, token: int, unit: int
) -> tuple[int, int]:
    """The token's block, and which of that block's units it is in."""
    index, slot = divmod(token, layout.block_tokens)
    return blocks[index - start // layout.block_tokens], slot // unit


def _merged(pieces: Iterable[Copy]) -> list[Copy]:
    copies: list[Copy] = []
    for piece in pieces:
        last = copies[-1] if copies else None
        if last and piece[1:3] == (last.source + last.size, last.destination + last.size):
            copies[-1] = last._replace(size=last.size + piece.size)
        else:
            copies.append(piece)
    return copies
