"""Checks of attention and the cache writes, at the model's head shapes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.checks.rig import Check, Rig, of_cache, two_seqs
from disagg_worker.ops.interface import (
    KVCache,
    KvScales,
    Norm,
)

# Long enough for split-KV in prefill and decode, with a window's edge in it.
_CONTEXT, _WINDOW = 1100, 1000


def rope_and_cache(qkv: Tensor, rope: object, cache: KVCache, *_: object, **__: object) -> Check:
    return of_cache(_rope_and_cache, cache, qkv.shape[1])


def _rope_and_cache(rig: Rig, block: torch.Size, width: int) -> Iterator[Tensor]:
    cache = replace(rig.cache(40, block, None), scales=KvScales(0.5, 2.0))
    rope, norm, scales = rig.rope(40, block[3]), rig.norm(block[3]), 1 + rig.floats(40) / 4

    def forward(batch: InputBatch, qkv: Tensor) -> Tensor:
        return rig.ops.rope_and_cache(
            qkv, rope, cache, batch, query_norm=norm, key_norm=norm, query_scales=scales
        )

    yield rig.run(forward, two_seqs(30, 9, block[2]), width)
    yield cache.data


def mla_rope_and_cache(
    queries: Tensor, _: Tensor, kv: Tensor, norm: Norm, rope: object, cache: KVCache, batch: object
) -> Check:
    return of_cache(_mla_rope_and_cache, cache, queries.shape[1], len(norm.weight))


def _mla_rope_and_cache(rig: Rig, block: torch.Size, width: int, rank: int) -> Iterator[Tensor]:
    cache = replace(rig.cache(40, block, None), scales=KvScales(0.5))
    rope, norm = rig.rope(40, rope_dim := block[3] - rank), rig.norm(rank)

    def forward(batch: InputBatch, latent: Tensor, rotary: Tensor, kv: Tensor) -> Tensor:
        return rig.ops.mla_rope_and_cache(latent, rotary, kv, norm, rope, cache, batch)

    yield rig.run(forward, two_seqs(30, 9, block[2]), width, width // rank * rope_dim, block[3])
    yield cache.data


def paged_attention(
    queries: Tensor, cache: KVCache, batch: object, *, scale: float, kv_lora_rank: int = 0
) -> Check:
    return of_cache(_attention, cache, queries.shape[1], kv_lora_rank)


def _attention(rig: Rig, block: torch.Size, width: int, rank: int) -> Iterator[Tensor]:
    cache = replace(rig.cache(_CONTEXT + 40, block, _WINDOW), scales=KvScales(0.5, 2.0))
    attend = partial(rig.ops.mla_attention, kv_lora_rank=rank) if rank else rig.ops.attention
    for tokens in (1, 40):
        seqs = two_seqs(_CONTEXT, tokens, block[2])
        out = rig.run(lambda batch, x: attend(x, cache, batch, scale=block[3] ** -0.5), seqs, width)
        # Apart, since the short sequence's larger values would hide an error in the long one's.
        yield from out.tensor_split([tokens])
