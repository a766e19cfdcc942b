"""The embedding and the head, of which each rank holds some tokens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from disagg_api.sizes import ceil_div
from disagg_worker.core.topology import Shard
from disagg_worker.layers.builder import Builder, Source
from disagg_worker.layers.context import Run
from disagg_worker.layers.sharding import LayoutError
from disagg_worker.ops.interface import Matrix

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Head:
    """Gives every rank the logits of the whole vocabulary."""

    weight: Matrix
    vocab_size: int

    def __call__(self, run: Run, x: Tensor) -> Tensor:
        logits = run.kernels.linear(x, self.weight)
        return logits if self.weight.rows == self.vocab_size else run.join(logits, self.vocab_size)


@dataclass(frozen=True, slots=True)
class Embedding:
    table: Matrix
    first: int
    vocab_size: int

    def __call__(self, run: Run) -> Tensor:
        x = run.kernels.embed(self.table, run.batch, first=self.first)
        return x if self.table.rows == self.vocab_size else run.sum(x, self.table.columns)

    def as_head(self) -> Head:
        return Head(self.table, self.vocab_size)


def build_embedding(b: Builder, module: str, vocab_size: int, hidden_size: int) -> Embedding:
    shard = b.shard if b.shard.topology.sharded_embedding else Shard()
    first, source = _own_tokens(shard, module, vocab_size, hidden_size)
    return Embedding(b.matrix(source, "table"), first, vocab_size)


def build_head(b: Builder, module: str, vocab_size: int, hidden_size: int) -> Head:
    _, source = _own_tokens(b.shard, module, vocab_size, hidden_size)
    return Head(b.matrix(source), vocab_size)


def _own_tokens(shard: Shard, module: str, vocab_size: int, hidden_size: int) -> tuple[int, Source]:
    """All ranks get equally many rows, so the last may repeat its last one."""
    ranks = shard.topology.tensor
    each = ceil_div(vocab_size, ranks)
    if each * (ranks - 1) >= vocab_size:
        raise LayoutError(f"vocab_size ({vocab_size}) is too small for {ranks} ranks")
    first = each * shard.tensor_rank
    rows = range(first, min(first + each, vocab_size))
    order = np.minimum(np.arange(each), len(rows) - 1) if len(rows) < each else None
    return first, Source(module, (vocab_size, hidden_size), rows, order=order)
