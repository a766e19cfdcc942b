"""The context of a forward pass, with its tensor-parallel and DP attention collectives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from disagg_worker.core.topology import Shard
from disagg_worker.distributed.interface import Collectives
from disagg_worker.ops.interface import KVCache, KvScales, Norm, TokenSet

if TYPE_CHECKING:
    from torch import Tensor

    from disagg_worker.batch.input_batch import InputBatch
    from disagg_worker.ops.table import Ops

# Maps hidden states to hidden states.
Transform: TypeAlias = "Callable[[ForwardContext, Tensor], Tensor]"
# Attention or an MLP, all-reduced. With one rank it may get a residual to add and overwrite.
Sublayer: TypeAlias = "Callable[[ForwardContext, Tensor, Tensor | None], Tensor]"
# Half of a layer.
Block: TypeAlias = "Callable[[ForwardContext, Residual], Residual]"


@dataclass(frozen=True, slots=True)
class ForwardContext:
    """One rank's forward pass over one batch. `caches` are by layer and name."""

    ops: Ops
    shard: Shard
    collectives: Collectives
    caches: Mapping[tuple[int, str], KVCache]
    batch: InputBatch
    # The latest indexer's picks for the local tokens, which layers without an indexer reuse.
    picks: list[Tensor] = field(default_factory=list, kw_only=True)
    # The tokens that activations have rows for, at this point of the pass.
    rows: TokenSet = field(default=TokenSet.ALL, kw_only=True)

    def cache(self, layer: int, name: str = "kv", scales: KvScales | None = None) -> KVCache:
        return replace(self.caches[layer, name], scales=scales)

    def all_reduce(self, x: Tensor, width: int) -> Tensor:
        """It may overwrite `x`."""
        if self.shard.topology.tensor == 1:
            return x
        reduce = self.collectives.all_reduce
        return self.ops.call(reduce, [x], self.batch, width=width, in_place=True)

    def all_gather(self, x: Tensor, width: int) -> Tensor:
        if self.shard.topology.tensor == 1:
            return x
        return self.ops.call(self.collectives.all_gather, [x], self.batch, width=width)

    def attend(self, function: Sublayer, x: Tensor, add: Tensor | None, width: int) -> Tensor:
        """Runs attention, sharded by head (TP) or by token (DP), and all-reduces the result."""
        if self.shard.topology.dp_size == 1:
            return self.all_reduce(function(self, x, add), width)
        own = function(
            replace(self, rows=TokenSet.LOCAL), self.ops.local_tokens(x, self.batch), None
        )
        return self.all_reduce(self.ops.all_tokens(own, self.batch), width)


class Residual(NamedTuple):
    """The residual stream. Under tensor parallelism a sublayer's all-reduced output is `pending`
    until the next norm adds it, in the same kernel. In the all-reduce, the stream would be rounded
    once for each rank."""

    stream: Tensor
    pending: Tensor | None = None

    def total(self, ctx: ForwardContext) -> Tensor:
        return self.stream if self.pending is None else ctx.ops.add(self.stream, self.pending)

    def plus(self, ctx: ForwardContext, sublayer: Sublayer, x: Tensor) -> Residual:
        """Adds `sublayer(x)`. On one rank, its last GEMM does that."""
        assert self.pending is None
        if ctx.shard.topology.tensor == 1:
            return Residual(sublayer(ctx, x, self.stream))
        return Residual(self.stream, sublayer(ctx, x, None))

    def through(self, ctx: ForwardContext, norm: Norm, sublayer: Sublayer) -> Residual:
        """A pre-norm block: adds `sublayer(norm(total))`. It may overwrite the stream."""
        if self.pending is None:
            normed = ctx.ops.rms_norm(self.stream, norm)
        else:
            normed = ctx.ops.add_rms_norm(self.stream, self.pending, norm)
        return Residual(self.stream).plus(ctx, sublayer, normed)
