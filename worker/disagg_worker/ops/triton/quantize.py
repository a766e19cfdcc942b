"""Rounds activations to FP8, by the rule of `QuantizedWeight.rounded_inputs`."""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.ops.interface import FP8_MAX
from disagg_worker.ops.quantized import ACTIVATION_GROUP, LEAST_INPUT_SCALE, QuantizedWeight
from disagg_worker.ops.triton.rope import store_entries

# cuBLAS wants each group's scales to start at an aligned address.
_ROW_MULTIPLE = 16
# Sixteen values for each thread of two warps, and so one wide store.
_TILE_VALUES, _WARP_VALUES, _MOST_WARPS = 1024, 512, 16
_OVER_FP8_MAX = tl.constexpr(1 / FP8_MAX)
_LEAST_SCALE = tl.constexpr(LEAST_INPUT_SCALE)


class Inputs(NamedTuple):
    """A GEMM's activations. FP8 ones are padded with rows of zeros."""

    values: Tensor
    # For FP8: float32 [group, row]. Without groups, a whole row is one.
    scales: Tensor | None = None


def inputs_for(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    ids: Tensor | None = None,
    kept_ids: range = range(0),
) -> Inputs:
    """`x` as the weight wants it. If there are `ids`, a row whose id is not kept is skipped."""
    if isinstance(weight, Tensor) or not weight.has_fp8_inputs:
        return Inputs(x)
    rows, width = len(x) + -len(x) % _ROW_MULTIPLE, x.shape[1]
    codes = x.new_empty((rows, width), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((triton.cdiv(width, weight.group or width), rows), dtype=torch.float32)
    columns = max(triton.next_power_of_2(width), ACTIVATION_GROUP)
    # A token's scale needs its whole row in one program.
    columns = columns if weight.activations == "fp8_token" else min(columns, _TILE_VALUES)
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
    store_entries(codes + places, values * tl.div_rn(1.0, factors), written & (columns < WIDTH))


@triton.jit
def _scale_for(largest: tl.tensor, SCHEME: tl.constexpr):
    scale = tl.maximum(largest * _OVER_FP8_MAX, _LEAST_SCALE)
    if SCHEME == "fp8_group_ue8m0":
        bits = scale.to(tl.int32, bitcast=True)
        scale = ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return scale
