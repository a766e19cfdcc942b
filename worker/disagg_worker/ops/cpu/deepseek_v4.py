"""Checks and records DeepSeek-V4's operations. The structs mirror those of src/compressed*.h."""

from ctypes import Structure, c_float, c_int64, c_void_p

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.cpu import native
from disagg_worker.ops.cpu.native import fields
from disagg_worker.ops.cpu.recorder import Activation, RecordingBackend, recorded
from disagg_worker.ops.interface import (
    STREAM_COUNTS,
    Compressor,
    HyperConnection,
    IndexerInputs,
    KVCache,
    Norm,
    RopeTables,
    check_rows,
    require,
)


class StreamGates(Structure):
    _fields_ = (
        ("x", native.Rows),
        *fields("weight scales bias", c_void_p),
        *fields("streams rounds", c_int64),
        *fields("norm_epsilon epsilon", c_float),
        ("out", native.Rows),
    )


class ReadStreams(Structure):
    _fields_ = fields("x gates out", native.Rows)


class WriteStreams(Structure):
    _fields_ = fields("x gates result out", native.Rows)


class CacheRows(Structure):
    _fields_ = (
        ("x", native.Rows),
        ("norm", native.Norm),
        ("rope", native.Rope),
        ("window", native.Cache),
        ("bias", c_void_p),
    )


class Compress(Structure):
    _fields_ = (
        ("x", native.Rows),
        ("ratio", c_int64),
        ("bias", c_void_p),
        ("norm", native.Norm),
        ("rope", native.Rope),
        *fields("tail rows", native.Cache),
    )


class SelectPooled(Structure):
    _fields_ = (
        *fields("queries weights", native.Rows),
        ("rope", native.Rope),
        ("keys", native.Cache),
        ("ratio", c_int64),
        ("out", native.Rows),
    )


class SparseAttention(Structure):
    _fields_ = (
        ("queries", native.Rows),
        ("sinks", c_void_p),
        ("rope", native.Rope),
        *fields("window pooled", native.Cache),
        ("ratio", c_int64),
        ("selection", native.Rows),
        ("epsilon", c_float),
        ("out", native.Rows),
    )


class DeepseekV4Kernels(RecordingBackend):
    def hc_gates(self, streams: Tensor, connection: HyperConnection) -> Tensor:
        recorder, x = self.recorder, recorded(streams)
        connection.check(x.width)
        out = recorder.activation(len(connection.bias), x.kind)
        constants = (connection.weight, connection.scales, connection.bias)
        operation = StreamGates(
            x.rows,
            *(recorder.floats(tensor, *tensor.shape) for tensor in constants),
            *(connection.streams, connection.rounds, connection.norm_epsilon, connection.epsilon),
            out.rows,
        )
        return recorder.record(operation, out)

    def hc_read(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        x, weights = recorded(streams), recorded(gates)
        fits = x.kind == weights.kind and x.width % count == 0 and weights.width >= count
        require(fits, "the gates are not of these streams")
        out = self.recorder.activation(x.width // count, x.kind)
        return self.recorder.record(ReadStreams(x.rows, weights.rows, out.rows), out)

    def hc_write(self, streams: Tensor, gates: Tensor, result: Tensor) -> Tensor:
        x, weights, term = recorded(streams), recorded(gates), recorded(result)
        count, rest = divmod(x.width, term.width)
        fits = x.kind == weights.kind == term.kind and not rest and count in STREAM_COUNTS
        require(fits, "the result must have the shape of one stream")
        require(weights.width == count * (2 + count), "these gates do not write")
        out = self.recorder.activation(x.width, x.kind)
        return self.recorder.record(WriteStreams(x.rows, weights.rows, term.rows, out.rows), out)

    def cache_window(
        self, x: Tensor, norm: Norm, rope: RopeTables, window: KVCache, batch: InputBatch
    ) -> None:
        recorder = self.recorder
        source, cache = recorder.own(x), self._rows(window, rope)
        require(source.width == cache.width, f"{source.width} features meet {cache.width}")
        recorder.add(
            CacheRows(source.rows, recorder.norm(norm, cache.width), self._rope(rope), cache)
        )

    def compress(
        self, x: Tensor, compressor: Compressor, rope: RopeTables, batch: InputBatch
    ) -> None:
        recorder, ratio = self.recorder, compressor.ratio
        source, rows = recorder.own(x), self._pooled(compressor, rope)
        compressor.check(source.width)
        require(compressor.tail.data.dtype == torch.float32, "a tail holds float32")
        bias = recorder.floats(compressor.bias, ratio, source.width // 2)
        norm, tail = recorder.norm(compressor.norm, rows.width), recorder.cache(compressor.tail)
        recorder.add(Compress(source.rows, ratio, bias, norm, self._rope(rope), tail, rows))

    def sparse_attention(
        self,
        queries: Tensor,
        sinks: Tensor,
        window: KVCache,
        rope: RopeTables,
        batch: InputBatch,
        *,
        norm_epsilon: float,
        compressed: Compressor | None = None,
        indexer: IndexerInputs | None = None,
    ) -> Tensor:
        recorder = self.recorder
        heads, recent = recorder.own(queries), self._rows(window, rope)
        require(heads.width == len(sinks) * recent.width, "each head needs one sink")
        picks = indexer and self._select(
            *indexer[:2], indexer.keys.rows, indexer.keys.ratio, rope, indexer.top_k
        )
        out = recorder.activation(heads.width, heads.kind)
        arguments = (heads.rows, recorder.floats(sinks, len(sinks)), self._rope(rope), recent)
        operation = SparseAttention(*arguments, epsilon=norm_epsilon, out=out.rows)
        if compressed is not None:
            operation.pooled, operation.ratio = self._pooled(compressed, rope), compressed.ratio
            require(operation.pooled.width == recent.width, "all rows must be equally wide")
        if indexer and picks:
            require(indexer.keys.ratio == operation.ratio, "the indexer is not of these rows")
            operation.selection = picks.rows
        return recorder.record(operation, out)

    def _select(
        self,
        queries: Tensor,
        shares: Tensor,
        rows: KVCache,
        ratio: int,
        rope: RopeTables,
        top_k: int,
    ) -> Activation:
        heads, weights = self.recorder.own(queries), self.recorder.own(shares)
        require(rows.attention_window.window is None, "an indexer's keys must all be kept")
        keys = self._rows(rows, rope, ratio)
        require(heads.width == weights.width * keys.width, "each head needs one weight")
        out = self.recorder.activation(top_k, heads.kind)
        rotary = self._rope(rope)
        self.recorder.add(SelectPooled(heads.rows, weights.rows, rotary, keys, ratio, out.rows))
        return out

    def _pooled(self, compressor: Compressor, rope: RopeTables) -> native.Cache:
        require(compressor.rows.attention_window.window is None, "pooled rows must all be kept")
        return self._rows(compressor.rows, rope, compressor.ratio)

    def _rows(self, cache: KVCache, rope: RopeTables, tokens_per_row: int = 1) -> native.Cache:
        check_rows(cache, rope)
        return self.recorder.cache(cache, tokens_per_row)

    def _rope(self, rope: RopeTables) -> native.Rope:
        return self.recorder.rope(rope, 2 * rope.cos.shape[1])
