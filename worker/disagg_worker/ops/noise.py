"""Seeded random weights in every format, for the kernels' checks."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from disagg_api.sizes import ceil_div
from disagg_worker.ops.interface import Norm, RopeTables, Weight
from disagg_worker.ops.quantized import MIDDLE_CODES, QuantizedWeight, QuantScheme

# As if calibrated on values of up to 3.5, so that a few of `floats` saturate.
_INPUT_SCALES: dict[str | None, float] = {"fp8_static": 3.5 / 448, "nvfp4": 3.5 / (448 * 6)}
_PADDING = 32


class Noise:
    """Its weights are scaled so that a matmul's output is about as large as its input."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self._dtype = dtype
        self._device = device
        self._generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int) -> Tensor:
        return self._normal(*shape).to(self._device)

    def norm(self, width: int) -> Norm:
        return Norm(1 + self.floats(width) / 4, epsilon=1e-3)

    def rope(self, positions: int, width: int) -> RopeTables:
        angles = self.floats(positions, width // 2)
        return RopeTables(angles.cos(), angles.sin())

    def stored(self, scheme: QuantScheme, rows: int, columns: int) -> Weight:
        if scheme.element is None:
            return self.weight(rows, columns)
        return self.quantized(rows, columns, scheme)

    def gated(self, scheme: QuantScheme, rows: int, columns: int) -> tuple[Weight, Weight]:
        """A gate and its up, which have one order of columns."""
        gate, up = (self.stored(scheme, rows, columns) for _ in range(2))
        if isinstance(gate, QuantizedWeight) and isinstance(up, QuantizedWeight):
            up = replace(up, column_order=gate.column_order)
        return gate, up

    def weight(self, rows: int, columns: int) -> Tensor:
        return (self._normal(rows, columns) / math.sqrt(columns)).to(self._dtype)

    def quantized(self, rows: int, columns: int, form: QuantScheme) -> QuantizedWeight:
        assert form.element is not None
        inputs, padding = columns, _PADDING * form.padded
        columns += padding
        if form.element == "e4m3":
            codes = self._normal(rows, columns).to(torch.float8_e4m3fn).view(torch.uint8)
        else:
            codes = self._bytes(0, 256, rows, columns if form.element == "int8" else columns // 2)
        scales = None
        if form.scales == torch.uint8:
            scales = self._bytes(125, 130, rows, ceil_div(columns, form.group))
        elif form.scales is not None:
            scales = (self._normal(rows, ceil_div(columns, form.group)) / 2).exp().to(form.scales)
        weight = QuantizedWeight(
            form.element,
            codes,
            torch.ones(rows),
            self._dtype,
            scales,
            form.group,
            form.activations,
            _INPUT_SCALES.get(form.activations, 1.0),
            padding=padding,
        )
        if form.zero_points:
            groups = ceil_div(columns, form.group)
            zero_points = self._bytes(0, 2 * MIDDLE_CODES[form.element], rows, groups)
            weight = replace(weight, zero_points=zero_points)
        if form.reordered:
            order = torch.randperm(columns, generator=self._generator) % inputs
            weight = replace(weight, column_order=order.int())
        weight.row_scales.div_(weight.dequantize().norm(dim=1).clamp(min=0.5))
        return weight

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _bytes(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, generator=self._generator)
