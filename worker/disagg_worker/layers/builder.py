"""How a part asks for its weights, whether they are then read or only counted."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from disagg_worker.core.topology import Shard
from disagg_worker.layers.context import ForwardContext
from disagg_worker.layers.rope import Floats, RopeConfig
from disagg_worker.ops.interface import KvScales, Norm, PackedExperts, PackedWeight, RopeTables

if TYPE_CHECKING:
    from torch import Tensor

Order: TypeAlias = NDArray[np.int64]
# As the checkpoint has it; plain in the checkpoint; never quantized; that, and in float32.
# A builder that rounds to int8 rounds the first two.
Precision: TypeAlias = Literal["stored", "table", "plain", "float32"]


class Stacked(NamedTuple):
    """The place of a matrix, transposed, in one tensor of [expert, in, out]."""

    expert: int
    experts: int


@dataclass(frozen=True, slots=True, eq=False)
class WeightSlice:
    """A cut of the checkpoint's [out, in] matrix of that module. None takes all."""

    module: str
    shape: tuple[int, int]
    rows: range | None = None
    columns: range | None = None
    # Then these of the cut's rows, in this order.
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
    """Projections of one input, side by side. Those of one format share a matrix."""

    parts: tuple[Projection, ...]

    def __call__(self, ctx: ForwardContext, x: Tensor, add: Tensor | None = None) -> Tensor:
        ops = ctx.ops
        if len(self.parts) == 1:
            return ops.linear(x, self.parts[0].weight, bias=self.parts[0].bias, add=add)
        assert add is None
        return ops.concat([ops.linear(x, weight, bias=bias) for weight, bias in self.parts])


class PositionTable(Protocol):
    """Hashable, so that layers share one table."""

    def values(self, positions: int) -> Floats: ...


class Builder(ABC):
    def __init__(self, shard: Shard, *, int8: bool = False) -> None:
        self.shard = shard
        self._int8 = int8

    def rounds(self, precision: Precision) -> bool:
        return self._int8 and precision in ("stored", "table")

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether the checkpoint is known to hold that tensor."""

    @abstractmethod
    def ignore(self, *patterns: str) -> None:
        """Tensors that match these globs may go unread."""

    @abstractmethod
    def tie(self, module: str, original: str) -> None:
        """A checkpoint may repeat `original` as `module`, but then they must be equal."""

    @abstractmethod
    def linear(self, *sources: WeightSlice, bias: bool = False) -> Linear: ...

    @abstractmethod
    def gated(self, gate: WeightSlice, up: WeightSlice, *, bias: bool = False) -> Projection: ...

    @abstractmethod
    def matrix(self, source: WeightSlice, precision: Precision = "stored") -> PackedWeight: ...

    @abstractmethod
    def heads(self, source: WeightSlice, count: int, *, transposed: bool = False) -> PackedWeight:
        """For `head_linear`. Transposing each head's weight widens a quantized one."""

    @abstractmethod
    def experts(self, experts: range, sources: Callable[[int], MlpSlices]) -> PackedExperts: ...

    @abstractmethod
    def tensor(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: Literal["float32", "int32"] = "float32",
        *,
        rows: range | None = None,
    ) -> Tensor: ...

    @abstractmethod
    def unit_norm(self, size: int, epsilon: float) -> Norm:
        """One without a weight in the checkpoint."""

    @abstractmethod
    def rope(self, rope_config: RopeConfig) -> RopeTables: ...

    @abstractmethod
    def by_position(self, table: PositionTable) -> Tensor: ...

    @abstractmethod
    def kv_scales(self, attention: str) -> KvScales | None: ...

    def expert_ids(self, name: str, shape: tuple[int, ...], experts: int) -> Tensor:
        return self.tensor(name, shape, "int32")

    def norm(self, module: str, size: int, epsilon: float) -> Norm:
        return Norm(self.tensor(f"{module}.weight", (size,)), epsilon)


def deinterleave(width: int) -> Order:
    """Brings features that rope turns as pairs (0, 1), (2, 3)... into the kernels' two halves."""
    return np.concatenate([np.arange(0, width, 2), np.arange(1, width, 2)])


def in_each_head(heads: int, head_rows: int, picks: Order) -> Order:
    return (np.arange(heads)[:, None] * head_rows + picks).ravel()
