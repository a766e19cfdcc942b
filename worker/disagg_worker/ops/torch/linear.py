"""Embeddings and linear layers. Weights stay as stored, and are dequantized a slice at a time."""

from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import silu

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.interface import PackedWeight, Weight
from disagg_worker.ops.quantized import QuantizedWeight, sharing_inputs, weight_only

# Weights are widened, and queries scored, this many rows at a time, to bound the memory in use.
SLICE_ROWS = 256


def pack(weight: Weight, *, device: torch.device) -> PackedWeight:
    """For `linear` and, unless it has fewer than 8 bits, for `embed`."""
    rows, columns = weight.shape
    return PackedWeight(rows, columns, copy_to(weight, device))


def pack_gated(gate: Weight, up: Weight, *, device: torch.device) -> PackedWeight:
    """Two weights of one format, for `gated_linear`."""
    rows, columns = gate.shape
    pair = tuple(copy_to(part, device) for part in sharing_inputs([gate, up]))
    return PackedWeight(rows, columns, pair, gated=True)


def pack_heads(weight: Weight, heads: int, *, device: torch.device) -> PackedWeight:
    """`heads` weights stacked by rows, for `head_linear`, which quantizes no activations."""
    rows, columns = weight.shape
    return PackedWeight(rows // heads, columns, copy_to(weight_only(weight), device), count=heads)


def embed(table: PackedWeight, batch: InputBatch, *, first: int = 0) -> Tensor:
    """The table holds the tokens from `first` on. Any other token gets zeros."""
    rows = batch.input_ids.long() - first
    found = cast("Weight", table.data)[rows.clamp(0, table.rows - 1)]
    values = found if isinstance(found, Tensor) else found.dequantize()
    # Activations on the CPU are float32, whatever the weights are.
    values = values.float() if values.is_cpu else values
    return torch.where(((rows >= 0) & (rows < table.rows))[:, None], values, 0)


def linear(
    x: Tensor, weight: PackedWeight, *, bias: Tensor | None = None, add: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias + add`. It may overwrite `add`, which is usually the residual."""
    data = cast("Weight", weight.data)
    result = multiply(x, data)
    if bias is not None:
        result += bias
    return added(result, add, torch.promote_types(x.dtype, data.dtype))


def gated_linear(
    x: Tensor, weight: PackedWeight, *, bias: Tensor | None = None, limit: float | None = None
) -> Tensor:
    """SwiGLU of `x @ gate.T + bias[0]` and `x @ up.T + bias[1]`."""
    gate, up = (multiply(x, part) for part in cast("tuple[Weight, Weight]", weight.data))
    if bias is not None:
        gate, up = gate + bias[0], up + bias[1]
    return swiglu(gate, up, limit).to(x.dtype)


def head_linear(x: Tensor, weights: PackedWeight) -> Tensor:
    """A batched matmul: each head's features by that head's weight."""
    stacked, rows = cast("Weight", weights.data), weights.rows
    heads = torch.unflatten(x, 1, (weights.count, weights.columns)).unbind(1)
    results = [multiply(head, stacked[i * rows :][:rows]) for i, head in enumerate(heads)]
    return torch.cat(results, dim=1).to(x.dtype)


def copy_to(weight: Weight, device: torch.device) -> Weight:
    def copy(part: Tensor) -> Tensor:
        return part.to(device, copy=True, memory_format=torch.contiguous_format)

    if isinstance(weight, Tensor):
        return copy(weight)
    return weight.with_tensors(lambda _, part: copy(part))


def multiply(x: Tensor, weight: Weight) -> Tensor:
    """`x @ weight.T`, in float64, after any rounding of `x` that the weight asks for."""
    x = weight.rounded_inputs(x) if isinstance(weight, QuantizedWeight) else x.double()
    parts = (weight[start : start + SLICE_ROWS] for start in range(0, weight.shape[0], SLICE_ROWS))
    return torch.cat([x @ _widened(part).T for part in parts], dim=1)


def swiglu(
    gate: Tensor, up: Tensor, limit: float | None, alpha: float = 1, beta: float = 0
) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return silu(alpha * gate) / alpha * (up + beta)


def added(result: Tensor, add: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Overwrites `add`, as kernels may, so that a model that uses it again fails here too."""
    return result.to(dtype) if add is None else add.copy_(result + add)


def _widened(weight: Weight) -> Tensor:
    return (
        weight.dequantize(torch.float64) if isinstance(weight, QuantizedWeight) else weight.double()
    )
