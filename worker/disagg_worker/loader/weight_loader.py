"""The builder that reads a rank's shards of a checkpoint, and packs each for its kernel."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.interface import Weights
from disagg_worker.checkpoint.weights import DTYPES
from disagg_worker.core.topology import Shard
from disagg_worker.layers.builder import (
    Builder,
    Dims,
    Linear,
    MlpSlices,
    Order,
    PositionTable,
    Precision,
    Projection,
    WeightSlice,
    WordDtype,
)
from disagg_worker.layers.rope import RopeConfig
from disagg_worker.ops.interface import (
    ExpertWeights,
    KvScales,
    Norm,
    PackedExperts,
    PackedWeight,
    RopeTables,
    Weight,
)
from disagg_worker.ops.quantized import (
    QuantizedWeight,
    QuantScheme,
    format_of,
    round_to_int8,
    stack_rows,
    stacking_key,
    weight_only,
)
from disagg_worker.ops.table import Ops

logger = logging.getLogger(__name__)


class WeightLoader(Builder):
    def __init__(
        self,
        weights: Weights,
        ops: Ops,
        dtype: str,
        shard: Shard,
        max_seq_len: int,
        *,
        int8: bool = False,
        quantize_activations: bool | None = None,
    ) -> None:
        """By default, activations are quantized as the checkpoint declares, except on the CPU."""
        super().__init__(shard, int8=int8)
        on_cpu = ops.device.type == "cpu"
        self._weight_only = on_cpu if quantize_activations is None else not quantize_activations
        self._said_weight_only = shard.rank > 0
        self._weights = weights
        self._ops = ops
        self._dtype = dtype
        self._max_seq_len = max_seq_len
        self._ropes: dict[RopeConfig, RopeTables] = {}
        self._tables: dict[PositionTable, Tensor] = {}

    def has(self, name: str) -> bool:
        return name in self._weights

    def tie(self, module: str, original: str) -> None:
        name, other = f"{module}.weight", f"{original}.weight"
        if self.shard.rank == 0 and self.has(name) and not self._weights.are_equal(name, other):
            raise ConfigError(
                f"tensor {name!r} differs from {other!r}, yet config.json ties them; "
                "set its tie_word_embeddings to false"
            )

    def linear(self, *sources: WeightSlice, bias: bool = False) -> Linear:
        parts = []
        read = ((source, self._read(source)) for source in sources)
        for _, alike in groupby(read, lambda pair: stacking_key(pair[1])):
            slices, weights = zip(*alike, strict=True)
            matrix = self._ops.pack(stack_rows(weights))
            parts.append(Projection(matrix, self._biases(slices) if bias else None))
        return Linear(tuple(parts), self.adapt(sources) if self.adapt else None)

    def gated(self, gate: WeightSlice, up: WeightSlice, *, bias: bool = False) -> Projection:
        weights = self._read(gate), self._read(up)
        if stacking_key(weights[0]) != stacking_key(weights[1]):
            logger.warning(
                "%s and %s differ in format or in their columns' order, so both are kept in %s",
                *(gate.module, up.module, self._dtype),
            )
            weights = self._widened(weights[0]), self._widened(weights[1])
        biases = self._biases([gate, up]).view(2, -1) if bias else None
        return Projection(self._ops.pack_gated(*weights), biases)

    def matrix(self, source: WeightSlice, precision: Precision = "stored") -> PackedWeight:
        if precision == "stored" or self.rounds(precision):
            return self._ops.pack(self._read(source))
        dtype = precision if precision == "float32" else self._dtype
        rows, columns = source.rows, source.columns
        weight = self._weights.matrix(
            source.module, source.shape, dtype, rows=rows, columns=columns
        )
        if isinstance(weight, QuantizedWeight):
            weight = weight.dequantize().to(weight.dtype)
        return self._ops.pack(weight[_order(source)])

    def heads(self, source: WeightSlice, count: int, *, transposed: bool = False) -> PackedWeight:
        weight = self._read(source, "plain" if transposed else "stored")
        if transposed:
            by_head = self._widened(weight).view(count, -1, weight.shape[1])
            weight = by_head.mT.flatten(0, 1).contiguous()
        # A head's input is not the module's, so the checkpoint's scheme is not for it.
        return self._ops.pack_heads(weight_only(weight), count)

    def experts(
        self, experts: range, sources: Callable[[int], MlpSlices], *, biased: bool = False
    ) -> PackedExperts:
        formats: dict[str, tuple[object, str]] = {}

        def read(role: str, source: WeightSlice) -> Weight:
            weight = self._read(source)
            expected, first = formats.setdefault(role, (format_of(weight), source.module))
            if format_of(weight) != expected:
                raise ConfigError(
                    f"{source.module!r} and {first!r} are stored in different formats; use a "
                    "checkpoint in which a layer's routed experts are quantized alike"
                )
            return weight

        def read_expert(expert: int) -> ExpertWeights:
            gate, up, down = sources(expert)
            weights = ExpertWeights(read("in", gate), read("in", up), read("out", down))
            if stacking_key(weights.gate) != stacking_key(weights.up):
                raise ConfigError(
                    f"{gate.module!r} and {up.module!r} group their columns differently; use a "
                    "checkpoint made without desc_act or actorder"
                )
            return weights

        return self._ops.pack_experts(experts, read_expert, biased=biased)

    def tensor(
        self,
        name: str,
        shape: Dims,
        dtype: WordDtype = "float32",
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        stored = self._weights.tensor(name, shape, dtype, rows=rows, columns=columns)
        return stored.to(self._ops.device)

    def expert_ids(self, name: str, shape: tuple[int, ...], experts: int) -> Tensor:
        ids = super().expert_ids(name, shape, experts)
        if not ids.is_meta and ((ids < 0) | (ids >= experts)).any():
            raise ConfigError(
                f"tensor {name!r} names an expert outside 0 to {experts - 1}; use the config and "
                "the weights of one checkpoint"
            )
        return ids

    def reordered(self, name: str, order: Order) -> Tensor:
        return super().reordered(name, order)[torch.from_numpy(order)]

    def unit_norm(self, size: int, epsilon: float) -> Norm:
        return Norm(torch.ones(size, device=self._ops.device), epsilon)

    def norm(self, module: str, size: int, epsilon: float, *, zero_centered: bool = False) -> Norm:
        stored = super().norm(module, size, epsilon)
        return Norm(stored.weight + 1, epsilon) if zero_centered else stored

    def rope(self, rope_config: RopeConfig) -> RopeTables:
        if rope_config not in self._ropes:
            tables = map(torch.from_numpy, rope_config.tables(self._max_seq_len))
            self._ropes[rope_config] = RopeTables(*(table.to(self._ops.device) for table in tables))
        return self._ropes[rope_config]

    def by_position(self, table: PositionTable) -> Tensor:
        if table not in self._tables:
            values = torch.from_numpy(table.values(self._max_seq_len))
            self._tables[table] = values.to(self._ops.device)
        return self._tables[table]

    def kv_scales(self, attention: str) -> KvScales | None:
        return self._weights.kv_scales(attention)

    def _read(self, source: WeightSlice, precision: Precision = "stored") -> Weight:
        module, rows, dtype = source.module, source.rows, self._dtype
        columns = None if self.rounds(precision) else source.columns
        if source.stacked is None:
            cut = self._weights.matrix(module, source.shape, dtype, rows=rows, columns=columns)
        elif source.stacked.by_rows:
            shape = (source.stacked.experts, *source.shape)
            read = partial(self._weights.expert_rows, module, source.stacked.expert, shape, dtype)
            cut = read(rows=rows, columns=columns)
        else:
            expert, experts, _ = source.stacked
            shape = (experts, source.shape[1], source.shape[0])
            cut = self._weights.expert(module, expert, shape, dtype, rows=rows, columns=columns)
        if self.rounds(precision):
            assert isinstance(cut, Tensor)
            cut = round_to_int8(cut, source.kept_columns)
        if self._weight_only and QuantScheme.of(cut).activations:
            if not self._said_weight_only:
                logger.info("The checkpoint's scheme for activations is used only on a GPU")
            cut, self._said_weight_only = weight_only(cut), True
        return cut if source.order is None else cut[_order(source)]

    def _biases(self, sources: Sequence[WeightSlice]) -> Tensor:
        whole = (self.tensor(f"{s.module}.bias", s.shape[:1], rows=s.rows) for s in sources)
        return torch.cat([bias[_order(s)] for bias, s in zip(whole, sources, strict=True)])

    def _widened(self, weight: Weight) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            return weight.dequantize().to(DTYPES[self._dtype])
        return weight


def _order(source: WeightSlice) -> Tensor | slice:
    return slice(None) if source.order is None else torch.from_numpy(source.order)
