"""A pass's chunks as the arrays that kernels on the host read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from disagg_worker.core.layout import NO_BLOCK
from disagg_worker.core.plan import Chunk


@dataclass(frozen=True, slots=True)
class Batch:
    """Sequences lie one after another. Those whose KV this rank holds are its own: all of them,
    except under attention data parallelism, where they may also be none."""

    tokens: NDArray[np.int32]  # [row]
    output_rows: NDArray[np.int32]  # the rows whose logits are wanted
    feature_rows: NDArray[np.int32]  # [row], for `recall`
    first_own_row: int
    positions: NDArray[np.int32]  # [own row], consecutive within a sequence
    row_starts: NDArray[np.int32]  # [own sequence + 1], counted from the first own row
    block_tables: NDArray[np.int32]  # [group, own sequence, block], padded with NO_BLOCK

    @classmethod
    def from_chunks(cls, chunks: Sequence[Chunk], owner: int = 0) -> Self:
        tokens: list[int] = []
        output_rows: list[int] = []
        feature_rows: list[int] = []
        for chunk in chunks:
            tokens += chunk.tokens
            output_rows += range(len(tokens) - chunk.outputs, len(tokens))
            feature_rows += range(chunk.features_from, chunk.features_from + len(chunk.tokens))
        own = [chunk for chunk in chunks if chunk.owner == owner]
        positions: list[int] = []
        row_starts = [0]
        width = max((len(table) for chunk in own for table in chunk.tables), default=1)
        tables = np.full((len(chunks[0].tables), len(own), width), NO_BLOCK, np.int32)
        for sequence, chunk in enumerate(own):
            positions += range(chunk.start, chunk.end)
            row_starts.append(len(positions))
            for group, table in enumerate(chunk.tables):
                tables[group, sequence, : len(table)] = table
        return cls(
            tokens=np.array(tokens, np.int32),
            output_rows=np.array(output_rows, np.int32),
            feature_rows=np.array(feature_rows, np.int32),
            first_own_row=sum(len(chunk.tokens) for chunk in chunks if chunk.owner < owner),
            positions=np.array(positions, np.int32),
            row_starts=np.array(row_starts, np.int32),
            block_tables=tables,
        )
