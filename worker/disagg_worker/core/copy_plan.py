"""Which bytes of one pool go where in another. Both ends of a transfer derive the same plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from disagg_worker.core.layout import KvLayout, blocks_for

MAX_BATCH_BYTES = 64 << 20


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

    @property
    def moves_whole_blocks(self) -> bool:
        return self.source.block_tokens == self.destination.block_tokens

    @property
    def batch_tokens(self) -> int:
        """The most that one announcement may cover."""
        units = MAX_BATCH_BYTES // (self.unit_tokens * self.source.token_bytes)
        return max(1, units) * self.unit_tokens

    def next_end(self, sent: int, computed: int, total: int) -> int:
        """Where the next batch ends; `sent` if there is nothing to send yet."""
        complete = total if computed == total else computed - computed % self.unit_tokens
        return max(sent, min(complete, sent + self.batch_tokens))

    def plan(
        self, start: int, end: int, source_blocks: Sequence[int], destination_blocks: Sequence[int]
    ) -> list[Copy]:
        """Each list of blocks is what `covering` picks for these tokens."""
        copies: list[Copy] = []
        for copy in self._pieces(start, end, source_blocks, destination_blocks):
            last = copies[-1] if copies else None
            if last and copy[:2] == (last.source + last.size, last.destination + last.size):
                copies[-1] = last._replace(size=last.size + copy.size)
            else:
                copies.append(copy)
        return copies

    def _pieces(
        self, start: int, end: int, source_blocks: Sequence[int], destination_blocks: Sequence[int]
    ) -> Iterator[Copy]:
        source, destination, unit = self.source, self.destination, self.unit_tokens
        for token in range(start, end, unit):
            from_byte = _offset(source, source_blocks, start, token)
            to_byte = _offset(destination, destination_blocks, start, token)
            if self.moves_whole_blocks:
                yield Copy(from_byte, to_byte, source.block_bytes)
                continue
            for plane in range(source.planes):
                yield Copy(
                    from_byte + plane * source.block_tokens * source.row_bytes,
                    to_byte + plane * destination.block_tokens * destination.row_bytes,
                    unit * source.row_bytes,
                )


def covering(start: int, end: int, block_tokens: int) -> slice:
    """The part of a block table that holds tokens [start, end)."""
    return slice(start // block_tokens, blocks_for(end, block_tokens))


def _offset(layout: KvLayout, blocks: Sequence[int], start: int, token: int) -> int:
    """Where the token lies in its block's first plane."""
    index, slot = divmod(token, layout.block_tokens)
    block = blocks[index - start // layout.block_tokens]
    return block * layout.block_bytes + slot * layout.row_bytes
