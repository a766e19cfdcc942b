"""The context of a forward pass, with its tensor-parallel and DP attention collectives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from disagg_worker.core.topology import Shard
from disagg_worker.distributed.interface import Collectives
from disagg_worker.ops.interface import KVCache, KvScales

if TYPE_CHECKING:
    from torch import Tensor

    from disagg_worker.batch.input_batch import InputBatch
    from disagg_worker.ops.table import Ops

# Maps hidden states to hidden states.
Transform: TypeAlias = "Callable[[ForwardContext, Tensor], Tensor]"
# Attention or an MLP, all-reduced. Its last argument is the residual, which it may overwrite.
Sublayer: TypeAlias = "Callable[[ForwardContext, Tensor, Tensor | None], Tensor]"


@dataclass(frozen=True, slots=True)
class ForwardContext:
    """One rank's forward pass over one batch. `caches` are by layer and name."""

    ops: Ops
    shard: Shard
    collectives: Collectives
    caches: Mapping[tuple[int, str], KVCache]
    batch: InputBatch

    def cache(self, layer: int, name: str = "kv", scales: KvScales | None = None) -> KVCache:
        return replace(self.caches[layer, name], scales=scales)

    def all_reduce(self, x: Tensor, width: int) -> Tensor:
        if self.shard.topology.tensor == 1:
            return x
        return self.ops.call(self.collectives.all_reduce, [x], self.batch, width=width)

    def all_gather(self, x: Tensor, width: int) -> Tensor:
        if self.shard.topology.tensor == 1:
            return x
        return self.ops.call(self.collectives.all_gather, [x], self.batch, width=width)

    def once(self, add: Tensor | None) -> Tensor | None:
        """Keeps a residual on the first TP rank only, so that the all-reduce adds it once."""
        return add if self.shard.tensor_rank == 0 else None

    def attend(self, function: Sublayer, x: Tensor, add: Tensor | None, width: int) -> Tensor:
        """Runs attention, sharded by head (TP) or by token (DP), and all-reduces the result."""
        if self.shard.topology.dp_size == 1:
            return self.all_reduce(function(self, x, self.once(add)), width)
        ops = self.ops
        own = function(self, ops.local_tokens(x, self.batch), None)
        whole = self.all_reduce(ops.all_tokens(own, self.batch), width)
        return whole if add is None else ops.add(whole, add)
