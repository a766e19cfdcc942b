"""Multiplying by weights, which stay as the checkpoint has them and are widened piece by piece."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import silu

from disagg_worker.ops.interface import PackedWeight, Weight
from disagg_worker.ops.quantized import QuantizedWeight

# Weights are widened, and queries scored, this many rows at a time, to bound the memory in use.
SLICE_ROWS = 256


class MatrixOperations:
    def pack(self, weight: Weight) -> PackedWeight:
        rows, columns = weight.shape
        return PackedWeight(rows, columns, copy_of(weight))

    def pack_gated(self, gate: Weight, up: Weight) -> PackedWeight:
        rows, columns = gate.shape
        return PackedWeight(rows, columns, (copy_of(gate), copy_of(up)), gated=True)

    def pack_heads(self, weight: Weight, heads: int) -> PackedWeight:
        rows, columns = weight.shape
        return PackedWeight(rows // heads, columns, copy_of(weight), count=heads)

    def linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        bias: Tensor | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        result = multiply(x, cast("Weight", weight.data))
        if bias is not None:
            result += bias
        return added(result, add)

    def gated_linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        bias: Tensor | None = None,
        limit: float | None = None,
    ) -> Tensor:
        gate, up = (multiply(x, part) for part in cast("tuple[Weight, Weight]", weight.data))
        if bias is not None:
            gate, up = gate + bias[0], up + bias[1]
        return activate(gate, up, limit).float()

    def head_linear(self, x: Tensor, weights: PackedWeight) -> Tensor:
        stacked, rows = cast("Weight", weights.data), weights.rows
        heads = torch.unflatten(x, 1, (weights.count, weights.columns)).unbind(1)
        results = [multiply(head, stacked[i * rows :][:rows]) for i, head in enumerate(heads)]
        return torch.cat(results, dim=1).float()


def copy_of(weight: Weight) -> Weight:
    if isinstance(weight, Tensor):
        return weight.clone(memory_format=torch.contiguous_format)
    scales = weight.group_scales
    return replace(
        weight,
        codes=weight.codes.clone(),
        row_scales=weight.row_scales.clone(),
        group_scales=None if scales is None else scales.clone(),
    )


def multiply(x: Tensor, weight: Weight) -> Tensor:
    """`x @ weight.T`, in float64."""
    x = x.double()
    parts = (weight[start : start + SLICE_ROWS] for start in range(0, weight.shape[0], SLICE_ROWS))
    return torch.cat([x @ _widened(part).T for part in parts], dim=1)


def activate(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return silu(gate) * up


def added(result: Tensor, add: Tensor | None) -> Tensor:
    """Overwrites `add`, as other back ends may, so that a model that uses it again fails here."""
    return result.float() if add is None else add.copy_(result + add)


def _widened(weight: Weight) -> Tensor:
    return (
        weight.dequantize(torch.float64) if isinstance(weight, QuantizedWeight) else weight.double()
    )
