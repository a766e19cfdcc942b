"""Our own GEMMs: by quantized weights (W8A8, W8A16, W4A16), per head, and with a float32 result.

FP8 and int8 activations go to those tensor cores. For others, weights are dequantized in registers.
The weight is the dot's left operand, which tensor cores read from registers and need 64 rows of; a
decode step's activations have fewer. `depth` is K, with any padding.
"""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803, N806

import math
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.ops.quantized import ACTIVATION_GROUP, QuantizedWeight
from disagg_worker.ops.triton import rowwise
from disagg_worker.ops.triton.quantize import Inputs, inputs_for

# A shorter split-K slice would cost more to reduce than it saves.
_LEAST_SPLIT_DEPTH = 256
# A weight with too few large tiles for the card keeps the middle tiling up to this many rows.
_SMALL_WEIGHT_ROWS = 256


@dataclass(frozen=True, slots=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    # The programs that keep one multiprocessor busy.
    resident: int

    def splits(self, programs: int, depth: int, multiprocessors: int) -> int:
        """Into how many slices to cut K, so that `programs` fill the card in one wave."""
        wanted = min(self.resident * multiprocessors // programs, depth // _LEAST_SPLIT_DEPTH)
        steps = triton.cdiv(depth, self.depth)
        return int(triton.cdiv(steps, triton.cdiv(steps, max(wanted, 1))))


# Decode is memory-bound and prefill compute-bound. Between them, dequantizing is the cost, so one
# tile should hold all the rows. Float32 uses no tensor cores.
DECODE = Tiling(rows=16, columns=64, depth=128, warps=4, stages=4, resident=3)
MIDDLE = Tiling(rows=64, columns=64, depth=64, warps=4, stages=4, resident=2)
PREFILL = Tiling(rows=128, columns=128, depth=64, warps=8, stages=3, resident=1)
_FLOAT32 = Tiling(rows=32, columns=64, depth=32, warps=4, stages=2, resident=2)


def warm_up_rows(most: int) -> list[int]:
    """Row counts that between them compile every GEMM that up to `most` rows can launch.

    A dense tiling starts just past a power of four, and an experts' one lasts for more than a
    factor of four. Split-K and the residual are arguments, and compile nothing more."""
    starts = (4**power + 1 for power in range(1, most.bit_length()))
    return sorted({1, most, *(rows for rows in starts if rows < most)})


def tiling_for(inputs: Inputs, wanted: Tiling) -> Tiling:
    if inputs.scales is not None:
        return replace(wanted, depth=ACTIVATION_GROUP)
    return _FLOAT32 if inputs.values.dtype == torch.float32 else wanted


def operands(inputs: Inputs, weight: Tensor | QuantizedWeight, tiling: Tiling) -> dict[str, object]:
    """The arguments that every kernel around `product` has."""
    codes_as = None if inputs.scales is None else inputs.values.dtype
    return _weight_operands(weight, tiling.depth, codes_as) | {
        "x": inputs.values,
        "x_scales": inputs.scales,
        "x_scale_stride": 0 if inputs.scales is None else inputs.scales.shape[1],
        "ROWS": tiling.rows,
        "COLUMNS": tiling.columns,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }


def _weight_operands(
    weight: Tensor | QuantizedWeight, tile_depth: int, codes_as: torch.dtype | None = None
) -> dict[str, object]:
    packed = weight if isinstance(weight, QuantizedWeight) else None
    codes = weight.codes if isinstance(weight, QuantizedWeight) else weight
    codes = codes if codes_as is None else codes.view(codes_as)
    scales = packed.group_scales if packed else None
    group = packed.group if packed and scales is not None else 0
    row_scales, zero_points = (packed.row_scales, packed.zero_points) if packed else (None, None)
    return {
        "weight": (codes, scales, row_scales, zero_points),
        "depth": packed.stored_columns if packed else weight.shape[1],
        "code_stride": codes.shape[1],
        "scale_stride": 0 if scales is None else scales.shape[1],
        "ELEMENT": packed.element if packed else "plain",
        "GROUP": group,
        "SPAN": math.gcd(group, tile_depth),
        "DEPTH": tile_depth,
    }


def room_for_splits(x: Tensor, rows: int, splits: int, width: int) -> Tensor:
    """Split-K's partial sums. Without a split it is empty, and the kernel is still the same."""
    return x.new_empty((rows, splits if splits > 1 else 0, width), dtype=torch.float32)


def multiply(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    heads: int,
    out: Tensor,
    multiprocessors: int,
    *,
    add: bool,
) -> None:
    """Writes the product to `out`, or adds it. `weight` has the heads' rows one after another."""
    (all_columns, depth), rows, inputs = weight.shape, len(x), inputs_for(x, weight)
    columns = all_columns // heads
    large_tiles = heads * triton.cdiv(columns, PREFILL.columns)
    small = 2 * large_tiles * PREFILL.splits(large_tiles, depth, multiprocessors) < multiprocessors
    middle_rows = _SMALL_WEIGHT_ROWS if small else MIDDLE.rows
    wanted = DECODE if rows <= DECODE.rows else MIDDLE if rows <= middle_rows else PREFILL
    tiling = tiling_for(inputs, wanted)
    tiles = (triton.cdiv(rows, tiling.rows), triton.cdiv(columns, tiling.columns))
    splits = tiling.splits(max(math.prod(tiles) * heads, 1), depth, multiprocessors)
    partials = room_for_splits(x, rows, splits, all_columns)
    multiply_kernel[(*tiles, heads * splits)](
        out,
        partials,
        int(add and splits == 1),
        rows,
        columns,
        heads,
        **operands(inputs, weight, tiling),
    )
    if splits > 1:
        rowwise.add_up(partials, out, add=out if add else None)


def dequantize(weight: QuantizedWeight, out: Tensor) -> None:
    """Writes the columns as they are stored, which is how `inputs_for` orders the inputs."""
    width, depth, tile_rows, tile_depth = weight.shape[0], weight.stored_columns, 16, 256
    dequantize_kernel[(triton.cdiv(depth, tile_depth), triton.cdiv(width, tile_rows))](
        out, width, **_weight_operands(weight, tile_depth), COLUMNS=tile_rows
    )


@triton.jit(do_not_specialize=["add", "row_count", "heads"])
def multiply_kernel(
    out: tl.tensor,
    partials: tl.tensor,
    add: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    heads: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    x_scale_stride: tl.tensor,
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
    """Writes `out`, which is [row, head, column], or else [row, split, head, column] `partials`.

    Programs that start together share a weight's tile."""
    head, splits = tl.program_id(2) % heads, tl.num_programs(2) // heads
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    result = product(
        x,
        x_scales,
        x_scale_stride,
        tl.minimum(rows, row_count - 1) * heads + head,
        weight,
        (head * width + tl.minimum(columns, width - 1)).to(tl.int64),
        tl.program_id(2) // heads,
        splits,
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
    result += tl.load(out + places, real & (add != 0), other=0.0).to(tl.float32)
    if splits > 1:
        tl.store(partials + places, result, real)
    else:
        tl.store(out + places, result, real)


@triton.jit(do_not_specialize=["width"])
def dequantize_kernel(
    out: tl.tensor,
    width: tl.tensor,
    weight: tl.tuple,
    depth: tl.tensor,
    code_stride: tl.tensor,
    scale_stride: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    tile, wanted = tl.program_id(0), tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    rows = tl.minimum(wanted, width - 1)
    values = _weight_tile(
        weight, rows, tile, code_stride, scale_stride, ELEMENT, GROUP, SPAN, DEPTH
    )
    values = values.to(tl.float32) * tl.load(weight[2] + rows)[:, None]
    along = tile * DEPTH + tl.arange(0, DEPTH)[None, :]
    tl.store(
        out + rows[:, None] * depth + along, values, (wanted < width)[:, None] & (along < depth)
    )


@triton.jit
def product(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_scale_stride: tl.tensor,
    x_rows: tl.tensor,
    weight: tl.tuple,
    weight_rows: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    depth: tl.tensor,
    code_stride: tl.tensor,
    scale_stride: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Float32 [x row, weight row], over one split of the depth. All those rows must be real."""
    tiles = tl.cdiv(depth, DEPTH)
    share = tl.cdiv(tiles, splits)
    SUM: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros([weight_rows.shape[0], x_rows.shape[0]], SUM)
    for tile in range(split * share, tl.minimum((split + 1) * share, tiles)):
        along = tile * DEPTH + tl.arange(0, DEPTH)[None, :]
        inputs = tl.trans(tl.load(x + x_rows[:, None] * depth + along, along < depth, other=0.0))
        if x_scales is None:
            values = _weight_tile(
                weight, weight_rows, tile, code_stride, scale_stride, ELEMENT, GROUP, SPAN, DEPTH
            )
            # The precision concerns float32 alone, which would otherwise use TF32.
            total = tl.dot(values.to(inputs.dtype), inputs, total, input_precision="ieee")
        else:
            codes = weight[0] + weight_rows[:, None] * code_stride + along
            values = tl.load(codes, along < depth, other=0.0)
            if GROUP:  # A tile is one group, of the weight and of `x`.
                ours = _factors(tl.load(weight[1] + weight_rows * scale_stride + tile))
                theirs = tl.load(x_scales + tile * x_scale_stride + x_rows.to(tl.int32))
                total += tl.dot(values, inputs) * ours[:, None] * theirs[None, :]
            elif ELEMENT == "int8":
                total = tl.dot(values, inputs, total, out_dtype=tl.int32)
            else:
                # Hopper's FP8 tensor cores add with too few bits for more than a tile.
                total = tl.dot(values, inputs, total, max_num_imprecise_acc=DEPTH)
    if x_scales is not None and not GROUP:
        total = total.to(tl.float32) * tl.load(x_scales + x_rows)[None, :]
    if ELEMENT != "plain":
        total *= tl.load(weight[2] + weight_rows)[:, None]
    return tl.trans(total)


@triton.jit
def _weight_tile(
    weight: tl.tuple,
    rows: tl.tensor,
    tile: tl.tensor,
    code_stride: tl.tensor,
    scale_stride: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """[row, DEPTH] values, but for their rows' scales. Each `SPAN` along K share a group's."""
    COLUMNS: tl.constexpr = rows.shape[0]
    CODES: tl.constexpr = DEPTH // 2 if ELEMENT == "e2m1" or ELEMENT == "int4" else DEPTH
    places = tile * CODES + tl.arange(0, CODES)[None, :]
    codes = weight[0] + rows[:, None] * code_stride + places
    values = _widen(tl.load(codes, places < code_stride, other=0), ELEMENT)
    if GROUP:
        groups = tile * (DEPTH // SPAN) + tl.arange(0, DEPTH // SPAN)[None, :]
        if GROUP != SPAN:
            groups //= GROUP // SPAN
        cells, stored = rows[:, None] * scale_stride + groups, groups < scale_stride
        factors = _factors(tl.load(weight[1] + cells, stored, other=0.0))
        values = tl.reshape(values, [COLUMNS, DEPTH // SPAN, SPAN])
        if weight[3] is not None:
            MIDDLE_CODE: tl.constexpr = 8 if ELEMENT == "int4" else 128
            zero_points = tl.load(weight[3] + cells, stored, other=0).to(tl.float16)
            values += (MIDDLE_CODE - zero_points)[:, :, None]
        values = values.to(tl.float32)
        values = tl.reshape(values * factors[:, :, None], [COLUMNS, DEPTH])
    return values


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
    elif ELEMENT == "int8":
        # From 1024 on, a float16's last bit counts ones. Flipping the sign bit adds 128.
        values = (codes.to(tl.uint16) ^ 0x6480).to(tl.float16, bitcast=True) - 1152.0
    else:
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
