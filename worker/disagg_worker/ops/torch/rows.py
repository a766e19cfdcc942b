"""Operations that move, join and normalize rows."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from disagg_worker.ops.batch import Batch
from disagg_worker.ops.interface import Features, Matrix, Norm, Rows, Weight


class RowOperations:
    def features(self, width: int, max_rows: int) -> Features:
        return Features(width, torch.zeros(max_rows, width))

    def embed(self, table: Matrix, batch: Batch, *, first: int = 0) -> Tensor:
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

    def select_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        return x.index_select(0, torch.from_numpy(batch.output_rows))

    def own_rows(self, x: Tensor, batch: Batch) -> Tensor:
        return x[_own(batch)].clone()

    def all_rows(self, x: Tensor, batch: Batch) -> Tensor:
        result = x.new_zeros(len(batch.tokens), x.shape[1])
        result[_own(batch)] = x
        return result

    def keep(self, x: Tensor, features: Features) -> None:
        cast(Tensor, features.data)[: len(x)] = x

    def recall(self, features: Features, batch: Batch) -> Tensor:
        return cast(Tensor, features.data).index_select(0, torch.from_numpy(batch.feature_rows))

    def call(
        self,
        function: Callable[..., None],
        inputs: Sequence[Tensor],
        batch: Batch,
        *,
        width: int,
        rows: Rows | None = None,
    ) -> Tensor:
        one_per_row = {
            Rows.ALL: batch.tokens,
            Rows.OWN: batch.positions,
            Rows.OUTPUTS: batch.output_rows,
        }
        out = torch.empty(len(inputs[0] if rows is None else one_per_row[rows]), width)
        function(*(x.contiguous() for x in inputs), out)
        return out


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def _own(batch: Batch) -> slice:
    return slice(batch.first_own_row, batch.first_own_row + len(batch.positions))
