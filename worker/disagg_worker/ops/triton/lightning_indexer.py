"""The lightning indexer: top-k of the rows that each token sees. In DeepSeek-V4 a row stands for
`ratio` tokens, and in V3.2 and GLM-5 for one.

In a CUDA graph, grids and slices are sized for the longest possible sequence, so that it serves
every length. Scratch memory always is, so that start-up measures the most that it can take.
"""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803

import triton
import triton.language as tl
from torch import Tensor, float32, int32

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.interface import KVCache, RopeTables
from disagg_worker.ops.triton.card import tile_side
from disagg_worker.ops.triton.v4_compress import paged, row_places, row_sizes, turned

# The limit on scratch memory. A larger step is scored in slices of tokens.
_SCORE_BYTES = 64 << 20
_KEYS = 64
_SCORES_AT_ONCE = 1024
_PROGRAMS_PER_MULTIPROCESSOR = 4


def select(
    queries: Tensor,
    weights: Tensor,
    keys: KVCache,
    ratio: int,
    rope: RopeTables,
    batch: InputBatch,
    count: int,
    multiprocessors: int,
) -> Tensor:
    """[token, count] ascending indexes of rows. Entries past those seen are unset."""
    (rows, heads), widest = weights.shape, _stride(len(rope.cos), ratio)
    room = max(min(_SCORE_BYTES // float32.itemsize, rows * widest), widest)
    scores = queries.new_empty(room, dtype=float32)
    out = queries.new_empty((rows, count), dtype=int32)
    programs = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors
    stride = min(_stride(batch.max_seq_len or len(rope.cos), ratio), widest)
    for first in range(0, rows, room // stride):
        height = min(room // stride, rows - first)
        index_score_kernel[height, min(triton.cdiv(programs, height), stride // _KEYS)](
            queries,
            weights,
            *paged(keys, batch),
            batch.block_tables,
            batch.positions,
            rope.cos,
            rope.sin,
            scores,
            stride,
            first,
            **row_sizes(keys, rope),
            BLOCK_ROWS=keys.data.shape[3],
            RATIO=ratio,
            COUNT=count,
            HEADS=heads,
            LINES=tile_side(heads),
            KEYS=_KEYS,
            num_warps=4 if queries.element_size() == 2 else 8,
        )
        index_pick_kernel[(height,)](
            scores,
            stride,
            batch.positions,
            out,
            first,
            RATIO=ratio,
            COUNT=count,
            TILE=_SCORES_AT_ONCE,
            num_warps=8,
        )
    return out


def _stride(context: int, ratio: int) -> int:
    return (context // ratio // _KEYS + 1) * _KEYS


@triton.jit(do_not_specialize=["first_row"])
def index_score_kernel(
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    stride: tl.tensor,
    tables: tl.tensor,
    block_tables: tl.tensor,
    positions: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    scores: tl.tensor,
    score_stride: tl.tensor,
    first_row: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    RATIO: tl.constexpr,
    COUNT: tl.constexpr,
    HEADS: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """A token's programs stride over its tiles of keys. Padding is at position 0."""
    row = first_row + tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    seen = (position + 1) // RATIO
    if (seen <= COUNT) | (tl.program_id(1) * KEYS >= seen):
        return
    heads, features = tl.arange(0, LINES)[:, None], tl.arange(0, PADDED)[None, :]
    real = features < WIDTH
    q = tl.load(queries + (row * HEADS + heads) * WIDTH + features, (heads < HEADS) & real, 0.0)
    q = turned(q.to(tl.float32), cosines, sines, position, 1.0, WIDTH, PAIRS).to(q.dtype)
    shares = tl.load(weights + row * HEADS + tl.trans(heads), tl.trans(heads) < HEADS, other=0.0)
    table = block_tables + tl.load(tables + row)
    line = scores + tl.program_id(0).to(tl.int64) * score_stride
    for start in range(tl.program_id(1) * KEYS, seen, tl.num_programs(1) * KEYS):
        entries = start + tl.arange(0, KEYS)
        live = entries < seen
        places = row_places(table, entries, live, stride, BLOCK_ROWS, WIDTH)
        k = tl.load(keys + places[:, None] + features, live[:, None] & real, other=0.0)
        if k.dtype == tl.float8e4nv:
            # As a dot's first operand, FP8 would be loaded only 8 bytes at a time.
            matches = tl.trans(tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee"))
        else:
            matches = tl.dot(k.to(q.dtype), tl.trans(q), input_precision="ieee")
        tl.store(line + entries, tl.sum(tl.maximum(matches, 0.0) * shares, 1))


@triton.jit(do_not_specialize=["first_row"])
def index_pick_kernel(
    scores: tl.tensor,
    score_stride: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    first_row: tl.tensor,
    RATIO: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
):
    """Top-k by radix select: finds the k-th score, then lists the rows that reach it."""
    row = first_row + tl.program_id(0).to(tl.int64)
    seen, picks = (tl.load(positions + row) + 1) // RATIO, out + row * COUNT
    lanes, digits = tl.arange(0, TILE), tl.arange(0, 256)
    if seen <= COUNT:
        for start in range(0, seen, TILE):
            tl.store(picks + start + lanes, start + lanes, start + lanes < seen)
        return

    line = scores + tl.program_id(0).to(tl.int64) * score_stride
    least, wanted = tl.zeros([], tl.int64), tl.full([], COUNT, tl.int32)
    for shift in range(24, -8, -8):
        counts = tl.zeros([256], tl.int32)
        for start in range(0, seen, TILE):
            ranks = _ranks(line, start + lanes, seen, score_stride) >> shift
            counts += tl.histogram((ranks & 255).to(tl.int32), 256, mask=ranks >> 8 == least)
        digit = tl.sum((tl.cumsum(counts, 0, reverse=True) >= wanted).to(tl.int32), 0) - 1
        wanted -= tl.sum(tl.where(digits > digit, counts, 0), 0)
        least = least * 256 + digit

    # What is still wanted comes from the first of the rows that tie.
    taken = tl.zeros([], tl.int32)
    for start in range(0, seen, TILE):
        ranks = _ranks(line, start + lanes, seen, score_stride)
        ties = (ranks == least).to(tl.int32)
        takes = ((ranks > least) | ((ties == 1) & (tl.cumsum(ties, 0) <= wanted))).to(tl.int32)
        tl.store(picks + taken + tl.cumsum(takes, 0) - 1, start + lanes, takes == 1)
        taken += tl.sum(takes, 0)
        wanted -= tl.sum(ties, 0)


@triton.jit
def _ranks(line: tl.tensor, entries: tl.tensor, seen: tl.tensor, size: tl.tensor):
    """Integers below 2**32 in the order of the scores, NaN included, or -1 for no score."""
    # Masking by the aligned size keeps the loads vectorized.
    scores = tl.load(line + entries, entries < size, other=0.0)
    bits = tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)
    return tl.where(entries < seen, (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) + 2**31, -1)
