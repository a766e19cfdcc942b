"""How a layer shards and asks for its weights, whether they are then read or only counted."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from disagg_api.errors import ConfigError
from disagg_worker.core.topology import Shard
from disagg_worker.layers.context import ForwardContext
from disagg_worker.layers.rope import Floats, RopeConfig
from disagg_worker.ops.interface import KvScales, Norm, PackedExperts, PackedWeight, RopeTables

if TYPE_CHECKING:
    from torch import Tensor

    from disagg_worker.ops.lora import LoraWeights

Order: TypeAlias = NDArray[np.int64]
Dims: TypeAlias = tuple[int, ...]
WordDtype: TypeAlias = Literal["float32", "int32"]
# stored: as in the checkpoint. table: an unquantized embedding. plain: never quantized. float32:
# that, in float32. Online int8 quantization applies to the first two.
Precision: TypeAlias = Literal["stored", "table", "plain", "float32"]


class Stacked(NamedTuple):
    """One expert's transposed matrix within a fused [expert, in, out] tensor."""

    expert: int
    experts: int
    # The tensor is [expert, out, in] instead, and not quantized.
    by_rows: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class WeightSlice:
    """A shard of a module's [out, in] weight. A range of None takes all."""

    module: str
    shape: tuple[int, int]
    rows: range | None = None
    columns: range | None = None
    # A permutation or selection of the shard's rows.
    order: Order | None = None
    stacked: Stacked | None = None

    @property
    def kept_rows(self) -> int:
        if self.order is not None:
            return len(self.order)
        return self.shape[0] if self.rows is None else len(self.rows)

    @property
    def kept_columns(self) -> range:
        return range(self.shape[1]) if self.columns is None else self.columns


class MlpSlices(NamedTuple):
    gate: WeightSlice
    up: WeightSlice
    down: WeightSlice


class Projection(NamedTuple):
    weight: PackedWeight
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Linear:
    """A fused linear layer, such as QKV. Projections in one quantization format share a matrix."""

    parts: tuple[Projection, ...]
    lora: LoraWeights | None = None

    def __call__(self, ctx: ForwardContext, x: Tensor, add: Tensor | None = None) -> Tensor:
        out = self._base(ctx, x, add)
        return ctx.ops.add_lora(x, out, self.lora, ctx.batch, ctx.rows) if self.lora else out

    def _base(self, ctx: ForwardContext, x: Tensor, add: Tensor | None) -> Tensor:
        ops = ctx.ops
        if len(self.parts) == 1:
            return ops.linear(x, self.parts[0].weight, bias=self.parts[0].bias, add=add)
        assert add is None
        return ops.concat([ops.linear(x, weight, bias=bias) for weight, bias in self.parts])


# Makes room for adapters in a linear layer. One that only counts returns None.
Adapt: TypeAlias = "Callable[[Sequence[WeightSlice]], LoraWeights | None]"


class PositionTable(Protocol):
    """A value per position. Hashable, so that layers share one table."""

    def values(self, positions: int) -> Floats: ...


class Builder(ABC):
    def __init__(self, shard: Shard, *, int8: bool = False) -> None:
        self.shard = shard
        self._int8 = int8
        # Set while it builds layers that adapters may change.
        self.adapt: Adapt | None = None

    def rounds(self, precision: Precision) -> bool:
        return self._int8 and precision in ("stored", "table")

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether the checkpoint is known to hold that tensor."""

    def ignore(self, *patterns: str) -> None:  # noqa: B027
        """Lets tensors that match these globs go unread."""

    def tie(self, module: str, original: str) -> None:  # noqa: B027
        """Declares tied weights. If the checkpoint stores both, they must be equal."""

    @abstractmethod
    def linear(self, *sources: WeightSlice, bias: bool = False) -> Linear: ...

    @abstractmethod
    def gated(self, gate: WeightSlice, up: WeightSlice, *, bias: bool = False) -> Projection: ...

    @abstractmethod
    def matrix(self, source: WeightSlice, precision: Precision = "stored") -> PackedWeight: ...

    @abstractmethod
    def heads(self, source: WeightSlice, count: int, *, transposed: bool = False) -> PackedWeight:
        """Packs per-head weights for `head_linear`. Transposing dequantizes them."""

    @abstractmethod
    def experts(
        self, experts: range, sources: Callable[[int], MlpSlices], *, biased: bool = False
    ) -> PackedExperts: ...

    @abstractmethod
    def tensor(
        self,
        name: str,
        shape: Dims,
        dtype: WordDtype = "float32",
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor: ...

    @abstractmethod
    def unit_norm(self, size: int, epsilon: float) -> Norm:
        """Returns an RMSNorm with no learned weight."""

    @abstractmethod
    def rope(self, rope_config: RopeConfig) -> RopeTables: ...

    @abstractmethod
    def by_position(self, table: PositionTable) -> Tensor: ...

    @abstractmethod
    def kv_scales(self, attention: str) -> KvScales | None: ...

    def expert_ids(self, name: str, shape: tuple[int, ...], experts: int) -> Tensor:
        return self.tensor(name, shape, "int32")

    def reordered(self, name: str, order: Order) -> Tensor:
        """Returns a float32 vector, permuted as the rows of the weight that it goes with."""
        return self.tensor(name, (len(order),))

    def norm(self, module: str, size: int, epsilon: float, *, zero_centered: bool = False) -> Norm:
        """A zero-centered norm multiplies by one more than its stored weight."""
        return Norm(self.tensor(f"{module}.weight", (size,)), epsilon)


def deinterleave(width: int) -> Order:
    """Returns the order that turns interleaved (GPT-J) RoPE pairs into NeoX-style halves."""
    return np.concatenate([np.arange(0, width, 2), np.arange(1, width, 2)])


def in_each_head(heads: int, head_rows: int, picks: Order) -> Order:
    return (np.arange(heads)[:, None] * head_rows + picks).ravel()


class LayoutError(ConfigError):
    """The model cannot be spread over the ranks in this way."""


def own_heads(shard: Shard, count: int, field: str = "num_attention_heads") -> range:
    if not shard.topology.attention_data:
        _require_multiple(count, field, shard.topology.tensor, "tensor-parallel ranks")
    return shard.heads(count)


def own_kv_heads(shard: Shard, count: int, field: str = "num_key_value_heads") -> range:
    """Returns this rank's KV heads, which are replicated if there are fewer than ranks."""
    return own_heads(shard, count, field) if shard.topology.tensor % count else shard.heads(count)


def own_share(shard: Shard, count: int, field: str) -> range:
    _require_multiple(count, field, shard.topology.tensor, "tensor-parallel ranks")
    return shard.share(count)


def own_experts(shard: Shard, count: int, field: str = "the number of experts") -> range:
    _require_multiple(count, field, shard.topology.expert, "expert-parallel ranks")
    return shard.experts(count)


def own_expert_share(shard: Shard, width: int, field: str = "an expert's width") -> range:
    topology = shard.topology
    _require_multiple(width, field, topology.tensor // topology.expert, "ranks that share one")
    return shard.expert_share(width)


def scaled(units: range, size: int) -> range:
    """Converts a range of units, such as heads, to the range of their elements."""
    return range(units.start * size, units.stop * size)


def _require_multiple(count: int, field: str, parts: int, kind: str) -> None:
    if count % parts:
        raise LayoutError(f"{field} ({count}) does not divide among {parts} {kind}")
