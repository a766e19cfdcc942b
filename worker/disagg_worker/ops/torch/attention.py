"""Writing to paged caches, and attending over them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from disagg_worker.ops.batch import InputBatch
from disagg_worker.ops.interface import FP8_MAX, KVCache, KvScales, Norm, RopeTables
from disagg_worker.ops.torch.matrices import SLICE_ROWS
from disagg_worker.ops.torch.rows import normalize


class AttentionOperations:
    def rope_and_cache(
        self,
        qkv: Tensor,
        rope: RopeTables | None,
        cache: KVCache,
        batch: InputBatch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        query_scales: Tensor | None = None,
    ) -> Tensor:
        _, _, kv_heads, _, head_dim = cache.data.shape
        heads = torch.unflatten(qkv.double(), 1, (-1, head_dim))
        queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        positions = torch.from_numpy(batch.positions).long()
        keys = _rotate(normalize(keys, key_norm), rope, positions)
        _write(torch.stack([keys, values], dim=1), cache, batch)
        queries = _rotate(normalize(queries, query_norm), rope, positions).flatten(1)
        if query_scales is not None:
            queries = queries * query_scales[positions, None]
        return queries.float()

    def attention(
        self, queries: Tensor, cache: KVCache, batch: InputBatch, *, scale: float
    ) -> Tensor:
        return _attend(queries, cache, batch, scale, cache.data.shape[-1])

    def mla_rope_and_cache(
        self,
        latent_queries: Tensor,
        rope_queries: Tensor,
        kv: Tensor,
        norm: Norm,
        rope: RopeTables,
        cache: KVCache,
        batch: InputBatch,
    ) -> Tensor:
        latent = len(norm.weight)
        positions = torch.from_numpy(batch.positions).long()
        latents, keys = kv.double()[:, None].tensor_split([latent], dim=2)
        entries = torch.cat([normalize(latents, norm), _rotate(keys, rope, positions)], dim=2)
        _write(entries[:, None], cache, batch)
        turned = _rotate(
            torch.unflatten(rope_queries.double(), 1, (-1, keys.shape[2])), rope, positions
        )
        return torch.cat(
            [torch.unflatten(latent_queries, 1, (-1, latent)), turned.float()], 2
        ).flatten(1)

    def mla_attention(
        self, queries: Tensor, cache: KVCache, batch: InputBatch, *, scale: float, latent: int
    ) -> Tensor:
        return _attend(queries, cache, batch, scale, latent)


def sequences(batch: InputBatch, group: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each own sequence's rows, and its block table in that group."""
    starts = batch.row_starts.tolist()
    for index, table in enumerate(torch.from_numpy(batch.block_tables[group]).long()):
        yield torch.arange(starts[index], starts[index + 1]), table


def _write(entries: Tensor, cache: KVCache, batch: InputBatch) -> None:
    """`entries` are [row, part, head, width]."""
    entries = entries / _factors(cache)
    if cache.data.dtype == torch.float8_e4m3fn:
        entries = entries.clamp(-FP8_MAX, FP8_MAX)
    entries = entries.float().to(cache.data.dtype)
    positions = torch.from_numpy(batch.positions).long()
    for rows, table in sequences(batch, cache.group):
        blocks, slots = _places(cache, table, positions[rows])
        cache.data[blocks, :, :, slots] = entries[rows]


def _attend(
    queries: Tensor, cache: KVCache, batch: InputBatch, scale: float, value_width: int
) -> Tensor:
    """Keys are the cache's first part, and values the first `value_width` of its last."""
    _, _, kv_heads, _, width = cache.data.shape
    grouped = torch.unflatten(queries.double(), 1, (kv_heads, -1, width)) * scale
    positions = torch.from_numpy(batch.positions).long()
    firsts = torch.tensor(
        [cache.attention_window.first_read(at) for at in batch.positions.tolist()]
    )
    result = grouped.new_empty(*grouped.shape[:3], value_width)
    for rows, table in sequences(batch, cache.group):
        context = torch.arange(int(firsts[rows[0]]), int(positions[rows[-1]]) + 1)
        blocks, slots = _places(cache, table, context)
        entries = cache.data[blocks, :, :, slots].double() * _factors(cache)
        keys, values = entries[:, 0], entries[:, -1, :, :value_width]
        for part in torch.split(rows, SLICE_ROWS):
            scores = torch.einsum("rhgd,thd->hgrt", grouped[part], keys)
            hidden = (context > positions[part, None]) | (context < firsts[part, None])
            scores.masked_fill_(hidden, -torch.inf)
            result[part] = torch.einsum("hgrt,thd->rhgd", scores.softmax(-1), values)
    return result.flatten(1).float()


def _places(cache: KVCache, table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    block_tokens = cache.data.shape[3]
    blocks = table[positions // block_tokens]
    assert (blocks >= 0).all(), "a row needs a block that its table has dropped"
    return blocks, positions % block_tokens


def _factors(cache: KVCache) -> Tensor:
    """For entries of [token, part, head, width]."""
    scales = cache.scales or KvScales()
    factors = [scales.key, scales.value][: cache.data.shape[1]]
    return torch.tensor(factors, dtype=torch.float64)[:, None, None]


def _rotate(heads: Tensor, rope: RopeTables | None, positions: Tensor) -> Tensor:
    if rope is None:
        return heads
    cos, sin = rope.cos[positions, None], rope.sin[positions, None]
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
