"""A rank's programs and KV pool on the host, where a pass has run by the time `launch` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from disagg_worker.config import RuntimeSettings
from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.executor.failures import device_failures
from disagg_worker.executor.interface import ALL_ROWS, ForwardMode, OnLayers
from disagg_worker.executor.kv_pool import reserve_on_host, view_caches
from disagg_worker.loader.identity import ModelIdentity
from disagg_worker.loader.load_model import Bound, RankModel
from disagg_worker.loader.sizing import Sizing
from disagg_worker.ops.batch import InputBatch
from disagg_worker.ops.interface import Forward
from disagg_worker.sampling.gumbel import sample_rows


@dataclass(frozen=True, slots=True)
class CPUOutput:
    seqs: Sequence[ScheduledSeq]
    rows: NDArray[np.float32]

    def tokens(self) -> list[int | None]:
        if not self.rows.shape[1]:
            return [None] * len(self.rows)  # Only the first stage has logits.
        return sample_rows(self.rows, self.seqs)

    def logits(self, rows: slice = ALL_ROWS) -> NDArray[np.float32]:
        return self.rows[rows]


@dataclass(frozen=True, kw_only=True, eq=False)
class CPUModelRunner:
    """One thread at a time may run it. Others may use the blocks that the pass does not."""

    forwards: Mapping[ForwardMode, Forward]
    dp_rank: int
    layout: KvLayout
    block_counts: tuple[int, ...]
    pool_bytes: memoryview
    max_seq_len: int
    max_outputs: int
    vocab_size: int
    identity: ModelIdentity
    device: str
    kernels_name: str
    asynchronous: bool = False

    @classmethod
    def build(cls, settings: RuntimeSettings, sizing: Sizing, programs: RankModel) -> Self:
        kernels, memory = programs.kernels, reserve_on_host(sizing.pool_bytes)
        pool = torch.frombuffer(memory, dtype=torch.uint8)
        caches = view_caches(pool, sizing.layout.ranks[sizing.rank], sizing.block_counts)
        compiled = partial(
            kernels.compile, max_rows=settings.max_batch_tokens, max_outputs=sizing.max_outputs
        )
        return cls(
            forwards={
                mode: compiled(partial(_unwatched, forward))
                for mode, forward in programs.bind(caches).items()
            },
            dp_rank=settings.shard.dp_rank,
            layout=sizing.layout,
            block_counts=sizing.block_counts,
            pool_bytes=memoryview(memory),
            max_seq_len=sizing.max_seq_len,
            max_outputs=sizing.max_outputs,
            vocab_size=sizing.architecture.vocab_size,
            identity=programs.identity,
            device=str(kernels.device),
            kernels_name=kernels.name,
        )

    def launch(
        self, mode: ForwardMode, seqs: Sequence[ScheduledSeq], on_layers: OnLayers | None = None
    ) -> CPUOutput:
        """It never calls `on_layers`: the host has no idle copy engine to start a transfer on."""
        if not seqs or mode not in self.forwards:
            return CPUOutput((), np.empty((0, self.vocab_size), np.float32))
        with device_failures():
            logits = self.forwards[mode](InputBatch.from_seqs(seqs, self.dp_rank))
        return CPUOutput(seqs, logits.numpy())


def _unwatched(forward: Bound, batch: InputBatch) -> torch.Tensor:
    return forward(batch, lambda layers: None)
