"""Checks and records DeepSeek-V4's operations. The structs mirror those of src/compressed*.h."""

from ctypes import Structure, c_float, c_int64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from disagg_worker.ops.batch import InputBatch
from disagg_worker.ops.compressed import (
    Compressor,
    Gates,
    HyperConnection,
    Selection,
    check_rows,
)
from disagg_worker.ops.cpu import native
from disagg_worker.ops.cpu.native import fields
from disagg_worker.ops.cpu.recorder import Activation, Recording, recorded
from disagg_worker.ops.interface import KVCache, Norm, RopeTables, require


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


class _Gates(NamedTuple):
    values: Activation
    streams: int


class _Selection(NamedTuple):
    picks: Activation
    ratio: int


class CpuCompressed:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def gates(self, streams: Tensor, connection: HyperConnection) -> Gates:
        recorder, x = self._recording.recorder, recorded(streams)
        connection.check(x.width)
        out = recorder.activation(len(connection.bias), x.kind)
        constants = (connection.weight, connection.scales, connection.bias)
        operation = StreamGates(
            x.rows,
            *(recorder.floats(tensor, *tensor.shape) for tensor in constants),
            *(connection.streams, connection.rounds, connection.norm_epsilon, connection.epsilon),
            out.rows,
        )
        recorder.add(operation)
        return _Gates(out, connection.streams)

    def read_streams(self, streams: Tensor, gates: Gates) -> Tensor:
        assert isinstance(gates, _Gates)
        recorder, x = self._recording.recorder, recorded(streams)
        fits = x.kind == gates.values.kind and x.width % gates.streams == 0
        require(fits, "the gates are not of these streams")
        out = recorder.activation(x.width // gates.streams, x.kind)
        return recorder.record(ReadStreams(x.rows, gates.values.rows, out.rows), out)

    def write_streams(self, streams: Tensor, gates: Gates, result: Tensor) -> Tensor:
        assert isinstance(gates, _Gates)
        recorder, x, term = self._recording.recorder, recorded(streams), recorded(result)
        require(gates.values.width > gates.streams, "these gates only read")
        fits = x.kind == gates.values.kind == term.kind and x.width == gates.streams * term.width
        require(fits, "the result must have the shape of one stream")
        out = recorder.activation(x.width, x.kind)
        return recorder.record(WriteStreams(x.rows, gates.values.rows, term.rows, out.rows), out)

    def cache_rows(
        self, x: Tensor, norm: Norm, rope: RopeTables, window: KVCache, batch: InputBatch
    ) -> None:
        recorder = self._recording.recorder
        source, cache = recorder.own(x), self._rows(window, rope)
        require(source.width == cache.width, f"{source.width} features meet {cache.width}")
        recorder.add(
            CacheRows(source.rows, recorder.norm(norm, cache.width), self._rope(rope), cache)
        )

    def compress(
        self, x: Tensor, compressor: Compressor, rope: RopeTables, batch: InputBatch
    ) -> None:
        recorder, ratio = self._recording.recorder, compressor.ratio
        source, rows = recorder.own(x), self._pooled(compressor, rope)
        compressor.check(source.width)
        require(compressor.tail.data.dtype == torch.float32, "a tail holds float32")
        bias = recorder.floats(compressor.bias, ratio, source.width // 2)
        norm, tail = recorder.norm(compressor.norm, rows.width), recorder.cache(compressor.tail)
        recorder.add(Compress(source.rows, ratio, bias, norm, self._rope(rope), tail, rows))

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        keys: Compressor,
        rope: RopeTables,
        batch: InputBatch,
        *,
        count: int,
    ) -> Selection:
        recorder = self._recording.recorder
        heads, shares, cache = (
            recorder.own(queries),
            recorder.own(weights),
            self._pooled(keys, rope),
        )
        require(heads.width == shares.width * cache.width, "each head needs one weight")
        out = recorder.activation(count, heads.kind)
        turn = self._rope(rope)
        recorder.add(SelectPooled(heads.rows, shares.rows, turn, cache, keys.ratio, out.rows))
        return _Selection(out, keys.ratio)

    def attend(
        self,
        queries: Tensor,
        sinks: Tensor,
        window: KVCache,
        rope: RopeTables,
        batch: InputBatch,
        *,
        norm_epsilon: float,
        pooled: Compressor | None = None,
        selection: Selection | None = None,
    ) -> Tensor:
        recorder = self._recording.recorder
        heads, recent = recorder.own(queries), self._rows(window, rope)
        require(heads.width == len(sinks) * recent.width, "each head needs one sink")
        out = recorder.activation(heads.width, heads.kind)
        arguments = (heads.rows, recorder.floats(sinks, len(sinks)), self._rope(rope), recent)
        operation = SparseAttention(*arguments, epsilon=norm_epsilon, out=out.rows)
        if pooled is not None:
            operation.pooled, operation.ratio = self._pooled(pooled, rope), pooled.ratio
            require(operation.pooled.width == recent.width, "all rows must be equally wide")
        if selection is not None:
            assert isinstance(selection, _Selection)
            require(selection.ratio == operation.ratio, "the selection is not of these rows")
            operation.selection = selection.picks.rows
        return recorder.record(operation, out)

    def _pooled(self, compressor: Compressor, rope: RopeTables) -> native.Cache:
        require(compressor.rows.attention_window.window is None, "pooled rows must all be kept")
        return self._rows(compressor.rows, rope, compressor.ratio)

    def _rows(self, cache: KVCache, rope: RopeTables, tokens_per_row: int = 1) -> native.Cache:
        check_rows(cache, rope)
        return self._recording.recorder.cache(cache, tokens_per_row)

    def _rope(self, rope: RopeTables) -> native.Rope:
        return self._recording.recorder.rope(rope, 2 * rope.cos.shape[1])
