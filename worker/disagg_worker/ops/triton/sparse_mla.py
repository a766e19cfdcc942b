"""MLA over each token's own picks. A program takes one token, and a tile's lines are its heads.

A step with too few tokens to fill the card also splits their picks (split-KV). That follows from
the step's size alone, so it needs no plan, and one CUDA graph serves every length.
"""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803, N806

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.interface import KVCache, KvScales
from disagg_worker.ops.triton.attention import NO_SCORE, HeadShape, absorb, load_queries, read_tile
from disagg_worker.ops.triton.card import Card, tile_side
from disagg_worker.ops.triton.v4_compress import row_places

_MAX_SPLITS = 16


def attend(
    queries: Tensor,
    picks: Tensor,
    cache: KVCache,
    batch: InputBatch,
    scale: float,
    latent: int,
    card: Card,
) -> Tensor:
    """`picks` are int32."""
    layer, (rows, count) = HeadShape.of(queries, cache, latent), picks.shape
    tiling, (block_tokens, key_dim) = layer.tiling(1, card, decode=True), cache.data.shape[3:]
    programs, key_scale = rows * layer.programs(1, tiling), (cache.scales or KvScales()).key
    fill = card.multiprocessors // max(programs, 1)
    splits = max(min(fill, triton.cdiv(count, tiling.keys), _MAX_SPLITS), 1)
    out = queries.new_empty((rows, layer.heads * latent))
    lines = rows * layer.heads * splits if splits > 1 else 1
    partials = queries.new_empty((lines, latent), dtype=torch.float32)
    log_sums = queries.new_empty(lines, dtype=torch.float32)
    shape = {"HEAD_DIM": latent, "WIDTH": tile_side(latent)}
    sparse_mla_kernel[programs, splits](
        queries,
        picks,
        cache.data,
        out,
        partials,
        log_sums,
        batch.positions,
        batch.table_offsets[cache.group],
        batch.block_tables,
        cache.data.stride(0),
        scale * key_scale * math.log2(math.e),
        float(key_scale),
        **shape,
        HEADS=layer.heads,
        TAIL=key_dim - latent,
        TAIL_WIDTH=tile_side(key_dim - latent),
        COUNT=count,
        BLOCK_TOKENS=block_tokens,
        LINES=tiling.lines,
        KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=tiling.registers,
    )
    if splits > 1:
        sparse_merge_kernel[(rows * layer.heads,)](
            partials, log_sums, out, splits, **shape, SPLITS=_MAX_SPLITS
        )
    return out


@triton.jit
def sparse_mla_kernel(
    queries: tl.tensor,
    picks: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    row_tables: tl.tensor,
    block_tables: tl.tensor,
    block_stride: tl.tensor,
    score_scale: tl.tensor,
    value_scale: tl.tensor,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """The softmax is in base 2. A padded row reads nothing, and gives zeros."""
    KEY_DIM: tl.constexpr = HEAD_DIM + TAIL
    TILES: tl.constexpr = (HEADS + LINES - 1) // LINES
    row = (tl.program_id(0) // TILES).to(tl.int64)
    heads = tl.program_id(0) % TILES * LINES + tl.arange(0, LINES)
    lines, is_head = row * HEADS + heads, (heads < HEADS)[:, None]
    features, tail = tl.arange(0, WIDTH)[None, :], HEAD_DIM + tl.arange(0, TAIL_WIDTH)[None, :]
    real = is_head & (features < HEAD_DIM)
    starts = queries + lines[:, None] * KEY_DIM
    q = load_queries(starts + features, real, cache)
    q_tail = load_queries(starts + tail, is_head & (tail < KEY_DIM), cache)

    table = tl.load(row_tables + row)
    count = tl.where(table < 0, 0, tl.minimum(tl.load(positions + row) + 1, COUNT))
    split, splits = tl.program_id(1), tl.num_programs(1)
    share = tl.cdiv(count, splits * KEYS) * KEYS
    best = tl.full([LINES], NO_SCORE, tl.float32)
    total = tl.zeros([LINES], tl.float32)
    mixed = tl.zeros([LINES, WIDTH], tl.float32)
    for start in range(split * share, tl.minimum((split + 1) * share, count), KEYS):
        index = start + tl.arange(0, KEYS)
        live = index < count
        keys = tl.load(picks + row * COUNT + index, live, other=0)
        places = row_places(block_tables + table, keys, live, block_stride, BLOCK_TOKENS, KEY_DIM)
        scores, v = read_tile(q, q_tail, cache + places[:, None], live[:, None], HEAD_DIM, TAIL, 0)
        scores = tl.where(live[None, :], scores, -float("inf"))
        best, total, mixed = absorb(scores, score_scale, v, best, total, mixed)

    total = tl.where(total == 0, 1.0, total)
    mixed *= (value_scale / total)[:, None]
    if splits == 1:
        tl.store(out + lines[:, None] * HEAD_DIM + features, mixed, real)
    else:
        kept = lines * splits + split
        tl.store(partials + kept[:, None] * HEAD_DIM + features, mixed, real)
        tl.store(log_sums + kept, best + tl.log2(total), heads < HEADS)


@triton.jit(do_not_specialize=["splits"])
def sparse_merge_kernel(
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Merges one head's splits, weighted by their log-sum-exp."""
    line, split, features = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    kept, real = line * splits + split, features < HEAD_DIM
    sums = tl.load(log_sums + kept, split < splits, other=-float("inf"))
    places = partials + kept[:, None] * HEAD_DIM + features[None, :]
    parts = tl.load(places, (split < splits)[:, None] & real[None, :], other=0.0)
    weights = tl.exp2(sums - tl.max(sums, 0))
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + line * HEAD_DIM + features, merged, real)
