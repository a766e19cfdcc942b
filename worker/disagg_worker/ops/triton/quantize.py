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
from disagg_worker.ops.quantized import LEAST_INPUT_SCALE, QuantizedWeight
from disagg_worker.ops.triton.rope import store_entries

# cuBLAS wants each group's scales to start at an aligned address.
_ROW_MULTIPLE = 16
_LEAST_COLUMNS, _MOST_COLUMNS = 256, 8192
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
    columns = min(max(triton.next_power_of_2(width), _LEAST_COLUMNS), _MOST_COLUMNS)
    quantize_kernel[(rows,)](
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
        GROUP=weight.group,
        COLUMNS=columns,
        num_warps=max(columns // 1024, 1),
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
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One program takes one row. A token's scale costs a second read, from the cache."""
    row = tl.program_id(0).to(tl.int64)
    real = row < row_count
    if ids is not None:
        row_id = tl.load(ids + row, real, other=-1)
        if (row_id < first_id) | (row_id >= end_id):
            return
    x, codes = x + row * WIDTH, codes + row * WIDTH
    if GROUP:
        for start in range(0, WIDTH, COLUMNS):
            groups = start // GROUP + tl.arange(0, COLUMNS // GROUP)[:, None]
            at = groups * GROUP + tl.arange(0, GROUP)[None, :]
            values = tl.load(x + at, real & (at < WIDTH), other=0.0).to(tl.float32)
            factors = _scale_for(tl.max(tl.abs(values), 1, keep_dims=True), SCHEME)
            tl.store(scales + groups * tl.num_programs(0) + row, factors, groups * GROUP < WIDTH)
            store_entries(codes + at, values * tl.div_rn(1.0, factors), at < WIDTH)
    else:
        if SCHEME == "fp8_static":
            scale = tl.full([], static_scale, tl.float32)
        else:
            largest = tl.zeros([COLUMNS], tl.float32)
            for start in range(0, WIDTH, COLUMNS):
                at = start + tl.arange(0, COLUMNS)
                values = tl.load(x + at, real & (at < WIDTH), other=0.0).to(tl.float32)
                largest = tl.maximum(largest, tl.abs(values))
            scale = _scale_for(tl.max(largest, 0), SCHEME)
        tl.store(scales + row, scale)
        for start in range(0, WIDTH, COLUMNS):
            at = start + tl.arange(0, COLUMNS)
            values = tl.load(x + at, real & (at < WIDTH), other=0.0).to(tl.float32)
            store_entries(codes + at, values * tl.div_rn(1.0, scale), at < WIDTH)


@triton.jit
def _scale_for(largest: tl.tensor, SCHEME: tl.constexpr):
    scale = tl.maximum(largest * _OVER_FP8_MAX, _LEAST_SCALE)
    if SCHEME == "fp8_group_ue8m0":
        bits = scale.to(tl.int32, bitcast=True)
        scale = ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return scale
