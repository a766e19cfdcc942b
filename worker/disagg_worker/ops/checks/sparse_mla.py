"""Checks of DeepSeek Sparse Attention's operations."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.checks.rig import Check, Rig, of_cache, two_seqs
from disagg_worker.ops.interface import KVCache, KvScales, LayerNorm, RopeTables, TokenSet

# A GPU splits the picks of a token that is alone, and not those of so many.
_UNSPLIT_TOKENS = 96


def cache_index_keys(x: object, norm: object, rope: RopeTables, keys: KVCache, _: object) -> Check:
    return of_cache(_cache_index_keys, keys, 2 * rope.cos.shape[1])


def _cache_index_keys(rig: Rig, block: torch.Size, rope_dim: int) -> Iterator[Tensor]:
    keys, rope, width = rig.cache(40, block, None), rig.rope(40, rope_dim), block[3]
    norm = LayerNorm(rig.norm(width).weight, rig.floats(width), epsilon=1e-3)

    def forward(batch: InputBatch, x: Tensor) -> Tensor:
        rig.ops.cache_index_keys(x, norm, rope, keys, batch)
        return x

    rig.run(forward, two_seqs(30, 9, block[2]), 1 + rig.floats(14, width))
    yield keys.data


def select_tokens(
    queries: object, weights: Tensor, keys: KVCache, rope: RopeTables, _: object, *, top_k: int
) -> Check:
    return of_cache(_select_tokens, keys, weights.shape[1], rope.cos.shape[1], top_k)


def _select_tokens(
    rig: Rig, block: torch.Size, heads: int, pairs: int, top_k: int
) -> Iterator[Tensor]:
    """With small whole numbers and quarter turns every score is exact, and so are the picks."""
    context = 2 * top_k + 70
    keys = KVCache(rig.cache(context + 6, block, None).data.float().round().to(rig.dtype))
    angles = (2 * rig.floats(context + 6, pairs)).round() * torch.pi / 2
    rope = RopeTables(angles.cos().round(), angles.sin().round())
    seqs, found = two_seqs(context, 6, block[2]), []

    def keep(picks: Tensor, _: Tensor) -> None:
        found.append(picks.view(torch.int32).to("cpu", copy=True))

    def forward(batch: InputBatch, queries: Tensor, weights: Tensor) -> Tensor:
        picks = rig.ops.select_tokens(queries, weights, keys, rope, batch, top_k=top_k)
        rig.ops.call(keep, [picks], batch, width=1)
        return weights

    rig.run(forward, seqs, *(rig.floats(11, heads * width).round() for width in (block[3], 1)))
    yield found[-1][torch.arange(top_k) <= InputBatch.from_seqs(seqs).positions[:, None]]


def sparse_mla_attention(
    queries: Tensor, picks: Tensor, cache: KVCache, _: object, *, scale: float, kv_lora_rank: int
) -> Check:
    top_k = picks.shape[1] * picks.dtype.itemsize // torch.int32.itemsize
    return of_cache(_sparse_mla_attention, cache, queries.shape[1], kv_lora_rank, top_k)


def _sparse_mla_attention(
    rig: Rig, block: torch.Size, width: int, rank: int, top_k: int
) -> Iterator[Tensor]:
    context, words = 2 * top_k + 1, rig.ops.picks_width(top_k)
    cache = rig.cache(context + 1, block, None)
    if cache.data.dtype == torch.float8_e4m3fn:
        cache = replace(cache, scales=KvScales(0.5))
    # One token past a context, and then the first tokens of a prompt, which see fewer than top_k.
    past, _ = two_seqs(context, 1, block[2])
    first = replace(past, tokens=[0] * min(max(top_k // 8, 4), _UNSPLIT_TOKENS), start=0)
    positions = torch.arange(top_k).repeat(1 + len(first.tokens), 1)
    positions[0] = rig.floats(context).argsort()[:top_k].sort().values

    def fill(out: Tensor) -> None:
        out.view(torch.int32).copy_(positions[: len(out)])

    def forward(batch: InputBatch, x: Tensor) -> Tensor:
        picks = rig.ops.call(fill, [], batch, width=words, rows=TokenSet.ALL)
        scale = 2 * block[3] ** -0.5
        return rig.ops.sparse_mla_attention(x, picks, cache, batch, scale=scale, kv_lora_rank=rank)

    yield rig.run(forward, [past], width)
    yield from rig.run(forward, [past, first], width).tensor_split([1])
