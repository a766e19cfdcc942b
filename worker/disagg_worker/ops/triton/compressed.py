"""Checks the arguments of DeepSeek-V4's operations, and launches their kernels."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from disagg_worker.ops.compressed import (
    Compressor,
    Gates,
    HyperConnection,
    Selection,
    check_rows,
)
from disagg_worker.ops.interface import KVCache, Norm, RopeTables, require
from disagg_worker.ops.triton import compressed_attention as attention
from disagg_worker.ops.triton import compressed_indexer as indexer
from disagg_worker.ops.triton import compressed_rows as rows
from disagg_worker.ops.triton import compressed_streams as hyper
from disagg_worker.ops.triton.base import Operations
from disagg_worker.ops.triton.batch import AnyBatch, DeviceBatch, on_device


class StreamSizes(NamedTuple):
    streams: int
    width: int
    gates: int
    rounds: int


class IndexSizes(NamedTuple):
    heads: int
    width: int
    picks: int


class AttentionSizes(NamedTuple):
    heads: int
    width: int
    pairs: int
    window: int
    block_tokens: int
    kv_dtype: torch.dtype
    # 0 without pooled rows.
    ratio: int = 0
    overlaps: bool = False
    indexer: IndexSizes | None = None


class DeviceSelection(NamedTuple):
    picks: Tensor
    sizes: IndexSizes


class TritonCompressed:
    def __init__(self, base: Operations) -> None:
        self._base = base
        # What the model has asked for, so that just that is checked at start-up.
        self.used: set[StreamSizes | AttentionSizes] = set()

    def gates(self, streams: Tensor, connection: HyperConnection) -> Gates:
        resident, width = self._base.resident, streams.shape[1]
        connection.check(width)
        self.used.add(
            StreamSizes(connection.streams, width, len(connection.bias), connection.rounds)
        )
        weight, scales, bias = map(
            resident, (connection.weight, connection.scales, connection.bias)
        )
        connection = replace(connection, weight=weight, scales=scales, bias=bias)
        return hyper.gates(streams.contiguous(), connection)

    def read_streams(self, streams: Tensor, gates: Gates) -> Tensor:
        assert isinstance(gates, hyper.DeviceGates)
        require(len(streams) == len(gates.values), "the gates are not of these streams")
        return hyper.read_streams(streams.contiguous(), gates)

    def write_streams(self, streams: Tensor, gates: Gates, result: Tensor) -> Tensor:
        assert isinstance(gates, hyper.DeviceGates)
        require(gates.values.shape[1] > gates.streams, "these gates only read")
        fits = streams.shape == (len(gates.values), gates.streams * result.shape[1])
        require(
            fits and len(result) == len(streams), "the result must have the shape of one stream"
        )
        return hyper.write_streams(streams.contiguous(), gates, result.contiguous())

    def cache_rows(
        self, x: Tensor, norm: Norm, rope: RopeTables, window: KVCache, batch: AnyBatch
    ) -> None:
        own, width = self._checked(x, window, rope, batch), window.data.shape[-1]
        require(x.shape[1] == width, f"{x.shape[1]} features meet {width}")
        norm = self._base.resident_norm(norm, width)
        rows.cache_rows(x.contiguous(), norm, self._base.resident_rope(rope), window, own)

    def compress(
        self, x: Tensor, compressor: Compressor, rope: RopeTables, batch: AnyBatch
    ) -> None:
        own = self._checked(x, compressor.rows, rope, batch)
        compressor.check(x.shape[1])
        norm = self._base.resident_norm(compressor.norm, compressor.rows.data.shape[-1])
        compressor = replace(compressor, bias=self._base.resident(compressor.bias), norm=norm)
        rows.compress(x.contiguous(), compressor, self._base.resident_rope(rope), own)

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        keys: Compressor,
        rope: RopeTables,
        batch: AnyBatch,
        *,
        count: int,
    ) -> DeviceSelection:
        own = self._checked(queries, keys.rows, rope, batch)
        sizes = IndexSizes(weights.shape[1], keys.rows.data.shape[-1], count)
        require(
            queries.shape == (len(weights), sizes.heads * sizes.width), "each head needs one weight"
        )
        rope = self._base.resident_rope(rope)
        inputs = (queries.contiguous(), weights.contiguous(), keys, rope, own)
        return DeviceSelection(
            indexer.select(*inputs, count, self._base.card.multiprocessors), sizes
        )

    def attend(
        self,
        queries: Tensor,
        sinks: Tensor,
        window: KVCache,
        rope: RopeTables,
        batch: AnyBatch,
        *,
        norm_epsilon: float,
        pooled: Compressor | None = None,
        selection: Selection | None = None,
    ) -> Tensor:
        own, (block_tokens, width) = (
            self._checked(queries, window, rope, batch),
            window.data.shape[3:],
        )
        require(queries.shape[1] == len(sinks) * width, "each head needs one sink")
        reach, picks = window.attention_window.window, None
        if reach is None or window.attention_window.chunked:
            raise ValueError("the window must slide")
        sizes = AttentionSizes(
            len(sinks), width, rope.cos.shape[1], reach, block_tokens, window.data.dtype
        )
        if pooled is not None:
            require(pooled.rows.data.shape[-1] == width, "all rows must be equally wide")
            sizes = sizes._replace(ratio=pooled.ratio, overlaps=pooled.overlaps)
        if selection is not None:
            assert isinstance(selection, DeviceSelection)
            picks, sizes = selection.picks, sizes._replace(indexer=selection.sizes)
        self.used.add(sizes)
        sinks, rope = self._base.resident(sinks), self._base.resident_rope(rope)
        inputs = (queries.contiguous(), sinks, window, rope, own)
        return attention.attend(*inputs, norm_epsilon, pooled, picks)

    def _checked(self, x: Tensor, cache: KVCache, rope: RopeTables, batch: AnyBatch) -> DeviceBatch:
        own = on_device(batch)
        self._base.check_dtype("model.dtype", x.dtype)
        self._base.check_dtype("engine.kvCache.dtype", cache.data.dtype)
        check_rows(cache, rope)
        require(len(x) == own.capacity.own_rows, "attention needs the batch's own rows")
        return own
