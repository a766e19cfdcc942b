"""Fused QK-norm, RoPE and KV cache write, for GQA and for MLA."""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803

import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.interface import FP8_MAX, KVCache, KvScales, Norm, RopeTables

# In each of a tile's two halves: eight values for each thread of four warps.
_TILE_VALUES = 1024
_FP8_MAX = tl.constexpr(FP8_MAX)


def rope_and_cache(
    qkv: Tensor,
    rope: RopeTables | None,
    cache: KVCache,
    batch: InputBatch,
    norms: tuple[Norm | None, Norm | None],
    query_scales: Tensor | None,
) -> Tensor:
    _, _, kv_heads, block_tokens, head_dim = cache.data.shape
    scales = cache.scales or KvScales()
    all_heads = qkv.shape[1] // head_dim
    heads, width = all_heads - 2 * kv_heads, triton.next_power_of_2(head_dim // 2)
    queries = qkv.new_empty((len(qkv), heads * head_dim))
    lines = _TILE_VALUES // width
    rope_kernel[(triton.cdiv(len(qkv) * all_heads, lines),)](
        qkv,
        queries,
        cache.data,
        rope and rope.cos,
        rope and rope.sin,
        query_scales,
        batch.positions,
        batch.table_offsets[cache.group],
        batch.block_tables,
        *(norm and norm.weight for norm in norms),
        *(float(norm.epsilon) if norm else 0.0 for norm in norms),
        1 / scales.key,
        1 / scales.value,
        cache.data.stride(0),
        len(qkv),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HALF=head_dim // 2,
        PAIRS=rope.cos.shape[1] if rope else head_dim // 2,
        BLOCK_TOKENS=block_tokens,
        WIDTH=width,
        LINES=lines,
    )
    return queries


def mla_rope_and_cache(
    nope_queries: Tensor,
    rope_queries: Tensor,
    kv: Tensor,
    norm: Norm,
    rope: RopeTables,
    cache: KVCache,
    batch: InputBatch,
) -> Tensor:
    assert nope_queries.stride(1) == rope_queries.stride(1) == kv.stride(1) == 1
    half, latent = rope.cos.shape[1], len(norm.weight)
    heads = rope_queries.shape[1] // (2 * half)
    nope = nope_queries.shape[1] // heads
    width = triton.next_power_of_2(max(latent, nope))
    queries = kv.new_empty((len(kv), heads * (nope + 2 * half)))
    lines = max(4 * _TILE_VALUES // width, 1)
    latent_rope_kernel[(triton.cdiv(len(kv) * (heads + 1), lines),)](
        nope_queries,
        rope_queries,
        kv,
        *(each.stride(0) for each in (nope_queries, rope_queries, kv)),
        queries,
        cache.data,
        rope.cos,
        rope.sin,
        batch.positions,
        batch.table_offsets[cache.group],
        batch.block_tables,
        norm.weight,
        float(norm.epsilon),
        1 / (cache.scales or KvScales()).key,
        cache.data.stride(0),
        len(kv),
        HEADS=heads,
        LATENT=latent,
        NOPE=nope,
        HALF=half,
        BLOCK_TOKENS=cache.data.shape[3],
        WIDTH=width,
        HALF_WIDTH=triton.next_power_of_2(half),
        LINES=lines,
        num_warps=8,
    )
    return queries


@triton.jit(do_not_specialize=["row_count"])
def rope_kernel(
    qkv: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_scales: tl.tensor,
    positions: tl.tensor,
    row_tables: tl.tensor,
    block_tables: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    query_epsilon: tl.tensor,
    key_epsilon: tl.tensor,
    key_factor: tl.tensor,
    value_factor: tl.tensor,
    block_stride: tl.tensor,
    row_count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,
):
    """A line is one query, key or value head of one token, held as two halves.

    Each half starts with one side of the `PAIRS` that rotate, and ends with half of the rest."""
    lines = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None]
    row, head = lines // (HEADS + 2 * KV_HEADS), lines % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    features = tl.arange(0, WIDTH)[None, :]
    real = (row < row_count) & (features < HALF)
    lows, highs, turns = features, features + HALF, real & ~is_value
    if PAIRS < HALF:
        lows = features + tl.where(features < PAIRS, 0, PAIRS)
        highs = features + tl.where(features < PAIRS, PAIRS, HALF)
        turns &= features < PAIRS

    source = qkv + lines.to(tl.int64) * (2 * HALF)
    low = tl.load(source + lows, real, other=0.0).to(tl.float32)
    high = tl.load(source + highs, real, other=0.0).to(tl.float32)
    if query_weight is not None:
        low, high = _normalize(low, high, is_query, query_weight, query_epsilon, lows, highs, HALF)
    if key_weight is not None:
        is_key = ~(is_query | is_value)
        low, high = _normalize(low, high, is_key, key_weight, key_epsilon, lows, highs, HALF)

    position = tl.load(positions + row, row < row_count, other=0)
    if cosines is not None:
        angle = position.to(tl.int64) * PAIRS + features
        low, high = _rotate(low, high, cosines + angle, sines + angle, turns)

    query = queries + (row.to(tl.int64) * HEADS + head) * (2 * HALF)
    gain = 1.0 if query_scales is None else tl.load(query_scales + position)
    tl.store(query + lows, low * gain, real & is_query)
    tl.store(query + highs, high * gain, real & is_query)

    table = tl.load(row_tables + row, (row < row_count) & ~is_query, other=-1)
    block = tl.load(block_tables + table + position // BLOCK_TOKENS, table >= 0, other=-1)
    slot = (head - HEADS) * BLOCK_TOKENS + position % BLOCK_TOKENS
    entry = cache + block.to(tl.int64) * block_stride + slot * (2 * HALF)
    factor = tl.where(is_value, value_factor, key_factor)
    store_entries(entry + lows, low * factor, real & (block >= 0))
    store_entries(entry + highs, high * factor, real & (block >= 0))


@triton.jit(do_not_specialize=["row_count"])
def latent_rope_kernel(
    nope_queries: tl.tensor,
    rope_queries: tl.tensor,
    kv: tl.tensor,
    nope_stride: tl.tensor,
    rope_stride: tl.tensor,
    kv_stride: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    positions: tl.tensor,
    row_tables: tl.tensor,
    block_tables: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    factor: tl.tensor,
    block_stride: tl.tensor,
    row_count: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    NOPE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF_WIDTH: tl.constexpr,
    LINES: tl.constexpr,
):
    """A line is one query head of one token or, after those, the token's key."""
    lines = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    row, head = lines // (HEADS + 1), lines % (HEADS + 1)
    is_query, is_key = (row < row_count) & (head < HEADS), (row < row_count) & (head == HEADS)
    position = tl.load(positions + row, row < row_count, other=0)
    table = tl.load(row_tables + row, is_key, other=-1)
    block = tl.load(block_tables + table + position // BLOCK_TOKENS, table >= 0, other=-1)
    key, query = kv + row * kv_stride, queries + (row * HEADS + head) * (NOPE + 2 * HALF)
    nope = nope_queries + row * nope_stride + head * NOPE
    rotary = rope_queries + row * rope_stride + head * (2 * HALF)
    entry = cache + block.to(tl.int64) * block_stride
    entry += position % BLOCK_TOKENS * (LATENT + 2 * HALF)

    features = tl.arange(0, WIDTH)[None, :]
    real, passes = features < LATENT, (features < NOPE) & is_query
    tl.store(query + features, tl.load(nope + features, passes), passes)
    latent = tl.load(key + features, real & is_key, other=0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent, 1) / LATENT + epsilon)[:, None]
    latent *= tl.load(weight + features, real, other=0.0)
    store_entries(entry + features, latent * factor, real & (block >= 0))

    turning = tl.arange(0, HALF_WIDTH)[None, :]
    turns = (turning < HALF) & (row < row_count)
    source = tl.where(is_key, key + LATENT, rotary) + turning
    low = tl.load(source, turns, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, turns, other=0.0).to(tl.float32)
    angle = position.to(tl.int64) * HALF + turning
    low, high = _rotate(low, high, cosines + angle, sines + angle, turns)
    tl.store(query + NOPE + turning, low, turns & is_query)
    tl.store(query + NOPE + HALF + turning, high, turns & is_query)
    store_entries(entry + LATENT + turning, low * factor, turns & (block >= 0))
    store_entries(entry + LATENT + HALF + turning, high * factor, turns & (block >= 0))


@triton.jit
def _rotate(
    low: tl.tensor, high: tl.tensor, cosines: tl.tensor, sines: tl.tensor, turns: tl.tensor
):
    cos, sin = tl.load(cosines, turns, other=1.0), tl.load(sines, turns, other=0.0)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _normalize(
    low: tl.tensor,
    high: tl.tensor,
    selected: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    HALF: tl.constexpr,
):
    factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
    low_weight = tl.load(weight + lows, highs < 2 * HALF, other=0.0)
    high_weight = tl.load(weight + highs, highs < 2 * HALF, other=0.0)
    return (
        tl.where(selected, low * factor * low_weight, low),
        tl.where(selected, high * factor * high_weight, high),
    )


@triton.jit
def store_entries(entries: tl.tensor, values: tl.tensor, mask: tl.tensor):
    if entries.dtype.element_ty == tl.float8e4nv:
        tl.store(entries, _to_fp8(values), mask)
    else:
        tl.store(entries, values, mask)


@triton.jit
def _to_fp8(x: tl.tensor):
    """Saturates, rounds to the nearest even e4m3 value, and keeps NaN.

    It is spelt out because the interpreter's own cast halves a value that rounds up to a power of
    two. This way the code that is tested is the code that serves."""
    size = tl.minimum(tl.abs(x), _FP8_MAX)
    bits = size.to(tl.int32, bitcast=True)
    # Drops 20 bits of the fraction, and moves the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Floats near 2**14 are 2**-9 apart, as e4m3's subnormal values are, so the sum rounds.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (code | sign).to(tl.uint8).to(tl.float8e4nv, bitcast=True)
