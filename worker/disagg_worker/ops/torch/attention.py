"""Attention, as GQA and as MLA, and the RoPE and cache write that come before each."""

from dataclasses import astuple

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.interface import FP8_MAX, KVCache, KvScales, Norm, RopeTables
from disagg_worker.ops.torch.elementwise import normalize
from disagg_worker.ops.torch.linear import SLICE_ROWS


def rope_and_cache(
    qkv: Tensor,
    rope: RopeTables | None,
    cache: KVCache,
    batch: InputBatch,
    *,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
    query_scales: Tensor | None = None,
) -> Tensor:
    """Splits [queries | keys | values], applies QK-norm and RoPE, and caches the keys and values.

    A `rope` that is narrower than a head rotates the head's first features.
    Returns the queries, each times its position's entry of the float32 `query_scales`."""
    _, _, kv_heads, _, head_dim = cache.data.shape
    heads = torch.unflatten(qkv.double(), 1, (-1, head_dim))
    queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    keys = _rotate(normalize(keys, key_norm), rope, batch.positions)
    _write(torch.stack([keys, values], dim=1), cache, batch)
    queries = _rotate(normalize(queries, query_norm), rope, batch.positions).flatten(1)
    if query_scales is not None:
        queries = queries * query_scales[batch.positions, None]
    return queries.to(qkv.dtype)


def attention(
    queries: Tensor, cache: KVCache, batch: InputBatch, *, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """Causal GQA, within the cache's window.

    `sinks` are a float32 logit for each query head, which joins its softmax and has no value."""
    return _attend(queries, cache, batch, scale, cache.data.shape[-1], sinks)


def mla_rope_and_cache(
    nope_queries: Tensor,
    rope_queries: Tensor,
    kv: Tensor,
    norm: Norm,
    rope: RopeTables,
    cache: KVCache,
    batch: InputBatch,
) -> Tensor:
    """Caches `kv`, which is [latent | RoPE key], as [normalized latent | rotated key].

    Returns [NoPE query | rotated query] for each head. The first part may be absorbed or not."""
    rank = len(norm.weight)
    latents, keys = kv.double()[:, None].tensor_split([rank], dim=2)
    entries = torch.cat([normalize(latents, norm), _rotate(keys, rope, batch.positions)], dim=2)
    _write(entries[:, None], cache, batch)
    by_head = torch.unflatten(rope_queries.double(), 1, (-1, keys.shape[2]))
    rotated = _rotate(by_head, rope, batch.positions).to(kv.dtype)
    passed = torch.unflatten(nope_queries, 1, (rotated.shape[1], -1))
    return torch.cat([passed, rotated], 2).flatten(1)


def mla_attention(
    queries: Tensor, cache: KVCache, batch: InputBatch, *, scale: float, kv_lora_rank: int
) -> Tensor:
    """MLA in its absorbed form: a cached row is the key, and its latent is the value."""
    return _attend(queries, cache, batch, scale, kv_lora_rank, None)


def _attend(
    queries: Tensor,
    cache: KVCache,
    batch: InputBatch,
    scale: float,
    value_width: int,
    sinks: Tensor | None,
) -> Tensor:
    _, _, kv_heads, block_size, width = cache.data.shape
    grouped = torch.unflatten(queries.double(), 1, (kv_heads, -1, width)) * scale
    positions = batch.positions.long()
    firsts = positions.new_tensor(list(map(cache.attention_window.first_read, positions.tolist())))
    result = grouped.new_zeros(*grouped.shape[:3], value_width)
    for tokens, tables in batch.sequences():
        first, last = int(firsts[tokens[0]]), int(positions[tokens[-1]])
        context = torch.arange(first, last + 1, device=queries.device)
        blocks = tables[cache.group, context // block_size]
        assert (blocks >= 0).all(), "a token needs a block that its table has dropped"
        entries = cache.data[blocks, :, :, context % block_size].double() * _scales(cache)
        keys, values = entries[:, 0], entries[:, -1, :, :value_width]
        for start in tokens[::SLICE_ROWS]:
            part = slice(start, min(start + SLICE_ROWS, tokens.stop))
            scores = torch.einsum("rhgd,thd->hgrt", grouped[part], keys)
            hidden = (context > positions[part, None]) | (context < firsts[part, None])
            scores.masked_fill_(hidden, -torch.inf)
            shares = scores.softmax(-1)
            if sinks is not None:
                shares *= (scores.logsumexp(-1, True) - sinks.view(kv_heads, -1, 1, 1)).sigmoid()
            result[part] = torch.einsum("hgrt,thd->rhgd", shares, values)
    return result.flatten(1).to(queries.dtype)


def gather_kv(
    cache: KVCache, table: Tensor, positions: range, rows: int, dtype: torch.dtype
) -> Tensor:
    """Dequantized [K or V, row, head, width], from one sequence's blocks, padded with zeros."""
    _, parts, heads, block_size, width = cache.data.shape
    at, scales = torch.arange(positions.start, positions.stop, device=table.device), cache.scales
    entries = cache.data[table[at // block_size], :, :, at % block_size].float()
    out = entries.new_zeros((parts, rows, heads, width), dtype=dtype)
    for part, scale in enumerate(astuple(scales or KvScales())[:parts]):
        out[part, : len(at)] = entries[:, part] * scale
    return out


def unpaged_attention(
    queries: Tensor, keys: Tensor, values: Tensor, *, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """GQA over [token, head, width], and the float32 [token, head] log-sum-exp of its scores.

    If `causal`, there are as many keys as queries."""
    grouped = torch.unflatten(queries.float(), 1, (keys.shape[1], -1))
    scores = torch.einsum("rhgd,thd->rhgt", grouped, keys.float()) * scale
    if causal:
        index = torch.arange(len(keys), device=keys.device)
        scores.masked_fill_(index > index[:, None, None, None], -torch.inf)
    out = torch.einsum("rhgt,thd->rhgd", scores.softmax(-1), values.float())
    return out.flatten(1, 2).to(queries.dtype), scores.logsumexp(-1).flatten(1)


def merge_attention(
    first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor
) -> tuple[Tensor, Tensor]:
    """Combines the results of attention over two sets of keys, in float32."""
    share = torch.sigmoid(second_lse - first_lse)[..., None]
    return torch.lerp(first.float(), second.float(), share), torch.logaddexp(first_lse, second_lse)


def _write(entries: Tensor, cache: KVCache, batch: InputBatch) -> None:
    """`entries` are [token, part, head, width]."""
    count, block_size = int(batch.query_start_loc[-1]), cache.data.shape[3]
    entries = entries[:count] / _scales(cache)
    if cache.data.dtype == torch.float8_e4m3fn:
        entries = entries.clamp(-FP8_MAX, FP8_MAX)
    slots = batch.slot_mapping(cache.group, block_size)[:count]
    assert (slots >= 0).all(), "a token has no block"
    cache.data[slots // block_size, :, :, slots % block_size] = entries.float().to(cache.data.dtype)


def _scales(cache: KVCache) -> Tensor:
    scales = cache.scales or KvScales()
    by_part = [scales.key, scales.value][: cache.data.shape[1]]
    return cache.data.new_tensor(by_part, dtype=torch.float64)[:, None, None]


def _rotate(heads: Tensor, rope: RopeTables | None, positions: Tensor) -> Tensor:
    if rope is None:
        return heads
    cos, sin = rope.cos[positions, None], rope.sin[positions, None]
    low, high, rest = heads.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
