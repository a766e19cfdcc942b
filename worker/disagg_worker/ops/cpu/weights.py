"""Packs weights into the panels that the library multiplies by. Quantized ones keep their bits."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_api.sizes import ceil_div
from disagg_worker.ops.cpu import native
from disagg_worker.ops.cpu.arena import Arena
from disagg_worker.ops.cpu.native import Element
from disagg_worker.ops.cpu.recorder import ELEMENTS, Packed, RecordingBackend
from disagg_worker.ops.interface import (
    ExpertWeights,
    PackedExperts,
    PackedWeight,
    Weight,
    require,
)
from disagg_worker.ops.quantized import stacking_key

_SCALE_ELEMENTS = ELEMENTS | {torch.uint8: Element.E8M0, torch.float16: Element.FLOAT16}


def require_pairs(width: int, what: str, setting: str) -> None:
    """The library reads bfloat16 two at a time."""
    if width % 2:
        raise ConfigError(
            f"the cpu kernels need {what} of even width, and one has {width} columns; set "
            f"{setting} to float32"
        )


class Packer(RecordingBackend):
    @cached_property
    def _arena(self) -> Arena:
        return Arena()

    def pack(self, weight: Weight) -> PackedWeight:
        matrix = self._allocate(weight, gated=False, count=1)
        self._fill(matrix, 0, weight)
        return matrix

    def pack_gated(self, gate: Weight, up: Weight) -> PackedWeight:
        matrix = self._allocate(gate, gated=True, count=1)
        self._fill(matrix, 0, gate, up)
        return matrix

    def pack_heads(self, weight: Weight, heads: int) -> PackedWeight:
        rows, rest = divmod(weight.shape[0], heads)
        require(not rest, f"{weight.shape[0]} rows are not {heads} heads")
        matrix = self._allocate(weight[:rows], gated=False, count=heads)
        for head in range(heads):
            self._fill(matrix, head, weight[head * rows : (head + 1) * rows])
        return matrix

    def pack_experts(self, experts: range, read: Callable[[int], ExpertWeights]) -> PackedExperts:
        require(len(experts) > 0 and experts.step == 1, f"a rank cannot have the experts {experts}")
        for index, expert in enumerate(experts):
            weights = read(expert)
            if index == 0:
                gate_up = self._allocate(weights.gate, gated=True, count=len(experts))
                down = self._allocate(weights.down, gated=False, count=len(experts))
            self._fill(gate_up, index, weights.gate, weights.up)
            self._fill(down, index, weights.down)
            del weights  # Before the next one is read.
        return PackedExperts(experts.start, gate_up, down)

    def _allocate(self, weight: Weight, *, gated: bool, count: int) -> PackedWeight:
        layout = _layout(weight, gated)
        memory = self._arena.allocate(count * self._library.disagg_packed_bytes(layout))
        layout.data = memory.data_ptr()
        return PackedWeight(layout.rows, layout.inputs, Packed(memory, layout), gated, count)

    def _fill(self, matrix: PackedWeight, index: int, *weights: Weight) -> None:
        assert isinstance(matrix.data, Packed)
        layout = matrix.data.layout
        for weight in weights:
            alike = bytes(_layout(weight, matrix.gated, layout.data)) == bytes(layout)
            require(alike, "weights that are packed together must have one shape and format")
        require(len(set(map(stacking_key, weights))) == 1, "gate and up differ in column order")
        arrays = [_arrays(weight) for weight in weights]
        sources = [
            native.Source(*(None if array is None else array.data_ptr() for array in parts))
            for parts in arrays
        ]
        self._library.disagg_pack(layout, index, sources[0], sources[-1])


def _arrays(weight: Weight) -> list[Tensor | None]:
    if isinstance(weight, Tensor):
        return [weight.contiguous()]
    parts = (weight.codes, weight.group_scales, weight.zero_points, weight.row_scales)
    return [None if part is None else part.contiguous() for part in (*parts, weight.column_order)]


def _layout(weight: Weight, gated: bool, address: int | None = None) -> native.Matrix:
    rows, inputs = weight.shape
    columns = inputs if isinstance(weight, Tensor) else weight.stored_columns
    require(rows > 0 and columns > 0, f"a weight cannot be {rows} by {columns}")
    layout = native.Matrix(address, rows, columns, gated, inputs, group=columns)
    layout.may_round_inputs = weight.dtype != torch.float32
    if isinstance(weight, Tensor):
        require(weight.dtype in (torch.bfloat16, torch.float32), f"{weight.dtype} is not supported")
        if weight.dtype == torch.bfloat16:
            require_pairs(columns, "bfloat16 weights", "model.dtype")
        layout.element = ELEMENTS[weight.dtype]
        return layout
    layout.element = Element[weight.element.upper()]
    require(weight.codes.dtype == torch.uint8, "codes must be uint8")
    fits = (weight.row_scales.dtype, weight.row_scales.shape) == (torch.float32, (rows,))
    require(fits, "each row needs a float32 scale")
    if (scales := weight.group_scales) is not None:
        require(weight.group > 0 and weight.group % 16 == 0, "a group must be a multiple of 16")
        fits = scales.dtype in _SCALE_ELEMENTS and scales.shape == (
            rows,
            ceil_div(columns, weight.group),
        )
        require(fits, f"{scales.dtype} {tuple(scales.shape)} are not the scales of these groups")
        layout.scale_element, layout.group = _SCALE_ELEMENTS[scales.dtype], weight.group
    if (zeros := weight.zero_points) is not None:
        fits = scales is not None and (zeros.dtype, zeros.shape) == (torch.uint8, scales.shape)
        require(fits, "each group scale needs one uint8 zero point")
        require(weight.element in ("int4", "int8"), f"{weight.element} has no zero points")
        layout.has_zero_points = True
    if (order := weight.column_order) is not None:
        fits = order.dtype == torch.int32 and order.shape == (columns,)
        require(
            fits and bool(0 <= order.min() <= order.max() < inputs), "the column order does not fit"
        )
        layout.has_column_order = True
    require(order is not None or inputs == columns, "padding needs a column order")
    return layout
