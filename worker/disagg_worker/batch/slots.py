"""What a GPU keeps for each slot of the batch, so that a step uploads only what has changed."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from disagg_worker.batch.upload import Upload
from disagg_worker.core.sequence import ScheduledSeq

_UNKNOWN = -2


class Slots:
    """Each request's block tables and newest tokens. The sampler has more state of its own."""

    def __init__(
        self, count: int, groups: int, max_blocks: int, max_drafts: int, device: torch.device
    ) -> None:
        self.count, self.max_drafts = count, max_drafts
        self.block_tables = torch.zeros(groups, count, max_blocks, dtype=torch.int32, device=device)
        # For each slot: its newest token's position, that token, and its drafts. A carried sequence
        # starts from these. Padding writes to the row `spare`, and the one after it stays zero.
        self.newest = torch.zeros(count + 2, 2 + max_drafts, dtype=torch.int32, device=device)
        self.spare = count
        self._flat_tables = self.block_tables.view(-1)
        self.forget()

    @property
    def positions(self) -> Tensor:
        return self.newest[:, 0]

    @property
    def tokens(self) -> Tensor:
        return self.newest[:, 1:]

    def update_tables(self, seqs: Iterable[ScheduledSeq], upload: Upload) -> None:
        _, _, width = self._mirror.shape
        for seq in seqs:
            # A request's tables are replaced and never changed.
            if self._tables[seq.slot] is seq.tables:
                continue
            self._tables[seq.slot] = seq.tables
            for group, table in enumerate(seq.tables):
                blocks, mirror = np.asarray(table), self._mirror[group, seq.slot, : len(table)]
                changed = np.flatnonzero(mirror != blocks)
                mirror[changed] = blocks[changed]
                start = (group * self.count + seq.slot) * width
                upload.put_at(self._flat_tables, start + changed, blocks[changed])

    def forget(self) -> None:
        """Call it when an upload may have been lost."""
        self._mirror = np.full(self.block_tables.shape, _UNKNOWN, np.int32)
        self._tables: list[Sequence[Sequence[int]] | None] = [None] * self.count
