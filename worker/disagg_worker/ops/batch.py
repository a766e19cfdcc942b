"""A pass's chunks as the arrays that kernels on the host read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from disagg_worker.core.kv_layout import NO_BLOCK, table_of
from disagg_worker.core.sequence import ScheduledSeq


@dataclass(frozen=True, slots=True)
class InputBatch:
    """Sequences lie one after another. Those whose KV this rank holds are its own: all of them,
    except under attention data parallelism, where they may also be none."""

    tokens: NDArray[np.int32]  # [row]
    logits_indices: NDArray[np.int32]  # the rows whose logits are wanted
    hidden_indices: NDArray[np.int32]  # [row], for `recall`
    first_own_row: int
    positions: NDArray[np.int32]  # [own row], consecutive within a sequence
    row_starts: NDArray[np.int32]  # [own sequence + 1], counted from the first own row
    block_tables: NDArray[np.int32]  # [group, own sequence, block], padded with NO_BLOCK

    @classmethod
    def from_seqs(cls, seqs: Sequence[ScheduledSeq], dp_rank: int = 0) -> Self:
        tokens: list[int] = []
        logits_indices: list[int] = []
        hidden_indices: list[int] = []
        positions: list[int] = []
        own, row_starts, first_own_row = [], [0], 0
        for seq in seqs:
            rows = len(seq.tokens)
            tokens += seq.tokens
            _count(logits_indices, len(tokens) - (outputs := seq.outputs), outputs)
            _count(hidden_indices, seq.hidden_from, rows)
            if seq.dp_rank == dp_rank:
                own.append(seq)
                _count(positions, seq.start, rows)
                row_starts.append(len(positions))
            elif seq.dp_rank < dp_rank:
                first_own_row += rows
        return cls(
            tokens=np.array(tokens, np.int32),
            logits_indices=np.array(logits_indices, np.int32),
            hidden_indices=np.array(hidden_indices, np.int32),
            first_own_row=first_own_row,
            positions=np.array(positions, np.int32),
            row_starts=np.array(row_starts, np.int32),
            block_tables=_padded_tables(own, groups=len(seqs[0].tables)),
        )


def _count(numbers: list[int], first: int, count: int) -> None:
    """Nearly always of one, for which a range would take three times as long."""
    if count == 1:
        numbers.append(first)
    else:
        numbers += range(first, first + count)


def _padded_tables(seqs: Sequence[ScheduledSeq], groups: int) -> NDArray[np.int32]:
    tables = [seq.tables[group] for group in range(groups) for seq in seqs]
    width = max(map(len, tables), default=1)
    blocks, padding = table_of([]), table_of([NO_BLOCK]) * width
    for table in tables:
        blocks.extend(table)
        blocks += padding[len(table) :]
    return np.frombuffer(blocks, np.int32).reshape(groups, len(seqs), width)
