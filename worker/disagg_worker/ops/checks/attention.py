"""Checks of attention and the cache writes, at the model's head shapes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.kv_layout import AttentionWindow
from disagg_worker.ops.checks.rig import Check, Rig, of_cache, two_seqs
from disagg_worker.ops.interface import (
    KVCache,
    KvScales,
    Norm,
    RopeTables,
)

# Long enough for split-KV in prefill and decode, with a window's edge in it.
_CONTEXT, _WINDOW = 1100, 1000


def rope_and_cache(
    qkv: Tensor, rope: RopeTables | None, cache: KVCache, *_: object, **__: object
) -> Check:
    rotary_dim = 2 * rope.cos.shape[1] if rope else cache.data.shape[-1]
    return of_cache(_rope_and_cache, cache, qkv.shape[1], rotary_dim)


def _rope_and_cache(rig: Rig, block: torch.Size, width: int, rotary_dim: int) -> Iterator[Tensor]:
    cache = replace(rig.cache(40, block, None), scales=KvScales(0.5, 2.0))
    rope, norm, scales = rig.rope(40, rotary_dim), rig.norm(block[3]), 1 + rig.floats(40) / 4

    def forward(batch: InputBatch, qkv: Tensor) -> Tensor:
        return rig.ops.rope_and_cache(
            qkv, rope, cache, batch, query_norm=norm, key_norm=norm, query_scales=scales
        )

    yield rig.run(forward, two_seqs(30, 9, block[2]), width)
    yield cache.data


def mla_rope_and_cache(
    nope: Tensor, rotary: Tensor, kv: Tensor, norm: Norm, rope: object, cache: KVCache, _: object
) -> Check:
    return of_cache(_mla_rope_and_cache, cache, nope.shape[1], rotary.shape[1], len(norm.weight))


def _mla_rope_and_cache(
    rig: Rig, block: torch.Size, nope_width: int, rope_width: int, rank: int
) -> Iterator[Tensor]:
    cache = replace(rig.cache(40, block, None), scales=KvScales(0.5))
    rope, norm = rig.rope(40, block[3] - rank), rig.norm(rank)

    def forward(batch: InputBatch, nope: Tensor, rotary: Tensor, kv: Tensor) -> Tensor:
        return rig.ops.mla_rope_and_cache(nope, rotary, kv, norm, rope, cache, batch)

    yield rig.run(forward, two_seqs(30, 9, block[2]), nope_width, rope_width, block[3])
    yield cache.data


def paged_attention(
    queries: Tensor,
    cache: KVCache,
    batch: object,
    *,
    scale: float,
    kv_lora_rank: int = 0,
    sinks: Tensor | None = None,
) -> Check:
    real = cache.attention_window
    window = AttentionWindow(real.window and _WINDOW, real.chunked)
    return of_cache(
        _paged_attention, cache, queries.shape[1], kv_lora_rank, sinks is not None, window
    )


def _paged_attention(
    rig: Rig, block: torch.Size, width: int, rank: int, has_sinks: bool, window: AttentionWindow
) -> Iterator[Tensor]:
    cache = replace(rig.cache(_CONTEXT + 40, block, None), attention_window=window)
    if cache.data.dtype == torch.float8_e4m3fn:
        cache = replace(cache, scales=KvScales(0.5, 2.0))
    attend = partial(rig.ops.mla_attention, kv_lora_rank=rank) if rank else rig.ops.attention
    if has_sinks:
        # From nothing beside a short sequence's keys to more than a long one's.
        sinks = torch.linspace(9, -1, width // block[3], device=rig.ops.device)
        attend = partial(rig.ops.attention, sinks=sinks)

    def forward(batch: InputBatch, x: Tensor) -> Tensor:
        return attend(x, cache, batch, scale=block[3] ** -0.5)

    # Plain decode, decode with unequal drafts, and prefill beside a decode.
    for tokens, others, decode_query_len in ((1, 1, 1), (2, 4, 4), (40, 1, 1)):
        after_context, fresh = two_seqs(_CONTEXT, tokens, block[2])
        seqs = [after_context, replace(fresh, tokens=[0] * others, start=1)]
        out = rig.run(forward, seqs, width, decode_query_len=decode_query_len)
        # Apart, since the short sequence's larger values would hide an error in the long one's.
        yield from out.tensor_split([tokens])


def gather_kv(cache: KVCache, *_: object, **__: object) -> Check:
    return of_cache(_gather_kv, cache)


def _gather_kv(rig: Rig, block: torch.Size) -> Iterator[Tensor]:
    cache = replace(rig.cache(70, block, None), scales=KvScales(0.5, 2.0))
    table = torch.arange(len(cache.data), dtype=torch.int32, device=rig.ops.device).flip(0)
    yield rig.ops.gather_kv(cache, table, range(5, 70), 80, rig.ops.backend.dtype)


def unpaged_attention(queries: Tensor, keys: Tensor, values: Tensor, **_: object) -> Check:
    return unpaged_heads(queries.shape[1], keys.shape[1], keys.shape[2], values.shape[2])


def unpaged_heads(heads: int, kv_heads: int, head_dim: int, v_head_dim: int) -> Check:
    return Check(_unpaged_attention, sizes=(heads, kv_heads, head_dim, v_head_dim))


def _unpaged_attention(
    rig: Rig, heads: int, kv_heads: int, head_dim: int, v_head_dim: int
) -> Iterator[Tensor]:
    queries = rig.activations(256, heads, head_dim)
    for count, causal in ((256, True), (1024, False)):
        keys, values = (rig.activations(count, kv_heads, size) for size in (head_dim, v_head_dim))
        out, lse = rig.ops.unpaged_attention(
            queries, keys, values, scale=2 * head_dim**-0.5, causal=causal
        )
        # Only its differences count, which are small beside its size.
        yield from (out, lse - math.log(count))


def merge_attention(first: Tensor, *_: object) -> Check:
    return Check(_merge_attention, sizes=tuple(first.shape[1:]))


def _merge_attention(rig: Rig, heads: int, width: int) -> Iterator[Tensor]:
    merged = rig.activations(9, heads, width), 3 * rig.floats(heads, 9).T
    for _ in range(2):
        merged = rig.ops.merge_attention(
            *merged, rig.activations(9, heads, width), rig.floats(9, heads)
        )
    yield from merged
