"""The `triton` back end: cuBLAS multiplies by plain weights, and Triton kernels do the rest.

Activations have the weights' dtype. No operation waits for the device, and a batch chooses at most
between two tilings of a kernel. With TRITON_INTERPRET=1 the same kernels run, slowly, on the CPU.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.ops.batch import InputBatch
from disagg_worker.ops.interface import Forward, require
from disagg_worker.ops.triton import copies, sampler
from disagg_worker.ops.triton.attention_operations import AttentionOperations
from disagg_worker.ops.triton.batch import NONE, BatchCapacity, BatchWriter, DeviceBatch
from disagg_worker.ops.triton.compressed import TritonCompressed
from disagg_worker.ops.triton.matrix_operations import MatrixOperations
from disagg_worker.ops.triton.row_operations import RowOperations

# About as many heads of one row as a decode program takes.
_HEADS_PER_TILE = 32


class TritonKernels(RowOperations, MatrixOperations, AttentionOperations):
    name = "triton"

    @cached_property
    def compressed(self) -> TritonCompressed:
        return TritonCompressed(self)

    def shares(self, heads: int, kv_heads: int) -> tuple[int, int]:
        """Those that give each multiprocessor three programs of decode, or two of prefill."""
        multiprocessors, tiles = self.card.multiprocessors, max(kv_heads, heads // _HEADS_PER_TILE)
        return max(3 * multiprocessors // tiles, 2), max(2 * multiprocessors // heads, 2)

    def fitted(
        self, seqs: Sequence[ScheduledSeq], *, heads: int = 32, kv_heads: int = 8, dp_rank: int = 0
    ) -> BatchCapacity:
        """The least capacity that holds `seqs`. The heads bear on speed alone."""
        own = [seq for seq in seqs if seq.dp_rank == dp_rank]
        decode_shares, prefill_shares = self.shares(heads, kv_heads)
        return BatchCapacity(
            rows=sum(len(seq.tokens) for seq in seqs),
            own_rows=max(sum(len(seq.tokens) for seq in own), 1),
            outputs=max(sum(seq.outputs for seq in seqs), 1),
            sequences=max(len(own), 1),
            groups=len(seqs[0].tables),
            list_entries=sum(sum(map(len, (*c.tables, c.banned_tokens))) for c in seqs) + 1,
            decode_rows=1,
            decode_shares=decode_shares,
            prefill_shares=prefill_shares if any(len(seq.tokens) > 1 for seq in own) else 0,
        )

    def upload(
        self,
        capacity: BatchCapacity,
        seqs: Sequence[ScheduledSeq],
        *,
        dp_rank: int = 0,
        carriable: Sequence[int] = (),
    ) -> DeviceBatch:
        """A batch in buffers of its own. A runner that keeps its buffers uses `BatchWriter`."""
        buffer = torch.empty(capacity.buffer_bytes, dtype=torch.uint8)
        BatchWriter(capacity, buffer, dp_rank).write(seqs, carriable)
        sampled = torch.full((capacity.outputs,), NONE, dtype=torch.int32, device=self.device)
        return DeviceBatch.over(capacity, buffer.to(self.device), sampled)

    def compile(self, forward: Forward, *, max_rows: int, max_outputs: int) -> Forward:
        """The plain way to run: it waits for the device, and gives float32 logits on the host."""

        def run(batch: InputBatch) -> Tensor:
            seqs, outputs = _chunks(batch), len(batch.logits_indices)
            capacity = replace(self.fitted(seqs), outputs=max(outputs, 1))
            uploaded = self.upload(capacity, seqs)
            uploaded.logits_indices[:outputs] = torch.from_numpy(batch.logits_indices)
            uploaded.hidden_indices[:] = torch.from_numpy(batch.hidden_indices)
            return forward(cast(InputBatch, uploaded))[:outputs].to("cpu", torch.float32)

        return run

    def sample(self, logits: Tensor, batch: DeviceBatch) -> None:
        """Writes each output's token, or NONE, to `batch.sampled`. Overwrites banned logits."""
        self.check_dtype("model.dtype", logits.dtype)
        require(len(logits) == batch.capacity.outputs, "each output needs a row of logits")
        if logits.shape[1] > sampler.MAX_VOCAB:
            raise ConfigError(
                f"model.name: the triton kernels sample from at most {sampler.MAX_VOCAB} tokens, "
                f"and the model has {logits.shape[1]}; use another model"
            )
        sampler.sample(logits.contiguous(), batch)

    def gather(self, pool: Tensor, spans: copies.Spans, packed: Tensor) -> None:
        """Copies the pool's (offset, size) byte spans, end to end, to the start of `packed`."""
        copies.copy_spans(pool, spans, packed, to_pool=False)

    def scatter(self, pool: Tensor, spans: copies.Spans, packed: Tensor) -> None:
        """The reverse of `gather`."""
        copies.copy_spans(pool, spans, packed, to_pool=True)


def _chunks(batch: InputBatch) -> list[ScheduledSeq]:
    """The batch's own sequences, between two chunks of another owner's that hold the other rows."""
    tokens, first = batch.tokens.tolist(), batch.first_own_row
    tables = batch.block_tables.transpose(1, 0, 2).tolist()
    own = [
        ScheduledSeq(tokens[first + start : first + end], int(batch.positions[start]), table)
        for (start, end), table in zip(pairwise(batch.row_starts.tolist()), tables, strict=True)
    ]
    others = ScheduledSeq((), 0, [()] * len(batch.block_tables), dp_rank=1)
    before, after = tokens[:first], tokens[first + len(batch.positions) :]
    return [replace(others, tokens=before), *own, replace(others, tokens=after)]
