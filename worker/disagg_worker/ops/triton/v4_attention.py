"""DeepSeek-V4's sparse attention. Each token reads different KV rows, so a program takes one
token, and a tile's lines are its heads (MQA)."""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803, N806

import math

import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.interface import Compressor, KVCache, RopeTables
from disagg_worker.ops.triton.attention import absorb
from disagg_worker.ops.triton.card import LEAST_TILE
from disagg_worker.ops.triton.v4_compress import (
    normalized,
    paged,
    row_places,
    row_sizes,
    turned,
)

_LOG2_E = tl.constexpr(math.log2(math.e))


def attend(
    queries: Tensor,
    sinks: Tensor,
    window: KVCache,
    rope: RopeTables,
    batch: InputBatch,
    norm_epsilon: float,
    pooled: Compressor | None,
    selection: Tensor | None,
) -> Tensor:
    out = queries.new_empty(queries.shape)
    narrow = max(queries.element_size(), window.data.element_size()) == 2
    lines = 32 if narrow and len(sinks) > LEAST_TILE else LEAST_TILE
    sparse_attention_kernel[len(queries), triton.cdiv(len(sinks), lines)](
        queries,
        out,
        sinks,
        *paged(window, batch),
        *(paged(pooled.rows, batch) if pooled else (None, 0, None)),
        selection,
        batch.block_tables,
        batch.positions,
        rope.cos,
        rope.sin,
        float(norm_epsilon),
        **row_sizes(window, rope),
        BLOCK_TOKENS=window.data.shape[3],
        WINDOW=window.attention_window.window,
        RATIO=pooled.ratio if pooled else 0,
        COUNT=0 if selection is None else selection.shape[1],
        HEADS=len(sinks),
        LINES=lines,
        KEYS=32 if narrow else LEAST_TILE,
        num_warps=8,
    )
    return out


@triton.jit
def sparse_attention_kernel(
    queries: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    window_stride: tl.tensor,
    window_tables: tl.tensor,
    pooled: tl.tensor,
    pooled_stride: tl.tensor,
    pooled_tables: tl.tensor,
    selection: tl.tensor,
    block_tables: tl.tensor,
    positions: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    WINDOW: tl.constexpr,
    RATIO: tl.constexpr,
    COUNT: tl.constexpr,
    HEADS: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """The softmax is in base 2. A padded row reads nothing, and gives zeros."""
    row = tl.program_id(0).to(tl.int64)
    table, position = tl.load(window_tables + row), tl.load(positions + row)
    end = tl.where(table < 0, 0, position + 1)
    heads, features = tl.program_id(1) * LINES + tl.arange(0, LINES), tl.arange(0, PADDED)[None, :]
    lines = (row * HEADS + heads[:, None]) * WIDTH + features
    real = (heads < HEADS)[:, None] & (features < WIDTH)
    q = tl.load(queries + lines, real, other=0.0)
    unit = normalized(q.to(tl.float32), epsilon, WIDTH)
    q = turned(unit, cosines, sines, position, 1.0, WIDTH, PAIRS).to(q.dtype)

    # The attention sink is the online softmax's first term.
    best = tl.load(sinks + heads, heads < HEADS, other=0.0) * _LOG2_E
    total = tl.full([LINES], 1.0, tl.float32)
    mixed = tl.zeros([LINES, PADDED], tl.float32)
    for start in range(tl.maximum(end - WINDOW, 0), end, KEYS):
        entries = start + tl.arange(0, KEYS)
        live = entries < end
        places = row_places(block_tables + table, entries, live, window_stride, BLOCK_TOKENS, WIDTH)
        best, total, mixed = _meet(q, window + places, live, best, total, mixed, WIDTH)
    if pooled is not None:
        blocks, count = block_tables + tl.load(pooled_tables + row), end // RATIO
        if selection is not None:
            count = tl.minimum(count, COUNT)
        for start in range(0, count, KEYS):
            entries = start + tl.arange(0, KEYS)
            live = entries < count
            if selection is not None:
                entries = tl.load(selection + row * COUNT + entries, live, other=0)
            places = row_places(blocks, entries, live, pooled_stride, BLOCK_TOKENS // RATIO, WIDTH)
            best, total, mixed = _meet(q, pooled + places, live, best, total, mixed, WIDTH)
    mixed = turned(mixed / total[:, None], cosines, sines, position, -1.0, WIDTH, PAIRS)
    tl.store(out + lines, mixed, real)


@triton.jit
def _meet(
    q: tl.tensor,
    starts: tl.tensor,
    live: tl.tensor,
    best: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    WIDTH: tl.constexpr,
):
    SCALE: tl.constexpr = _LOG2_E * WIDTH**-0.5
    features = tl.arange(0, q.shape[1])[None, :]
    rows = tl.load(starts[:, None] + features, live[:, None] & (features < WIDTH), other=0.0)
    rows = rows.to(q.dtype)
    scores = tl.where(
        live[None, :], tl.dot(q, tl.trans(rows), input_precision="ieee"), -float("inf")
    )
    return absorb(scores, SCALE, rows, best, total, mixed)
