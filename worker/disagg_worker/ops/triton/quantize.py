"""Makes activations what a quantized weight wants: rounded to FP8 or int8, by the rule of
`QuantizedWeight.rounded_inputs`, or gathered into the order of its columns."""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.ops.interface import FP8_MAX
from disagg_worker.ops.quantized import (
    ACTIVATION_GROUP,
    INT8_LIMIT,
    LEAST_INPUT_SCALE,
    QuantizedWeight,
)
from disagg_worker.ops.triton.rope import store_entries

# cuBLAS wants each group's scales to start at an aligned address.
_ROW_MULTIPLE = 16
# Sixteen values for each thread of two warps, and so one wide store.
_TILE_VALUES, _WARP_VALUES, _MOST_WARPS = 1024, 512, 16
_OVER_FP8_MAX = tl.constexpr(1 / FP8_MAX)
_OVER_INT8_LIMIT = tl.constexpr(1 / INT8_LIMIT)
# Added to a small float32, it leaves the nearest whole number in the lowest bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_LEAST_SCALE = tl.constexpr(LEAST_INPUT_SCALE)


class Inputs(NamedTuple):
    """A GEMM's activations. Rounded ones are padded with rows of zeros."""

    values: Tensor
    # If rounded: float32 [group, row]. Without groups, a whole row is one.
    scales: Tensor | None = None


def inputs_for(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    ids: Tensor | None = None,
    kept_ids: range = range(0),
) -> Inputs:
    """`x` as the weight wants it. If there are `ids`, a row whose id is not kept is skipped.

    A weight with an order of columns for each expert needs them. It gets a row for each id, so
    neighbouring ids may share a row of `x`."""
    if isinstance(weight, QuantizedWeight) and weight.column_order is not None:
        return Inputs(_gathered(x, weight, ids, kept_ids))
    if isinstance(weight, Tensor) or not weight.has_8_bit_inputs:
        return Inputs(x)
    rows, width = len(x) + -len(x) % _ROW_MULTIPLE, x.shape[1]
    codes = x.new_empty(
        (rows, width), dtype=torch.float8_e4m3fn if weight.has_fp8_inputs else torch.int8
    )
    scales = x.new_empty((triton.cdiv(width, weight.group or width), rows), dtype=torch.float32)
    columns = max(triton.next_power_of_2(width), ACTIVATION_GROUP)
    # A token's scale needs its whole row in one program.
    by_token = weight.activations in ("fp8_token", "int8_token")
    columns = columns if by_token else min(columns, _TILE_VALUES)
    tile_rows = max(_TILE_VALUES // columns, 1)
    quantize_kernel[(rows // tile_rows, triton.cdiv(width, columns))](
        x,
        codes,
        scales,
        ids,
        float(weight.input_scale),
        kept_ids.start,
        kept_ids.stop,
        len(x),
        SCHEME=weight.activations,
        WIDTH=width,
        SPAN=weight.group or columns,
        GROUPS=len(scales),
        ROWS=tile_rows,
        COLUMNS=columns,
        num_warps=min(tile_rows * columns // _WARP_VALUES, _MOST_WARPS),
    )
    return Inputs(codes, scales)


def _gathered(x: Tensor, weight: QuantizedWeight, ids: Tensor | None, kept_ids: range) -> Tensor:
    # In a multiply by heads, each head's features are a row.
    width, depth = weight.shape[1], weight.stored_columns
    rows = x.numel() // width if ids is None else ids.numel()
    out = x.new_empty((rows, depth))
    reorder_kernel[(rows, triton.cdiv(depth, _TILE_VALUES))](
        x,
        out,
        weight.column_order,
        ids,
        kept_ids.start,
        kept_ids.stop,
        SHARING=1 if ids is None else rows // len(x),
        WIDTH=width,
        DEPTH=depth,
        COLUMNS=_TILE_VALUES,
    )
    return out


@triton.jit(do_not_specialize=["first_id", "end_id"])
def reorder_kernel(
    x: tl.tensor,
    out: tl.tensor,
    orders: tl.tensor,
    ids: tl.tensor,
    first_id: tl.tensor,
    end_id: tl.tensor,
    SHARING: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    if ids is not None:
        expert = tl.load(ids + row)
        if (expert < first_id) | (expert >= end_id):
            return
        orders += (expert - first_id) * DEPTH
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sources = tl.load(orders + columns, columns < DEPTH, other=0)
    values = tl.load(x + row // SHARING * WIDTH + sources)
    tl.store(out + row * DEPTH + columns, values, columns < DEPTH)


@triton.jit(do_not_specialize=["first_id", "end_id", "row_count"])
def quantize_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    static_scale: tl.tensor,
    first_id: tl.tensor,
    end_id: tl.tensor,
    row_count: tl.tensor,
    SCHEME: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A tile is [row, group, value]. Each `SPAN` values of a row share a scale."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    groups = tl.program_id(1) * (COLUMNS // SPAN) + tl.arange(0, COLUMNS // SPAN)[None, :, None]
    columns = groups * SPAN + tl.arange(0, SPAN)[None, None, :]
    real, written = rows < row_count, rows >= 0
    if ids is not None:
        row_ids = tl.load(ids + rows, real, other=-1)
        real = (row_ids >= first_id) & (row_ids < end_id)
        written = real
    places = rows * WIDTH + columns
    values = tl.load(x + places, real & (columns < WIDTH), other=0.0).to(tl.float32)
    if SCHEME == "fp8_static":
        factors = tl.full([ROWS, 1, 1], static_scale, tl.float32)
    else:
        factors = _scale_for(tl.max(tl.abs(values), 2, keep_dims=True), SCHEME)
    padded_rows = tl.num_programs(0) * ROWS
    tl.store(scales + groups * padded_rows + rows, factors, written & (groups < GROUPS))
    values, written = values * tl.div_rn(1.0, factors), written & (columns < WIDTH)
    if SCHEME == "int8_token":
        whole = (tl.clamp(values, -127.0, 127.0) + _ROUNDER).to(tl.int32, bitcast=True)
        tl.store(codes + places, whole.to(tl.int8), written)
    else:
        store_entries(codes + places, values, written)


@triton.jit
def _scale_for(largest: tl.tensor, SCHEME: tl.constexpr):
    over_limit = _OVER_INT8_LIMIT if SCHEME == "int8_token" else _OVER_FP8_MAX
    scale = tl.maximum(largest * over_limit, _LEAST_SCALE)
    if SCHEME == "fp8_group_ue8m0":
        bits = scale.to(tl.int32, bitcast=True)
        scale = ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return scale
