"""A rank's adapter slots: their memory in each linear layer, and reading an adapter into one."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

from disagg_worker.checkpoint.reader import Reader
from disagg_worker.checkpoint.weights import DTYPES
from disagg_worker.core.adapters import LoraLimits
from disagg_worker.layers.builder import WeightSlice
from disagg_worker.loader.peft import (
    StoredPair,
    adaptable_shapes,
    check_adapter,
    module_key,
    not_finite,
    read_adapter,
)
from disagg_worker.loader.sizing import Sizing
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.lora import LoraPair, LoraWeights

# Copies each pair's values to its place, and returns when they are there.
WriteWeights: TypeAlias = Callable[[Sequence[tuple[Tensor, Tensor]]], None]


class AdapterStore:
    """A rank holds A's columns and B's rows for its own shard of each layer. The ranks' terms then
    add up in the all-reduce that follows, so adapters need no collective of their own."""

    def __init__(self, backend: Backend, sizing: Sizing, limits: LoraLimits) -> None:
        self._backend, self._limits, self._dtype = backend, limits, DTYPES[sizing.dtype]
        self._shapes = adaptable_shapes(sizing.model_config)
        self._layers: list[tuple[Sequence[WeightSlice], LoraWeights]] = []

    def make_room(self, parts: Sequence[WeightSlice]) -> LoraWeights:
        columns, widths = len(parts[0].kept_columns), [part.kept_rows for part in parts]
        weights = LoraWeights.empty(self._backend, self._dtype, self._limits, columns, widths)
        self._layers.append((parts, weights))
        return weights

    def check(self, folder: Path) -> None:
        """Raises ConfigError unless the adapter fits the model."""
        check_adapter(folder, self._shapes, self._limits.max_rank)

    def load(self, slot: int, folder: Path, write: WriteWeights) -> None:
        """Fills a slot that no step uses, a layer at a time. After a ConfigError none may."""
        stored = read_adapter(folder, self._shapes, self._limits.max_rank)
        reader = Reader(stored.tensors, lambda size_bytes: None)
        for parts, weights in self._layers:
            found = ((stored.pairs.get(module_key(part.module)), part) for part in parts)
            pairs = [self._read(reader, pair, part) if pair else None for pair, part in found]
            write(list(weights.writes(slot, pairs)))

    def _read(self, reader: Reader, pair: StoredPair, part: WeightSlice) -> LoraPair:
        a = reader.rectangle(pair.a, range(pair.rank), part.kept_columns).to(self._dtype)
        b = reader.rows(pair.b, part.rows).to(self._dtype)
        for name, values in ((pair.a, a), (pair.b, b)):
            if not values.isfinite().all():  # It may have overflowed the model's dtype.
                raise not_finite(name)
        return LoraPair(a, b if part.order is None else b[torch.from_numpy(part.order)], pair.scale)
