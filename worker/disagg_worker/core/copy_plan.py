"""Which bytes of one pool go where in another. Both ends of a transfer derive the same plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from disagg_worker.core.layout import KvLayout, blocks_for
from disagg_worker.core.request import Partial

MAX_BATCH_BYTES = 64 << 20


class Region(NamedTuple):
    """Tokens [start, end) in layers [first_layer, end_layer)."""

    start: int
    end: int
    first_layer: int
    end_layer: int


class Copy(NamedTuple):
    source: int
    destination: int
    size: int


@dataclass(frozen=True, slots=True)
class CopyPlanner:
    """Tokens move in units of the smaller block, so a unit never straddles a block on either side.
    A prompt's last unit moves whole; the receiver never reads the slots past its last token."""

    source: KvLayout
    destination: KvLayout

    def __post_init__(self) -> None:
        sizes = (self.source.block_tokens, self.destination.block_tokens)
        if min(sizes) < 1 or max(sizes) % min(sizes):
            raise ValueError(f"blocks of {sizes[0]} tokens cannot be copied to ones of {sizes[1]}")

    @property
    def unit_tokens(self) -> int:
        return min(self.source.block_tokens, self.destination.block_tokens)

    def nothing_before(self, token: int) -> Region:
        """Stands for the last region, in a transfer that is to start at `token`."""
        return Region(token, token, 0, self.source.layers)

    def is_last(self, region: Region, total: int) -> bool:
        return region.end == total and region.end_layer == self.source.layers

    def next_region(
        self, last: Region, computed: int, partial: Partial, total: int
    ) -> Region | None:
        """The most that can be sent now, within MAX_BATCH_BYTES where the unit allows."""
        layers = self.source.layers
        start, end, first_layer = last.start, last.end, last.end_layer
        if first_layer == layers:
            start, first_layer = last.end, 0
            end = self._end(start, computed, total, layers)
            if end <= start:
                end = self._end(start, partial.end, total, 1)
        # The last layer waits for the step to end, since only then is it known to have worked.
        begun = min(partial.layers, layers - 1) if end <= partial.end else 0
        ready = layers if end <= computed else begun
        if end <= start or ready <= first_layer:
            return None
        fitting = MAX_BATCH_BYTES * layers // ((end - start) * self.source.token_bytes)
        return Region(start, end, first_layer, min(ready, first_layer + max(1, fitting)))

    def follows(self, last: Region, region: Region, total: int) -> bool:
        """Whether a sender that sent `last` may send `region` next."""
        if last.end_layer < self.source.layers:
            continues = region[:3] == (last.start, last.end, last.end_layer)
        else:
            continues = (region.start, region.first_layer) == (last.end, 0)
        return (
            continues
            and region.start < region.end <= total
            and (region.end == total or region.end % self.unit_tokens == 0)
            and region.first_layer < region.end_layer <= self.source.layers
        )

    def moves_whole_blocks(self, region: Region) -> bool:
        """If not, the pieces are small, and travel packed into one message."""
        all_layers = region.end_layer - region.first_layer == self.source.layers
        return all_layers and self.source.block_tokens == self.destination.block_tokens

    def plan(
        self, region: Region, source_blocks: Sequence[int], destination_blocks: Sequence[int]
    ) -> list[Copy]:
        """Each list of blocks is what `covering` picks for the region."""
        copies: list[Copy] = []
        for copy in self._pieces(region, source_blocks, destination_blocks):
            last = copies[-1] if copies else None
            if last and copy[:2] == (last.source + last.size, last.destination + last.size):
                copies[-1] = last._replace(size=last.size + copy.size)
            else:
                copies.append(copy)
        return copies

    def _end(self, start: int, available: int, total: int, layers: int) -> int:
        unit = self.unit_tokens
        whole_units = total if available == total else available - available % unit
        fitting = MAX_BATCH_BYTES * self.source.layers // (unit * self.source.token_bytes * layers)
        return min(whole_units, start + max(1, fitting) * unit)

    def _pieces(
        self, region: Region, source_blocks: Sequence[int], destination_blocks: Sequence[int]
    ) -> Iterator[Copy]:
        source, destination, unit = self.source, self.destination, self.unit_tokens
        planes = range(
            region.first_layer * source.layer_planes, region.end_layer * source.layer_planes
        )
        # Between equal blocks, a unit's planes lie side by side in both.
        run = len(planes) if source.block_tokens == destination.block_tokens else 1
        for token in range(region.start, region.end, unit):
            from_byte = _offset(source, source_blocks, region.start, token)
            to_byte = _offset(destination, destination_blocks, region.start, token)
            for plane in planes[::run]:
                yield Copy(
                    from_byte + plane * source.block_tokens * source.row_bytes,
                    to_byte + plane * destination.block_tokens * destination.row_bytes,
                    run * unit * source.row_bytes,
                )


def covering(region: Region, layout: KvLayout) -> slice:
    """The part of a block table that holds the region."""
    return slice(region.start // layout.block_tokens, blocks_for(region.end, layout.block_tokens))


def _offset(layout: KvLayout, blocks: Sequence[int], start: int, token: int) -> int:
    """Where the token lies in its block's first plane."""
    index, slot = divmod(token, layout.block_tokens)
    block = blocks[index - start // layout.block_tokens]
    return block * layout.block_bytes + slot * layout.row_bytes
