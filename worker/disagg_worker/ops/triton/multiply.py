"""The GEMMs that cuBLAS does not do here: by quantized weights (W8A16, W4A16), and per head.

Weights are dequantized in registers. The weight is the dot's left operand, which tensor cores read
from registers and need 64 rows of; a decode step's activations have fewer. `depth` is K.
"""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803, N806

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.ops.quantized import QuantizedWeight
from disagg_worker.ops.triton import rowwise

# Up to here, reading a tile of the weight again from the L2 cache costs less than idle programs.
_DECODE_ROWS = 64
# A shorter split-K slice would cost more to reduce than it saves.
_LEAST_SPLIT_DEPTH = 512


@dataclass(frozen=True, slots=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Decode is memory-bound and prefill compute-bound. Float32 uses no tensor cores.
_DECODE = Tiling(rows=16, columns=64, depth=128, warps=4, stages=4)
_PREFILL = Tiling(rows=128, columns=128, depth=64, warps=8, stages=3)
_FLOAT32 = Tiling(rows=32, columns=64, depth=32, warps=4, stages=2)


def tiling_for(dtype: torch.dtype, *, decode: bool) -> Tiling:
    if dtype == torch.float32:
        return _FLOAT32
    return _DECODE if decode else _PREFILL


def operands(weight: Tensor | QuantizedWeight, tiling: Tiling) -> dict[str, object]:
    """The arguments that every kernel around `product` has."""
    packed = weight if isinstance(weight, QuantizedWeight) else None
    codes = weight.codes if isinstance(weight, QuantizedWeight) else weight
    scales = packed.group_scales if packed else None
    group = packed.group if packed and scales is not None else 0
    return {
        "weight": (codes, scales, packed.row_scales if packed else None),
        "depth": weight.shape[1],
        "code_stride": codes.shape[1],
        "scale_stride": 0 if scales is None else scales.shape[1],
        "ELEMENT": packed.element if packed else "plain",
        "GROUP": group,
        "SPAN": math.gcd(group, tiling.depth),
        "ROWS": tiling.rows,
        "COLUMNS": tiling.columns,
        "DEPTH": tiling.depth,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }


def multiply(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    heads: int,
    add: Tensor | None,
    multiprocessors: int,
) -> Tensor:
    """`weight` has the heads' rows one after another. The result overwrites `add`.

    Decode uses split-K, since it has too few tiles to saturate memory bandwidth."""
    (all_columns, depth), decode = weight.shape, len(x) <= _DECODE_ROWS
    tiling, columns = tiling_for(x.dtype, decode=decode), all_columns // heads
    tiles = (triton.cdiv(len(x), tiling.rows), triton.cdiv(columns, tiling.columns))
    wanted = triton.cdiv(3 * multiprocessors, tiles[1] * heads)
    splits = min(wanted, depth // _LEAST_SPLIT_DEPTH) if decode else 1
    out = x.new_empty((len(x), all_columns)) if add is None else add

    def launch(target: Tensor, addend: Tensor | None, parts: int) -> None:
        multiply_kernel[(*tiles, heads * parts)](
            x, target, addend, len(x), columns, heads, **operands(weight, tiling)
        )

    if splits > 1:
        partials = x.new_empty((len(x), splits, all_columns), dtype=torch.float32)
        launch(partials, None, splits)
        rowwise.add_up(partials, out, add=add)
    else:
        launch(out, add, 1)
    return out


@triton.jit(do_not_specialize=["row_count", "heads"])
def multiply_kernel(
    x: tl.tensor,
    out: tl.tensor,
    add: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    heads: tl.tensor,
    weight: tl.tuple,
    depth: tl.tensor,
    code_stride: tl.tensor,
    scale_stride: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """`out` is [row, split, head, column]. Programs that start together share a weight's tile."""
    head, split = tl.program_id(2) % heads, tl.program_id(2) // heads
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    share = tl.cdiv(tl.cdiv(depth, DEPTH), tl.num_programs(2) // heads)
    result = product(
        x + (tl.minimum(rows, row_count - 1) * heads + head) * depth,
        weight,
        (head * width + tl.minimum(columns, width - 1)).to(tl.int64),
        split * share,
        tl.minimum((split + 1) * share, tl.cdiv(depth, DEPTH)),
        depth,
        code_stride,
        scale_stride,
        ELEMENT,
        GROUP,
        SPAN,
        DEPTH,
    )
    places = (rows * tl.num_programs(2) + tl.program_id(2))[:, None] * width + columns[None, :]
    real = (rows < row_count)[:, None] & (columns < width)[None, :]
    if add is not None:
        result += tl.load(add + places, real).to(tl.float32)
    tl.store(out + places, result, real)


@triton.jit
def product(
    inputs: tl.tensor,
    weight: tl.tuple,
    weight_rows: tl.tensor,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    depth: tl.tensor,
    code_stride: tl.tensor,
    scale_stride: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Float32 [input, weight row], over some tiles of the depth. `inputs` point at real rows.

    Each `SPAN` consecutive values along K share a scale."""
    COLUMNS: tl.constexpr = weight_rows.shape[0]
    CODES: tl.constexpr = DEPTH if ELEMENT == "plain" or ELEMENT == "e4m3" else DEPTH // 2
    codes = weight[0] + weight_rows[:, None] * code_stride
    total = tl.zeros([COLUMNS, inputs.shape[0]], tl.float32)
    for tile in range(first_tile, end_tile):
        along = tile * DEPTH + tl.arange(0, DEPTH)[None, :]
        x = tl.load(inputs[:, None] + along, along < depth, other=0.0)
        places = tile * CODES + tl.arange(0, CODES)[None, :]
        values = _widen(tl.load(codes + places, places < code_stride, other=0), ELEMENT)
        if GROUP:
            groups = tile * (DEPTH // SPAN) + tl.arange(0, DEPTH // SPAN)[None, :]
            if GROUP != SPAN:
                groups //= GROUP // SPAN
            scales = weight[1] + weight_rows[:, None] * scale_stride + groups
            factors = _factors(tl.load(scales, groups < scale_stride, other=0.0))
            values = tl.reshape(values, [COLUMNS, DEPTH // SPAN, SPAN]).to(tl.float32)
            values = tl.reshape(values * factors[:, :, None], [COLUMNS, DEPTH])
        # The precision concerns float32 alone, which would otherwise use TF32.
        total = tl.dot(values.to(x.dtype), tl.trans(x), total, input_precision="ieee")
    if ELEMENT != "plain":
        total *= tl.load(weight[2] + weight_rows)[:, None]
    return tl.trans(total)


@triton.jit
def _widen(codes: tl.tensor, ELEMENT: tl.constexpr):
    """Dequantizes to float16 with bit operations, since integer conversion is slow."""
    if ELEMENT == "plain":
        values = codes
    elif ELEMENT == "e4m3":
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif ELEMENT == "e2m1":
        # As the low bits of the exponent, a code reads as its value over 2**14, subnormals too.
        bits = codes.to(tl.uint16)
        low = ((bits << 9) & 0x0E00) | ((bits << 12) & 0x8000)
        high = ((bits << 5) & 0x0E00) | ((bits << 8) & 0x8000)
        values = tl.interleave(low, high).to(tl.float16, bitcast=True) * 16384.0
    else:
        # From 1024 on, a float16's last bit counts ones.
        bits = codes.to(tl.uint16)
        both = tl.interleave(bits & 15, bits >> 4) | 0x6400
        values = both.to(tl.float16, bitcast=True) - 1032.0
    return values


@triton.jit
def _factors(scales: tl.tensor):
    if scales.dtype == tl.uint8:
        factors = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        factors = scales.to(tl.float32)
    return factors
