"""Loads a model only to weigh it."""

import math

from disagg_worker.loader.weight_loader import WeightLoader
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.interface import PackedWeight
from disagg_worker.ops.quantized import QuantizedWeight
from disagg_worker.ops.table import Ops


class Weighing(Ops):
    """Adds up the tensors that loading really keeps, apart from sizing's arithmetic."""

    def __init__(self):
        super().__init__(Backend("meta"))
        self.values = self.size_bytes = 0

    def weigh(self, *weights, copies=1):
        for weight in weights:
            parts = weight.tensors.values() if isinstance(weight, QuantizedWeight) else [weight]
            self.values += copies * math.prod(weight.shape)
            self.size_bytes += copies * sum(part.nbytes for part in parts)
        return PackedWeight(*weights[0].shape, None) if len(weights[0].shape) == 2 else None

    pack = pack_gated = weigh

    def pack_heads(self, weight, heads):
        return self.weigh(weight)

    def pack_experts(self, experts, read, biased):
        # A layer's experts are alike, and Kimi has 23,000.
        self.weigh(*read(experts[-1]), copies=len(experts))


class WeighingLoader(WeightLoader):
    def tensor(self, *arguments, **options):
        self._ops.weigh(tensor := super().tensor(*arguments, **options))
        return tensor

    def unit_norm(self, size, epsilon):
        norm = super().unit_norm(size, epsilon)
        self._ops.size_bytes += norm.weight.nbytes
        return norm
