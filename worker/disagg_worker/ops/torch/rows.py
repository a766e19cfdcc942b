"""Operations that move, join and normalize rows."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from disagg_worker.ops.batch import InputBatch
from disagg_worker.ops.interface import HiddenStates, Norm, PackedWeight, TokenSet, Weight


class RowOperations:
    def features(self, width: int, max_rows: int) -> HiddenStates:
        return HiddenStates(width, torch.zeros(max_rows, width))

    def embed(self, table: PackedWeight, batch: InputBatch, *, first: int = 0) -> Tensor:
        rows = torch.from_numpy(batch.tokens).long() - first
        held = (rows >= 0) & (rows < table.rows)
        result = torch.zeros(len(rows), table.columns)
        found = cast("Weight", table.data)[rows[held]]
        result[held] = found.float() if isinstance(found, Tensor) else found.dequantize()
        return result

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return normalize(x.double(), norm).float()

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def columns(self, x: Tensor, start: int, end: int) -> Tensor:
        return x[:, start:end].clone(memory_format=torch.contiguous_format)

    def select_outputs(self, x: Tensor, batch: InputBatch) -> Tensor:
        return x.index_select(0, torch.from_numpy(batch.logits_indices))

    def own_rows(self, x: Tensor, batch: InputBatch) -> Tensor:
        return x[_own(batch)].clone()

    def all_rows(self, x: Tensor, batch: InputBatch) -> Tensor:
        result = x.new_zeros(len(batch.tokens), x.shape[1])
        result[_own(batch)] = x
        return result

    def keep(self, x: Tensor, features: HiddenStates) -> None:
        cast(Tensor, features.data)[: len(x)] = x

    def recall(self, features: HiddenStates, batch: InputBatch) -> Tensor:
        return cast(Tensor, features.data).index_select(0, torch.from_numpy(batch.hidden_indices))

    def call(
        self,
        function: Callable[..., None],
        inputs: Sequence[Tensor],
        batch: InputBatch,
        *,
        width: int,
        rows: TokenSet | None = None,
    ) -> Tensor:
        one_per_row = {
            TokenSet.ALL: batch.tokens,
            TokenSet.OWN: batch.positions,
            TokenSet.OUTPUTS: batch.logits_indices,
        }
        out = torch.empty(len(inputs[0] if rows is None else one_per_row[rows]), width)
        function(*(x.contiguous() for x in inputs), out)
        return out


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def _own(batch: InputBatch) -> slice:
    return slice(batch.first_own_row, batch.first_own_row + len(batch.positions))
