"""Paged causal attention with an online softmax (FlashAttention). One kernel serves prefill and
decode, with a tiling for each, over the work items of `split_kv.py`.

A line is one query head of one token. A GQA group's heads are neighbouring lines of a tile, so they
share its KV loads, and even one token fills a tensor-core tile.

MLA is the case of one KV head whose value is the start of its key. The key's RoPE part, the tail,
has a dot of its own, since 512 and 64 are powers of two and 576 is not.
"""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803, N806

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.interface import KVCache, KvScales
from disagg_worker.ops.triton.card import LEAST_TILE, Card, tile_side
from disagg_worker.ops.triton.split_kv import ITEM_FIELDS, AttentionPlan, SplitKVPlan

MAX_HEAD_DIM = 256
MAX_LATENT = 512
MAX_TAIL = 64
_NO_WINDOW = 2**30
_LEAST_TILE = tl.constexpr(LEAST_TILE)
_MERGE_TILE_VALUES = 4096
# Triton divides pipeline stages between the block table's load and the KV's. Five prefetch KV two
# tiles ahead, and three would not prefetch it at all.
_STAGES = 5
_LOG2_E = tl.constexpr(math.log2(math.e))
_ITEM_FIELDS = tl.constexpr(ITEM_FIELDS)
# The running maximum before any key. Minus infinity would give NaN when subtracted from itself.
NO_SCORE = tl.constexpr(-1e30)


@dataclass(frozen=True, slots=True)
class Tiling:
    lines: int
    keys: int
    warps: int
    # The limit per thread, if any.
    registers: int | None = None
    stages: int = _STAGES
    # How many programs share an SM.
    occupancy: int = 1


def prefill_tiling(width: int, element_bytes: int, shared_bytes: int) -> Tiling:
    """Compute-bound: the largest tiles that registers and shared memory hold."""
    lines, keys = (128, 128) if element_bytes == 2 else (32, 32)
    # The queries, and three tiles each of keys and values.
    while keys > LEAST_TILE and (lines + 6 * keys) * width * element_bytes >= shared_bytes:
        keys //= 2
    return Tiling(lines, keys, warps=8)


def decode_tiling(width: int, element_bytes: int, cached_bytes: int, run_lines: int) -> Tiling:
    """Memory-bound: tiles are small enough for three programs to share an SM."""
    lines = min(tile_side(run_lines), 32)
    keys = min(max(8192 // (width * cached_bytes), LEAST_TILE), 64)
    registers = 168 if element_bytes == 2 else None
    return Tiling(lines, keys, warps=4, registers=registers, occupancy=3)


def latent_tiling(element_bytes: int, run_lines: int, shared_bytes: int) -> Tiling:
    """MLA is register-bound: the 64 lines that wgmma needs would spill."""
    if element_bytes > 2:
        return Tiling(lines=16, keys=16, warps=8, stages=2)
    if run_lines > 16 and shared_bytes >= 112 * 1024:
        return Tiling(lines=32, keys=32, warps=8)
    # With no limit given, the assembler spills to stay within 128.
    return Tiling(lines=16, keys=32, warps=8, registers=255)


class HeadShape(NamedTuple):
    """What decides a layer's tilings."""

    heads: int
    kv_heads: int
    # Of a value.
    head_dim: int
    is_latent: bool
    element_bytes: int
    cached_bytes: int

    @classmethod
    def of(cls, queries: Tensor, cache: KVCache, latent: int | None) -> Self:
        _, _, kv_heads, _, key_dim = cache.data.shape
        heads, cached_bytes = queries.shape[1] // key_dim, cache.data.element_size()
        element_bytes = max(queries.element_size(), cached_bytes)
        return cls(heads, kv_heads, latent or key_dim, bool(latent), element_bytes, cached_bytes)

    def tiling(self, tile_tokens: int, card: Card, *, decode: bool) -> Tiling:
        lines, width = tile_tokens * self.heads // self.kv_heads, tile_side(self.head_dim)
        if self.is_latent:
            return latent_tiling(self.element_bytes, lines, card.shared_bytes)
        if decode:
            cached_bytes = self.cached_bytes if self.element_bytes == 2 else self.element_bytes
            return decode_tiling(width, self.element_bytes, cached_bytes, lines)
        return prefill_tiling(width, self.element_bytes, card.shared_bytes)

    def programs(self, tile_tokens: int, tiling: Tiling) -> int:
        """The programs that one work item takes."""
        lines = tile_tokens * self.heads // self.kv_heads
        return int(self.kv_heads * triton.cdiv(lines, tiling.lines))

    def splits(self, tile_tokens: int, card: Card, *, decode: bool) -> int:
        """The work items that fill the card: in one wave for decode, and two for prefill."""
        tiling = self.tiling(tile_tokens, card, decode=decode)
        at_once = card.multiprocessors * tiling.occupancy * (1 if decode else 2)
        return max(at_once // self.programs(tile_tokens, tiling), 2)


def attend(
    queries: Tensor,
    cache: KVCache,
    batch: InputBatch,
    plan: AttentionPlan,
    scale: float,
    card: Card,
    latent: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    layer = HeadShape.of(queries, cache, latent)
    heads, kv_heads, head_dim, *_ = layer
    (block_tokens, key_dim), width = cache.data.shape[3:], tile_side(head_dim)
    decode, prefill = plan.decode, plan.prefill
    scales = cache.scales or KvScales()
    window = min(cache.attention_window.window or _NO_WINDOW, _NO_WINDOW)
    out = queries.new_empty((len(queries), heads * head_dim))

    def launch(split: SplitKVPlan, work_items: Tensor, merges: Tensor) -> None:
        tiling = layer.tiling(split.tile_tokens, card, decode=split is decode)
        lines = split.split_items * split.tile_tokens * heads
        partials = queries.new_empty((lines, head_dim), dtype=torch.float32)
        log_sums = queries.new_empty(lines, dtype=torch.float32)
        shape = {"HEADS": heads, "HEAD_DIM": head_dim, "TILE_TOKENS": split.tile_tokens}
        attention_kernel[layer.programs(split.tile_tokens, tiling), split.work_items](
            queries,
            cache.data,
            out,
            partials,
            log_sums,
            work_items,
            batch.positions,
            batch.table_offsets[cache.group],
            batch.block_tables,
            sinks,
            cache.data.stride(0),
            window,
            window if cache.attention_window.chunked else _NO_WINDOW,
            scale * scales.key * math.log2(math.e),
            float(scales.key if latent else scales.value),
            **shape,
            KV_HEADS=kv_heads,
            TAIL=key_dim - head_dim,
            TAIL_WIDTH=tile_side(key_dim - head_dim),
            BLOCK_TOKENS=block_tokens,
            WIDTH=width,
            LINES=tiling.lines,
            KEYS=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            maxnreg=tiling.registers,
        )
        # Decode merges many splits of a few lines, and prefill a few splits of many.
        at_once = 16 if split is decode else 1
        at_once = min(at_once, _MERGE_TILE_VALUES // width)
        tile_lines = _MERGE_TILE_VALUES // (at_once * width)
        merge_kernel[triton.cdiv(split.tile_tokens * heads, tile_lines), len(merges)](
            partials,
            log_sums,
            out,
            work_items,
            merges,
            **shape,
            WIDTH=width,
            LINES=tile_lines,
            SPLITS=at_once,
        )

    if prefill.query_tiles:
        launch(prefill, *plan.prefill_work)
    launch(decode, *plan.decode_work)
    return out


@triton.jit(do_not_specialize=["window", "chunk"])
def attention_kernel(
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    work_items: tl.tensor,
    positions: tl.tensor,
    row_tables: tl.tensor,
    block_tables: tl.tensor,
    sinks: tl.tensor,
    block_stride: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    score_scale: tl.tensor,
    value_scale: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One tile of lines of one KV head, over one KV split. The softmax is in base 2."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    KEY_DIM: tl.constexpr = HEAD_DIM + TAIL
    PLANE: tl.constexpr = BLOCK_TOKENS * KEY_DIM
    kv_head, first_line = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * LINES
    record = work_items + tl.program_id(1) * _ITEM_FIELDS
    first_row, rows = tl.load(record), tl.load(record + 1)
    piece, piece_count = tl.load(record + 2), tl.load(record + 3)
    if first_line >= rows * GROUP:
        return

    lines = first_line + tl.arange(0, LINES)
    row, head = lines // GROUP, kv_head * GROUP + lines % GROUP
    features = tl.arange(0, WIDTH)[None, :]
    real = (row < rows)[:, None] & (features < HEAD_DIM)
    places = ((first_row + row).to(tl.int64) * HEADS + head)[:, None]
    q = load_queries(queries + places * KEY_DIM + features, real, cache)
    q_tail = q
    if TAIL:
        tail = HEAD_DIM + tl.arange(0, TAIL_WIDTH)[None, :]
        real_tail = (row < rows)[:, None] & (tail < KEY_DIM)
        q_tail = load_queries(queries + places * KEY_DIM + tail, real_tail, cache)

    table = block_tables + tl.load(row_tables + first_row)
    run_position = tl.load(positions + first_row)
    first = run_position + first_line // GROUP
    last = run_position + tl.minimum((first_line + LINES - 1) // GROUP, rows - 1)
    position = tl.minimum(run_position + row, last)[:, None]
    oldest = _first_read(first, window, chunk)

    # This split's tiles of keys are [start, end). Every line sees all of [clear_start, clear_end).
    split_tokens = tl.cdiv(last // KEYS + 1 - oldest // KEYS, piece_count)
    start = oldest // KEYS + piece * split_tokens
    end = tl.maximum(tl.minimum(start + split_tokens, last // KEYS + 1), start)
    clear_start = _clamp(tl.cdiv(_first_read(last, window, chunk), KEYS), start, end)
    clear_end = _clamp((first + 1) // KEYS, clear_start, end)

    planes = cache + kv_head * PLANE
    best = tl.full([LINES], NO_SCORE, tl.float32)
    total = tl.zeros([LINES], tl.float32)
    mixed = tl.zeros([LINES, WIDTH], tl.float32)
    if sinks is not None:
        # A sink is one more key of the first split, whose value is zero.
        best = tl.where(piece == 0, tl.load(sinks + head) * _LOG2_E, best)
        total = tl.where(piece == 0, 1.0, total)

    for tile in range(clear_start, clear_end):
        keys = tile * KEYS + tl.arange(0, KEYS)
        blocks = tl.load(table + keys // BLOCK_TOKENS)
        entries = planes + _slots(blocks, keys, block_stride, BLOCK_TOKENS, KEY_DIM)
        scores, v = read_tile(q, q_tail, entries, True, HEAD_DIM, TAIL, KV_HEADS * PLANE)
        best, total, mixed = absorb(scores, score_scale, v, best, total, mixed)

    # The tiles on the window's edge and on the diagonal. Slots that no line sees may hold NaN, and
    # their blocks may be gone, so they are not even loaded. Masks take registers, hence half tiles.
    STEP: tl.constexpr = KEYS // 2 if KEYS > _LEAST_TILE else KEYS
    clear_keys = (clear_end - clear_start) * KEYS
    edge_start = tl.maximum(start * KEYS, oldest // STEP * STEP)
    edge_end = tl.minimum(end * KEYS, last + 1) - clear_keys
    for edge in tl.range(edge_start, edge_end, STEP, num_stages=3):
        keys = tl.where(edge < clear_start * KEYS, edge, edge + clear_keys) + tl.arange(0, STEP)
        live = (keys >= oldest) & (keys <= last)
        blocks = tl.load(table + keys // BLOCK_TOKENS, live, other=0)
        entries = planes + _slots(blocks, keys, block_stride, BLOCK_TOKENS, KEY_DIM)
        scores, v = read_tile(q, q_tail, entries, live[:, None], HEAD_DIM, TAIL, KV_HEADS * PLANE)
        seen = (keys[None, :] <= position) & (keys[None, :] >= _first_read(position, window, chunk))
        scores = tl.where(seen, scores, -float("inf"))
        best, total, mixed = absorb(scores, score_scale, v, best, total, mixed)

    total = tl.where(total == 0, 1.0, total)
    mixed *= (value_scale / total)[:, None]
    if piece_count == 1:
        tl.store(out + places * HEAD_DIM + features, mixed, real)
    else:
        kept = (tl.program_id(1).to(tl.int64) * TILE_TOKENS + row) * HEADS + head
        tl.store(partials + kept[:, None] * HEAD_DIM + features, mixed, real)
        tl.store(log_sums + kept, best + tl.log2(total), row < rows)


@triton.jit
def merge_kernel(
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    work_items: tl.tensor,
    merges: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Merges a query tile's KV splits, weighted by their log-sum-exp."""
    first_piece = tl.load(merges + tl.program_id(1))
    if first_piece < 0:
        return
    record = work_items + first_piece * _ITEM_FIELDS
    first_row, rows, piece_count = tl.load(record), tl.load(record + 1), tl.load(record + 3)
    if tl.program_id(0) * LINES >= rows * HEADS:
        return
    lines = tl.program_id(0) * LINES + tl.arange(0, LINES)
    features = tl.arange(0, WIDTH)

    best = tl.full([LINES], NO_SCORE, tl.float32)
    total = tl.zeros([LINES], tl.float32)
    mixed = tl.zeros([LINES, WIDTH], tl.float32)
    for start in range(0, piece_count, SPLITS):
        piece = start + tl.arange(0, SPLITS)[:, None]
        kept = (first_piece + piece).to(tl.int64) * TILE_TOKENS * HEADS + lines[None, :]
        real = (piece < piece_count) & (lines < rows * HEADS)[None, :]
        sums = tl.load(log_sums + kept, real, other=NO_SCORE)
        parts = tl.load(
            partials + kept[:, :, None] * HEAD_DIM + features[None, None, :],
            real[:, :, None] & (features < HEAD_DIM)[None, None, :],
            other=0.0,
        )
        new_best = tl.maximum(best, tl.max(sums, 0))
        weights, fade = tl.exp2(sums - new_best[None, :]), tl.exp2(best - new_best)
        total = total * fade + tl.sum(weights, 0)
        mixed = mixed * fade[:, None] + tl.sum(parts * weights[:, :, None], 0)
        best = new_best

    places = (first_row.to(tl.int64) * HEADS + lines)[:, None] * HEAD_DIM + features[None, :]
    wanted = (lines < rows * HEADS)[:, None] & (features < HEAD_DIM)[None, :]
    tl.store(out + places, mixed / total[:, None], wanted)


@triton.jit
def _clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor):
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def _slots(
    blocks: tl.tensor,
    keys: tl.tensor,
    block_stride: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    KEY_DIM: tl.constexpr,
):
    return (blocks.to(tl.int64) * block_stride + keys % BLOCK_TOKENS * KEY_DIM)[:, None]


@triton.jit
def _first_read(position: tl.tensor, window: tl.tensor, chunk: tl.tensor):
    """As `AttentionWindow.first_read`. A chunk is never longer than the window."""
    return tl.maximum(position - window + 1, position - position % chunk)


@triton.jit
def load_queries(places: tl.tensor, real: tl.tensor, cache: tl.tensor):
    q = tl.load(places, real, other=0.0)
    if cache.dtype.element_ty == tl.float8e4nv and q.dtype != tl.float32:
        # FP8 widens to float16 in one fast instruction for two values, and to bfloat16 slowly.
        q = q.to(tl.float16)
    return q


@triton.jit
def read_tile(
    q: tl.tensor,
    q_tail: tl.tensor,
    entries: tl.tensor,
    live: tl.tensor,
    HEAD_DIM: tl.constexpr,
    TAIL: tl.constexpr,
    TO_VALUES: tl.constexpr,
):
    """A tile's scores and values."""
    features = tl.arange(0, q.shape[1])[None, :]
    k = tl.load(entries + features, (features < HEAD_DIM) & live, other=0.0).to(q.dtype)
    # The precision concerns float32 alone, which would otherwise use TF32.
    if TAIL:
        tail = tl.arange(0, q_tail.shape[1])[None, :]
        k_tail = tl.load(entries + HEAD_DIM + tail, (tail < TAIL) & live, other=0.0).to(q.dtype)
        scores = tl.dot(q_tail, tl.trans(k_tail), input_precision="ieee")
        scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee")
        v = k
        if entries.dtype.element_ty != q.dtype:
            # A tile that is converted for two dots is not prefetched, so each gets its own copy.
            # The second comes from the L2 cache, and its policy keeps the two loads from merging.
            wanted = (features < HEAD_DIM) & live
            v = tl.load(entries + features, wanted, other=0.0, eviction_policy="evict_first")
    else:
        v = tl.load(entries + TO_VALUES + features, (features < HEAD_DIM) & live, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    return scores, v.to(q.dtype)


@triton.jit
def absorb(
    scores: tl.tensor,
    scale: tl.tensor,
    v: tl.tensor,
    best: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
):
    """One step of the online softmax. Scaling late makes it part of a fused multiply-add."""
    new_best = tl.maximum(best, tl.max(scores, 1) * scale)
    weights, fade = tl.exp2(scores * scale - new_best[:, None]), tl.exp2(best - new_best)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
    return new_best, total * fade + tl.sum(weights, 1), mixed
