"""A rank's model and KV pool on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.sequence import ForwardMode, ScheduledSeq
from disagg_worker.executor.kv_pool import reserve_on_host, view_caches
from disagg_worker.loader.load_model import RankModel
from disagg_worker.loader.sizing import Sizing
from disagg_worker.sampling.gumbel import Floats
from disagg_worker.utils.device_failures import device_failures


class CPUModelRunner:
    """One thread at a time may run it. Others may use the blocks that the pass does not."""

    def __init__(self, settings: RuntimeSettings, sizing: Sizing, model: RankModel) -> None:
        self.sizing, self.model = sizing, model
        memory = reserve_on_host(sizing.pool_bytes)
        self.pool_bytes = memoryview(memory)
        pool = torch.frombuffer(memory, dtype=torch.uint8)
        caches = view_caches(pool, sizing.layout.ranks[sizing.rank], sizing.block_counts)
        self._forwards = [
            model.ops.backend.compile(
                partial(model.forward, caches, ForwardMode(mode)),
                max_tokens=settings.max_batch_tokens,
                max_outputs=sizing.max_outputs,
            )
            for mode in range(1 + len(model.drafter))
        ]

    def forward(self, mode: ForwardMode, seqs: Sequence[ScheduledSeq]) -> Floats:
        """Returns the outputs' logits, which are valid until the next call."""
        if not seqs or mode >= len(self._forwards):
            return np.empty((0, self.sizing.architecture.vocab_size), np.float32)
        with device_failures():
            batch = InputBatch.from_seqs(seqs, self.model.shard.dp_rank)
            return self._forwards[mode](batch).numpy()

    def write_weights(self, writes: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Copies values to places that no step in flight reads. Any thread may call it."""
        for place, values in writes:
            place.copy_(values)

    def follow(self, mode: ForwardMode, seqs: Sequence[ScheduledSeq]) -> Callable[[], None] | None:
        """Runs a follower's part. There is nothing left to wait for."""
        self.forward(mode, seqs)
        return None
