"""Linear layers and experts on a GPU: how their weights are packed, and which GEMM runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.interface import (
    BiasedExperts,
    ExpertWeights,
    MoEGate,
    PackedExperts,
    PackedWeight,
    Weight,
    require,
)
from disagg_worker.ops.quantized import ACTIVATION_GROUP, QuantizedWeight, QuantScheme, weight_only
from disagg_worker.ops.triton import rowwise
from disagg_worker.ops.triton.backend import TritonBackend
from disagg_worker.ops.triton.moe import mix, route
from disagg_worker.ops.triton.multiply import multiply
from disagg_worker.ops.triton.packing import Stack, weight_of


@dataclass(frozen=True, slots=True)
class _Narrowed(PackedWeight):
    """A float32 weight that 16 bits hold exactly, as a router's usually is.

    Tensor cores multiply those exactly and add in float32, so the result is still float32."""


class LinearKernels(TritonBackend):
    def pack(self, weight: Weight) -> PackedWeight:
        rows, columns = weight.shape
        if isinstance(weight, Tensor) and weight.dtype == torch.float32 != self.dtype:
            narrow = weight.to(self.dtype)
            if weight.is_meta or torch.equal(narrow.float(), weight):
                return _Narrowed(rows, columns, self._stacked(narrow))
        return PackedWeight(rows, columns, self._stacked(weight))

    def pack_gated(self, gate: Weight, up: Weight) -> PackedWeight:
        rows, columns = gate.shape
        return PackedWeight(rows, columns, self._stacked(gate, up), gated=True)

    def pack_heads(self, weight: Weight, heads: int) -> PackedWeight:
        rows, columns = weight.shape
        return PackedWeight(rows // heads, columns, self._stacked(weight_only(weight)), count=heads)

    def pack_experts(self, experts: range, read: Callable[[int], ExpertWeights]) -> PackedExperts:
        count, weights = len(experts), read(experts.start)
        gate_up = self._stack(weights.gate, 2 * count, experts=count)
        down = self._stack(weights.down, count, experts=count)
        for expert in experts:
            weights = weights if expert == experts.start else read(expert)
            gate_up.append(weights.gate)
            gate_up.append(weights.up)
            down.append(weights.down)
        width, hidden = weights.gate.shape
        return PackedExperts(
            experts.start,
            PackedWeight(width, hidden, gate_up.weight, gated=True, count=count),
            PackedWeight(hidden, width, down.weight, count=count),
        )

    def linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        bias: Tensor | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        data = weight_of(weight)
        dtype = torch.float32 if isinstance(weight, _Narrowed) else data.dtype
        if isinstance(data, Tensor) and x.dtype != data.dtype:
            data = data.to(dtype)  # Narrowing `x` instead would round it.
        bias = None if bias is None else self.resident(bias, dtype).flatten()
        add = None if add is None else to_overwrite(add, x, dtype)
        if not isinstance(data, Tensor) or dtype != data.dtype:
            total = self._multiply(x, weight, add, dtype)
        elif add is None:
            return torch.nn.functional.linear(as_dense(x, data.dtype), data, bias)
        else:
            # Summing into the residual makes the addition part of the multiply.
            total = add.addmm_(as_dense(x, data.dtype), data.T)
        return total if bias is None else total.add_(bias)

    def gated_linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        bias: Tensor | None = None,
        limit: float | None = None,
    ) -> Tensor:
        return rowwise.gate(self.linear(x, weight, bias=bias), limit)

    def head_linear(self, x: Tensor, weights: PackedWeight) -> Tensor:
        return self._multiply(x, weights, None, weight_of(weights).dtype)

    def moe(
        self,
        x: Tensor,
        logits: Tensor,
        gate: MoEGate,
        experts: PackedExperts,
        batch: InputBatch,
        *,
        weigh_input: bool = False,
        limit: float | None = None,
        biased: BiasedExperts | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        require(x.shape == (len(logits), experts.down.rows), "the tokens must be those routed")
        # The last layer has only the output rows. Padding comes last, so the ids still mark it.
        only_outputs = gate.by_token is None and len(x) == len(batch.logits_indices)
        require(only_outputs or len(x) == len(batch.input_ids), "a mixture needs all its tokens")
        bias, by_token, dtype = gate.bias, gate.by_token, weight_of(experts.down).dtype
        gate = replace(
            gate,
            bias=None if bias is None else self.resident(bias),
            by_token=None if by_token is None else self.resident(by_token, torch.int32),
        )
        if biased:
            down = None if biased.down is None else self.resident(biased.down)
            biased = BiasedExperts(self.resident(biased.gate_up), down, biased.alpha)
            fits = biased.gate_up.shape == (experts.down.count, 2 * experts.gate_up.rows)
            fits &= down is None or down.shape == (experts.down.count, experts.down.rows)
            require(fits, "the biases must be those of these experts")
        routes = route(as_dense(logits, torch.float32), gate, batch)
        add = None if add is None else to_overwrite(add, x, dtype)
        return mix(
            as_dense(x, dtype),
            routes,
            experts,
            weigh_input=weigh_input,
            limit=limit,
            add=add,
            multiprocessors=self.card.multiprocessors,
            biased=biased,
        )

    def embed(self, table: PackedWeight, batch: InputBatch, *, first: int = 0) -> Tensor:
        if not isinstance(table.data, Tensor):
            raise ValueError("an embedding cannot be quantized")
        return rowwise.embed(table.data, batch.input_ids, first)

    def _multiply(
        self, x: Tensor, matrix: PackedWeight, add: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        weight = weight_of(matrix)
        require(x.shape[1] == matrix.count * matrix.columns, "the rows must fit the weight")
        out = x.new_empty((len(x), weight.shape[0]), dtype=dtype) if add is None else add
        x, sms = as_dense(x, weight.dtype), self.card.multiprocessors
        multiply(x, weight, matrix.count, out, sms, add=add is not None)
        return out

    def _stacked(self, *weights: Weight) -> Weight:
        stack = self._stack(weights[0], len(weights))
        for weight in weights:
            stack.append(weight)
        return stack.weight

    def _stack(self, first: Weight, count: int, *, experts: int = 1) -> Stack:
        self.check_dtype("model.dtype", first.dtype)
        form = QuantScheme.of(first)
        if form.activations == "int8_token":
            fits = form == QuantScheme("int8", activations=form.activations)
            require(fits, "int8 inputs need int8 weights with one scale for each row")
        if isinstance(first, QuantizedWeight) and first.has_fp8_inputs:
            groups = 0 if first.activations in ("fp8_static", "fp8_token") else ACTIVATION_GROUP
            require((form.element, form.group) == ("e4m3", groups), "FP8 inputs need such weights")
        if not self.card.has_fp8 and (form.element == "e4m3" or form.scales == torch.float8_e4m3fn):
            raise ConfigError(
                "model.name: FP8 and NVFP4 weights need a GPU of compute capability 8.9 or later; "
                "use a newer one, or a checkpoint in bfloat16 or INT4"
            )
        return Stack(first, count, self.device, experts)


def as_dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.contiguous() if x.dtype == dtype else x.new_empty(x.shape, dtype=dtype).copy_(x)


def to_overwrite(add: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return as_dense(add.clone() if add is x else add, dtype)
