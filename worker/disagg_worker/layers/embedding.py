"""The vocabulary-parallel embedding and LM head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from disagg_api.sizes import ceil_div
from disagg_worker.core.topology import Shard
from disagg_worker.layers.builder import Builder, LayoutError, WeightSlice
from disagg_worker.layers.context import ForwardContext
from disagg_worker.ops.interface import PackedWeight

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class LMHead:
    """Gives every rank the logits of the whole vocabulary."""

    weight: PackedWeight
    vocab_size: int

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        logits = ctx.ops.linear(x, self.weight)
        is_whole = self.weight.rows == self.vocab_size
        return logits if is_whole else ctx.all_gather(logits, self.vocab_size)


@dataclass(frozen=True, slots=True)
class Embedding:
    table: PackedWeight
    first: int
    vocab_size: int

    def __call__(self, ctx: ForwardContext) -> Tensor:
        x = ctx.ops.embed(self.table, ctx.batch, first=self.first)
        return x if self.table.rows == self.vocab_size else ctx.all_reduce(x, self.table.columns)


def build_embedding(b: Builder, module: str, vocab_size: int, hidden_size: int) -> Embedding:
    shard = b.shard if b.shard.topology.sharded_embedding else Shard()
    first, source = _own_tokens(shard, module, vocab_size, hidden_size)
    return Embedding(b.matrix(source, "table"), first, vocab_size)


def build_head(b: Builder, module: str, vocab_size: int, hidden_size: int) -> LMHead:
    _, source = _own_tokens(b.shard, module, vocab_size, hidden_size)
    return LMHead(b.matrix(source), vocab_size)


def _own_tokens(
    shard: Shard, module: str, vocab_size: int, hidden_size: int
) -> tuple[int, WeightSlice]:
    """Returns this rank's vocabulary shard. The last rank pads its own by repeating a row."""
    ranks = shard.topology.tensor
    each = ceil_div(vocab_size, ranks)
    if each * (ranks - 1) >= vocab_size:
        raise LayoutError(f"vocab_size ({vocab_size}) is too small for {ranks} ranks")
    first = each * shard.tensor_rank
    rows = range(first, min(first + each, vocab_size))
    order = np.minimum(np.arange(each), len(rows) - 1) if len(rows) < each else None
    return first, WeightSlice(module, (vocab_size, hidden_size), rows, order=order)
