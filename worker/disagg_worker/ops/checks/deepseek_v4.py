"""Checks of DeepSeek-V4's operations."""

from collections.abc import Iterator

import torch
from torch import Tensor

from disagg_api.sizes import ceil_div
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.checks.rig import Check, Rig, of_cache, prompt, two_seqs
from disagg_worker.ops.interface import (
    Compressor,
    HyperConnection,
    IndexerInputs,
    KVCache,
    Norm,
    RopeTables,
)

_EPSILON = 1e-3


def hc_gates(streams: Tensor, connection: HyperConnection) -> Check:
    sizes = (connection.streams, streams.shape[1], len(connection.bias), connection.rounds)
    return Check(_hyper_connection, sizes=sizes)


def hc_read(streams: Tensor, gates: Tensor, count: int) -> Check:
    return Check(_hyper_connection, sizes=(count, streams.shape[1], gates.shape[1], 2))


def hc_write(streams: Tensor, gates: Tensor, result: Tensor) -> Check:
    return hc_read(streams, gates, streams.shape[1] // result.shape[1])


def _hyper_connection(rig: Rig, count: int, width: int, size: int, rounds: int) -> Iterator[Tensor]:
    connection = HyperConnection(
        streams=count,
        weight=rig.floats(size, width) * width**-0.5,
        scales=rig.floats(3 if size > count else 1),
        bias=rig.floats(size),
        norm_epsilon=_EPSILON,
        epsilon=_EPSILON,
        rounds=rounds,
    )

    def forward(_: InputBatch, x: Tensor) -> Tensor:
        gates = rig.ops.hc_gates(x, connection)
        read = rig.ops.hc_read(x, gates, count)
        return rig.ops.hc_write(x, gates, read) if size > count else read

    yield rig.run(forward, prompt(17), width)


def cache_window(x: Tensor, norm: Norm, rope: RopeTables, window: KVCache, batch: object) -> Check:
    return of_cache(_cache_window, window, 2 * rope.cos.shape[1])


def _cache_window(rig: Rig, block: torch.Size, rope_dim: int) -> Iterator[Tensor]:
    window, rope, norm = rig.cache(40, block, 20), rig.rope(40, rope_dim), rig.norm(block[3])

    def forward(batch: InputBatch, x: Tensor) -> Tensor:
        rig.ops.cache_window(x, norm, rope, window, batch)
        return x

    rig.run(forward, two_seqs(30, 9, block[2]), block[3])
    yield window.data


def compress(x: Tensor, compressor: Compressor, rope: RopeTables, batch: object) -> Check:
    return of_cache(_compress, compressor.rows, compressor.ratio, x.shape[1], rope.cos.shape[1])


def _compress(rig: Rig, block: torch.Size, ratio: int, width: int, pairs: int) -> Iterator[Tensor]:
    block_size, context = block[2] * ratio, 2 * ratio - 2
    rows = rig.cache(ceil_div(context + 9, ratio), block, None)
    tail = KVCache(rig.floats(len(rows.data), 1, 1, block_size, width))
    bias, rope = rig.floats(ratio, width // 2), rig.rope(context + 9, 2 * pairs)
    compressor = Compressor(ratio=ratio, bias=bias, norm=rig.norm(block[3]), tail=tail, rows=rows)

    def forward(batch: InputBatch, x: Tensor) -> Tensor:
        rig.ops.compress(x, compressor, rope, batch)
        return x

    rig.run(forward, two_seqs(context, 9, block_size), width)
    yield from (tail.data, rows.data)


def sparse_attention(
    queries: Tensor,
    sinks: Tensor,
    window: KVCache,
    rope: RopeTables,
    batch: object,
    *,
    compressed: Compressor | None = None,
    indexer: IndexerInputs | None = None,
    **_: object,
) -> Check:
    index = indexer and (indexer.weights.shape[1], indexer.keys.rows.data.shape[-1], indexer.top_k)
    sizes = (len(sinks), rope.cos.shape[1], window.attention_window.window)
    return of_cache(_sparse_attention, window, *sizes, compressed and compressed.ratio, index)


def _sparse_attention(
    rig: Rig,
    block: torch.Size,
    heads: int,
    pairs: int,
    reach: int,
    ratio: int | None,
    index: tuple[int, int, int] | None,
) -> Iterator[Tensor]:
    index_heads, index_dim, top_k = index or (1, 2, 20)
    context = reach + 2 * top_k * (ratio or 1)
    window, sinks = rig.cache(context + 3, block, reach), 3 * rig.floats(heads)
    rope, seqs = rig.rope(context + 3, 2 * pairs), two_seqs(context, 3, block[2])

    def compressor(ratio: int, width: int) -> Compressor:
        rows = rig.cache(ceil_div(context + 3, ratio), (1, 1, block[2] // ratio, width), None)
        return Compressor(ratio=ratio, bias=sinks, norm=rig.norm(width), tail=rows, rows=rows)

    compressed = compressor(ratio, block[3]) if ratio else None
    keys = compressor(ratio, index_dim) if ratio and index else None
    if keys:
        # Every other row matches well, up to `top_k`, so that no rounding can change the picks.
        data, best = keys.rows.data.float().zero_(), torch.arange(0, 2 * top_k, 2)
        data[..., 0] = 0.25
        data[
            torch.tensor(seqs[0].tables[0])[best // data.shape[3]], 0, 0, best % data.shape[3], 0
        ] = 1
        keys.rows.data.copy_(data)

    def forward(batch: InputBatch, x: Tensor, queries: Tensor, weights: Tensor) -> Tensor:
        indexer = IndexerInputs(queries, weights, keys, top_k) if keys else None
        return rig.ops.sparse_attention(
            x, sinks, window, rope, batch, norm_epsilon=0, compressed=compressed, indexer=indexer
        )

    positive = (1 + rig.floats(8, index_heads * width).abs() for width in (index_dim, 1))
    yield rig.run(forward, seqs, heads * block[3], *positive)
