"""Dry-run builders, which count a rank's weights and check a parallel layout without reading."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from disagg_worker.checkpoint.formats import INT8, UnalignedShardError
from disagg_worker.checkpoint.quantization import Formats
from disagg_worker.core.kv_layout import ELEMENT_BYTES
from disagg_worker.core.topology import Shard, Topology
from disagg_worker.layers.builder import (
    Builder,
    Dims,
    LayoutError,
    Linear,
    MlpSlices,
    PositionTable,
    Precision,
    Projection,
    WeightSlice,
    WordDtype,
)
from disagg_worker.layers.rope import RopeConfig
from disagg_worker.models.architecture import Architecture
from disagg_worker.models.model import build_model
from disagg_worker.ops.interface import KvScales, Norm, PackedExperts, PackedWeight, RopeTables

if TYPE_CHECKING:
    from torch import Tensor

# Stands for each tensor of a model that will never run.
_UNREAD: Any = None
_WORD_BYTES = 4


class WeightCounter(Builder):
    """Counts a rank's weights. `formats` is None unless quantized; `stored` names the tensors."""

    def __init__(
        self,
        shard: Shard,
        dtype: str,
        formats: Formats | None = None,
        stored: Container[str] = (),
        *,
        int8: bool = False,
    ) -> None:
        super().__init__(shard, int8=int8)
        self._dtype = dtype
        self._formats = formats
        self._stored = stored
        self._table_widths: dict[object, int] = {}
        self.parameters = 0
        self.weight_bytes = 0
        self.has_experts = False

    @property
    def position_bytes(self) -> int:
        """RoPE table bytes per position."""
        return _WORD_BYTES * sum(self._table_widths.values())

    def has(self, name: str) -> bool:
        return name in self._stored

    def linear(self, *sources: WeightSlice, bias: bool = False) -> Linear:
        parts = tuple(self._projection(source, bias) for source in sources)
        return Linear(parts, self.adapt(sources) if self.adapt else None)

    def gated(self, gate: WeightSlice, up: WeightSlice, *, bias: bool = False) -> Projection:
        self._projection(up, bias)
        return self._projection(gate, bias)

    def matrix(self, source: WeightSlice, precision: Precision = "stored") -> PackedWeight:
        return self._count(source, precision)

    def heads(self, source: WeightSlice, count: int, *, transposed: bool = False) -> PackedWeight:
        return self._count(source, "plain" if transposed else "stored")

    def experts(
        self, experts: range, sources: Callable[[int], MlpSlices], *, biased: bool = False
    ) -> PackedExperts:
        self.has_experts = True
        gate, _, down = (self._count(part, copies=len(experts)) for part in sources(experts.start))
        return PackedExperts(experts.start, gate, down)

    def tensor(
        self,
        name: str,
        shape: Dims,
        dtype: WordDtype = "float32",
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        shape = shape if columns is None else (shape[0], len(columns))
        values = math.prod(shape if rows is None else (len(rows), *shape[1:]))
        self.parameters += values
        self.weight_bytes += _WORD_BYTES * values
        return _UNREAD  # type: ignore[no-any-return]

    def unit_norm(self, size: int, epsilon: float) -> Norm:
        self.weight_bytes += _WORD_BYTES * size
        return Norm(_UNREAD, epsilon)

    def rope(self, rope_config: RopeConfig) -> RopeTables:
        self._table_widths[rope_config] = 2 * len(rope_config.frequencies)
        return RopeTables(_UNREAD, _UNREAD)

    def by_position(self, table: PositionTable) -> Tensor:
        self._table_widths[table] = 1
        return _UNREAD  # type: ignore[no-any-return]

    def kv_scales(self, attention: str) -> KvScales | None:
        return None

    def _projection(self, source: WeightSlice, bias: bool) -> Projection:
        if bias:
            self.tensor(f"{source.module}.bias", source.shape[:1], rows=source.rows)
        return Projection(self._count(source))

    def _count(
        self, source: WeightSlice, precision: Precision = "stored", copies: int = 1
    ) -> PackedWeight:
        rows, columns, width = source.kept_rows, source.kept_columns, source.shape[1]
        if self.rounds(precision):
            size_bytes = INT8.packed_bytes(source.module, rows, columns, width)
        elif precision == "stored" and self._formats is not None:
            size_bytes = self._formats.packed_bytes(
                source.module, rows, columns, width, self._dtype
            )
        else:
            dtype = precision if precision == "float32" else self._dtype
            size_bytes = rows * len(columns) * ELEMENT_BYTES[dtype]
        self.parameters += copies * rows * len(columns)
        self.weight_bytes += copies * size_bytes
        return PackedWeight(rows, len(columns), _UNREAD, count=copies)


def count(
    architecture: Architecture,
    shard: Shard,
    dtype: str,
    formats: Formats | None = None,
    stored: Container[str] = (),
) -> WeightCounter:
    counter = WeightCounter(shard, dtype, formats, stored)
    build_model(architecture, counter)
    return counter


def why_impossible(
    architecture: Architecture,
    topology: Topology,
    formats: Formats | None = None,
    stored: Container[str] = (),
) -> str | None:
    if topology.pipeline > architecture.layers:
        return f"{architecture.layers} layers are too few for {topology.pipeline} pipeline stages"
    if topology.tensor % topology.expert:
        return f"{topology.tensor} ranks do not divide into {topology.expert} groups of experts"
    # Shards are equally wide, so the second rank's alignment stands for every rank's.
    shard = Shard(replace(topology, pipeline=1), min(1, topology.tensor - 1))
    try:
        counter = count(architecture, shard, "float32", formats, stored)
    except (LayoutError, UnalignedShardError) as error:
        return str(error)
    if topology.expert > 1 and not counter.has_experts:
        return "the model has no experts to spread over ranks"
    return None


class Inventory(WeightCounter):
    """Lists the unsharded shape of every tensor that the model asks for."""

    def __init__(self, stored: Container[str]) -> None:
        super().__init__(Shard(), "float32", stored=stored)
        # By module; by name, as [expert, in, out]; by name.
        self.matrices: dict[str, tuple[int, int]] = {}
        self.stacks: dict[str, tuple[int, int, int]] = {}
        self.tensors: dict[str, tuple[int, ...]] = {}

    def experts(
        self, experts: range, sources: Callable[[int], MlpSlices], *, biased: bool = False
    ) -> PackedExperts:
        for expert in experts:
            for source in sources(expert):
                self._list(source)
        return super().experts(experts, sources)

    def tensor(
        self,
        name: str,
        shape: Dims,
        dtype: WordDtype = "float32",
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        self.tensors[name] = shape
        return super().tensor(name, shape, dtype, rows=rows, columns=columns)

    def _count(
        self, source: WeightSlice, precision: Precision = "stored", copies: int = 1
    ) -> PackedWeight:
        self._list(source)
        return super()._count(source, precision, copies)

    def _list(self, source: WeightSlice) -> None:
        rows, columns = source.shape
        if source.stacked is None:
            self.matrices[source.module] = source.shape
        elif source.stacked.by_rows:
            self.tensors[source.module] = (source.stacked.experts, rows, columns)
        else:
            self.stacks[source.module] = (source.stacked.experts, columns, rows)
