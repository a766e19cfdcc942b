"""The operations that move, join and normalize rows."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from disagg_worker.ops.interface import HiddenStates, Norm, PackedWeight, TokenSet, require
from disagg_worker.ops.triton import rowwise
from disagg_worker.ops.triton.base import Operations
from disagg_worker.ops.triton.batch import AnyBatch, on_device


class RowOperations(Operations):
    def features(self, width: int, max_rows: int) -> HiddenStates:
        return HiddenStates(
            width, torch.zeros(max_rows, width, dtype=self.dtype, device=self.device)
        )

    def embed(self, table: PackedWeight, batch: AnyBatch, *, first: int = 0) -> Tensor:
        require(isinstance(table.data, Tensor), "an embedding cannot be quantized")
        return rowwise.embed(cast(Tensor, table.data), on_device(batch), first)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.rms_norm(x.contiguous(), self.resident_norm(norm, x.shape[1]))

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def columns(self, x: Tensor, start: int, end: int) -> Tensor:
        return x.new_empty((len(x), end - start)).copy_(x[:, start:end])

    def select_outputs(self, x: Tensor, batch: AnyBatch) -> Tensor:
        return rowwise.select_rows(x.contiguous(), on_device(batch).logits_indices)

    def own_rows(self, x: Tensor, batch: AnyBatch) -> Tensor:
        return rowwise.select_rows(x.contiguous(), on_device(batch).own_to_row)

    def all_rows(self, x: Tensor, batch: AnyBatch) -> Tensor:
        return rowwise.select_rows(x.contiguous(), on_device(batch).row_to_own)

    def keep(self, x: Tensor, features: HiddenStates) -> None:
        cast(Tensor, features.data)[: len(x)].copy_(x)

    def recall(self, features: HiddenStates, batch: AnyBatch) -> Tensor:
        return rowwise.select_rows(cast(Tensor, features.data), on_device(batch).hidden_indices)

    def call(
        self,
        function: Callable[..., None],
        inputs: Sequence[Tensor],
        batch: AnyBatch,
        *,
        width: int,
        rows: TokenSet | None = None,
    ) -> Tensor:
        """The rows include padding. A graph replays only what `function` launched."""
        if rows is None:
            out = inputs[0].new_empty((len(inputs[0]), width))
        else:
            limits = on_device(batch).capacity
            counts = {
                TokenSet.ALL: limits.rows,
                TokenSet.OWN: limits.own_rows,
                TokenSet.OUTPUTS: limits.outputs,
            }
            out = torch.empty(counts[rows], width, dtype=self.dtype, device=self.device)
        function(*(x.contiguous() for x in inputs), out)
        return out
