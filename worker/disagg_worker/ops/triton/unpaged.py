"""Around a library's unpaged attention: gathering its KV from blocks, and merging its results."""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.ops.interface import KVCache, KvScales

_TILE_VALUES = 4096


def gather_kv(
    cache: KVCache, table: Tensor, positions: range, rows: int, dtype: torch.dtype
) -> Tensor:
    _, parts, heads, block_tokens, width = cache.data.shape
    out, scales = table.new_empty((parts, rows, heads, width), dtype=dtype), cache.scales
    # The largest power of two that divides the width wastes no thread: 64 of MLA's 576.
    columns = min(width & -width, 128)
    tile_rows = _TILE_VALUES // 128
    gather_kernel[triton.cdiv(rows, tile_rows), parts * heads, width // columns](
        cache.data,
        table,
        out,
        cache.data.stride(0),
        positions.start,
        len(positions),
        rows,
        float((scales or KvScales()).key),
        float((scales or KvScales()).value),
        HEADS=heads,
        WIDTH=width,
        BLOCK_TOKENS=block_tokens,
        ROWS=tile_rows,
        COLUMNS=columns,
    )
    return out


def merge_attention(
    first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, heads, width = first.shape
    out = first.new_empty(first.shape, dtype=torch.float32)
    lse = out.new_empty((tokens, heads))
    columns = triton.next_power_of_2(width)
    lines = max(_TILE_VALUES // columns, 1)
    lse_merge_kernel[(triton.cdiv(tokens * heads, lines),)](
        first.contiguous(),
        second.contiguous(),
        out,
        first_lse,
        second_lse,
        lse,
        *first_lse.stride(),
        *second_lse.stride(),
        tokens * heads,
        HEADS=heads,
        WIDTH=width,
        LINES=lines,
        COLUMNS=columns,
    )
    return out, lse


@triton.jit(do_not_specialize=["table", "start", "count", "row_count"])
def gather_kernel(
    cache: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    block_stride: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    row_count: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A plane is one head's keys or values."""
    rows, plane = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    position = start + rows
    block = tl.load(table + position // BLOCK_TOKENS, rows < count, other=0).to(tl.int64)
    entry = block * block_stride + (plane * BLOCK_TOKENS + position % BLOCK_TOKENS) * WIDTH
    values = tl.load(cache + entry + columns, rows < count, other=0.0).to(tl.float32)
    values *= tl.where(plane < HEADS, key_scale, value_scale)
    line = (plane // HEADS * row_count + rows).to(tl.int64) * HEADS + plane % HEADS
    tl.store(out + line * WIDTH + columns, values, rows < row_count)


@triton.jit(
    do_not_specialize=[
        *("first_lse", "first_row_stride", "first_head_stride"),
        *("second_lse", "second_row_stride", "second_head_stride", "line_count"),
    ]
)
def lse_merge_kernel(
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    first_lse: tl.tensor,
    second_lse: tl.tensor,
    out_lse: tl.tensor,
    first_row_stride: tl.tensor,
    first_head_stride: tl.tensor,
    second_row_stride: tl.tensor,
    second_head_stride: tl.tensor,
    line_count: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A line is one head of one token."""
    lines = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)
    row, head, real = lines // HEADS, lines % HEADS, lines < line_count
    a = tl.load(first_lse + row * first_row_stride + head * first_head_stride, real, other=0.0)
    b = tl.load(second_lse + row * second_row_stride + head * second_head_stride, real, other=0.0)
    most = tl.maximum(a, b)
    a, b = tl.exp(a - most), tl.exp(b - most)
    tl.store(out_lse + lines, most + tl.log(a + b), real)
    columns = tl.arange(0, COLUMNS)[None, :]
    places, wanted = lines[:, None] * WIDTH + columns, real[:, None] & (columns < WIDTH)
    merged = tl.load(first + places, wanted).to(tl.float32) * (a / (a + b))[:, None]
    merged += tl.load(second + places, wanted).to(tl.float32) * (b / (a + b))[:, None]
    tl.store(out + places, merged, wanted)
