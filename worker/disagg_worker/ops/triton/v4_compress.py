"""Writes DeepSeek-V4's caches: the sliding window, the compressor's tail and its rows.

The window's kernel also writes the keys of V3.2's indexer.
"""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803, N806

import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.interface import Compressor, KVCache, LayerNorm, Norm, RopeTables
from disagg_worker.ops.triton.attention import NO_SCORE
from disagg_worker.ops.triton.card import tile_side
from disagg_worker.ops.triton.rope import store_entries

_MEMBERS_AT_ONCE = 4


def paged(cache: KVCache, batch: InputBatch) -> tuple[Tensor, int, Tensor]:
    """The arguments that say where a cache's rows are: its data, stride and each row's table."""
    return cache.data, cache.data.stride(0), batch.table_offsets[cache.group]


def row_sizes(cache: KVCache, rope: RopeTables) -> dict[str, int]:
    width = cache.data.shape[-1]
    return {"WIDTH": width, "PADDED": tile_side(width), "PAIRS": rope.cos.shape[1]}


def cache_rows(
    x: Tensor, norm: Norm | LayerNorm, rope: RopeTables, window: KVCache, batch: InputBatch
) -> None:
    window_row_kernel[(len(x),)](
        x,
        *paged(window, batch),
        batch.block_tables,
        batch.positions,
        norm.weight,
        norm.bias if isinstance(norm, LayerNorm) else None,
        float(norm.epsilon),
        rope.cos,
        rope.sin,
        **row_sizes(window, rope),
        BLOCK_TOKENS=window.data.shape[3],
        num_warps=1,
    )


def compress(x: Tensor, compressor: Compressor, rope: RopeTables, batch: InputBatch) -> None:
    tail, block_tokens = paged(compressor.tail, batch), compressor.tail.data.shape[3]
    tail_kernel[(len(x),)](
        x,
        *tail,
        batch.block_tables,
        batch.positions,
        WIDTH=x.shape[1],
        PADDED=triton.next_power_of_2(x.shape[1]),
        BLOCK_TOKENS=block_tokens,
        num_warps=2,
    )
    pooled_row_kernel[(len(x),)](
        *tail,
        *paged(compressor.rows, batch),
        batch.block_tables,
        batch.positions,
        compressor.bias,
        compressor.norm.weight,
        float(compressor.norm.epsilon),
        rope.cos,
        rope.sin,
        **row_sizes(compressor.rows, rope),
        BLOCK_TOKENS=block_tokens,
        RATIO=compressor.ratio,
        GROUPS=2 if compressor.overlaps else 1,
        MEMBERS=_MEMBERS_AT_ONCE,
    )


@triton.jit
def window_row_kernel(
    x: tl.tensor,
    window: tl.tensor,
    stride: tl.tensor,
    tables: tl.tensor,
    block_tables: tl.tensor,
    positions: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    table, position = tl.load(tables + row), tl.load(positions + row)
    if table < 0:
        return
    features = tl.arange(0, PADDED)[None, :]
    real = features < WIDTH
    values = tl.load(x + row * WIDTH + features, real, other=0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(real, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
    values = normalized(values, epsilon, WIDTH) * tl.load(weight + features, real, other=0.0)
    if bias is not None:
        values += tl.load(bias + features, real, other=0.0)
    values = turned(values, cosines, sines, position, 1.0, WIDTH, PAIRS)
    place = row_places(block_tables + table, position, True, stride, BLOCK_TOKENS, WIDTH)
    store_entries(window + place + features, values, real)


@triton.jit
def tail_kernel(
    x: tl.tensor,
    tail: tl.tensor,
    stride: tl.tensor,
    tables: tl.tensor,
    block_tables: tl.tensor,
    positions: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    table, position = tl.load(tables + row), tl.load(positions + row)
    if table < 0:
        return
    features = tl.arange(0, PADDED)
    values = tl.load(x + row * WIDTH + features, features < WIDTH)
    place = row_places(block_tables + table, position, True, stride, BLOCK_TOKENS, WIDTH)
    tl.store(tail + place + features, values, features < WIDTH)


@triton.jit
def pooled_row_kernel(
    tail: tl.tensor,
    tail_stride: tl.tensor,
    tail_tables: tl.tensor,
    rows: tl.tensor,
    rows_stride: tl.tensor,
    rows_tables: tl.tensor,
    block_tables: tl.tensor,
    positions: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
):
    """An online softmax for each feature, over the tokens of `GROUPS` groups."""
    row = tl.program_id(0)
    table, end = tl.load(tail_tables + row), tl.load(positions + row) + 1
    if (table < 0) | (end % RATIO != 0):
        return
    VALUES: tl.constexpr = GROUPS * WIDTH
    features = tl.arange(0, PADDED)[None, :]
    real = features < WIDTH
    best = tl.full([1, PADDED], NO_SCORE, tl.float32)
    total = tl.zeros([1, PADDED], tl.float32)
    mixed = tl.zeros([1, PADDED], tl.float32)
    for start in range(0, GROUPS * RATIO, MEMBERS):
        members = start + tl.arange(0, MEMBERS)[:, None]
        tokens = end - GROUPS * RATIO + members
        live = (tokens >= 0) & (tokens < end)
        columns = members // RATIO * WIDTH + features
        places = row_places(
            block_tables + table, tokens, live, tail_stride, BLOCK_TOKENS, 2 * VALUES
        )
        values = tl.load(tail + places + columns, live & real, other=0.0)
        scores = tl.load(tail + places + VALUES + columns, live & real, other=0.0)
        scores += tl.load(bias + members % RATIO * VALUES + columns, live & real, other=0.0)
        scores = tl.where(live, scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 0, keep_dims=True))
        shares, fade = tl.exp(scores - new_best), tl.exp(best - new_best)
        total = total * fade + tl.sum(shares, 0, keep_dims=True)
        mixed = mixed * fade + tl.sum(shares * values, 0, keep_dims=True)
        best = new_best
    pooled = normalized(mixed / total, epsilon, WIDTH) * tl.load(weight + features, real, 0.0)
    pooled = turned(pooled, cosines, sines, end - RATIO, 1.0, WIDTH, PAIRS)
    blocks = block_tables + tl.load(rows_tables + row)
    place = row_places(blocks, end // RATIO - 1, True, rows_stride, BLOCK_TOKENS // RATIO, WIDTH)
    store_entries(rows + place + features, pooled, real)


@triton.jit
def row_places(
    table: tl.tensor,
    entries: tl.tensor,
    live: tl.tensor,
    stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The offsets in the cache of a sequence's `entries`."""
    blocks = tl.load(table + entries // BLOCK_ROWS, live, other=0)
    return blocks.to(tl.int64) * stride + entries % BLOCK_ROWS * WIDTH


@triton.jit
def normalized(lines: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr):
    return lines * tl.rsqrt(tl.sum(lines * lines, 1, keep_dims=True) / WIDTH + epsilon)


@triton.jit
def turned(
    lines: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    position: tl.tensor,
    direction: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
):
    LINES: tl.constexpr = lines.shape[0]
    PADDED: tl.constexpr = lines.shape[1]
    pairs = tl.arange(0, PADDED // 2)[None, :] - (WIDTH // 2 - PAIRS)
    angles, turns = position.to(tl.int64) * PAIRS + pairs, (pairs >= 0) & (pairs < PAIRS)
    cos = tl.load(cosines + angles, turns, other=1.0)
    sin = tl.load(sines + angles, turns, other=0.0) * direction
    even, odd = tl.split(tl.reshape(lines, [LINES, PADDED // 2, 2]))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), [LINES, PADDED])
