"""Builds a program: buffers for its activations, and checked arguments for its operations.

Whatever an argument lets an operation index by the batch is given a bound here, so that native
code never has to doubt an index.
"""

import ctypes
import weakref
from collections import defaultdict
from typing import cast

import torch
from torch import Tensor

from disagg_worker.ops.batch import InputBatch
from disagg_worker.ops.cpu import native
from disagg_worker.ops.cpu.arena import Arena
from disagg_worker.ops.cpu.program import NativeProgram
from disagg_worker.ops.cpu.weights import ELEMENTS, Packed
from disagg_worker.ops.interface import (
    Forward,
    KVCache,
    KvScales,
    Norm,
    PackedWeight,
    RopeTables,
    TokenSet,
    require,
)


class Activation:
    """Stands for a tensor during recording. It is not one, so that a torch operation on it, which
    a replay would leave out, fails at once."""

    def __init__(self, buffer: Tensor, kind: TokenSet) -> None:
        self.buffer = buffer
        self.kind = kind
        self.width = buffer.shape[1]
        self.rows = native.Rows(buffer.data_ptr(), self.width, kind)


def recorded(x: object) -> Activation:
    if not isinstance(x, Activation):
        raise TypeError("an activation must come straight from another kernel")
    return x


class Recorder:
    def __init__(self, program: NativeProgram, max_rows: int, max_outputs: int) -> None:
        self.program = program
        self._max_rows, self._max_outputs = max_rows, max_outputs
        self._arena = Arena()
        self._spare: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)
        self._checks: set[tuple[type, bytes]] = set()
        self.check(native.ShapeBound(max_rows, max_outputs))

    def activation(self, width: int, kind: TokenSet) -> Activation:
        """Its buffer serves later operations once the forward function has let go of it."""
        height = self._max_outputs if kind == TokenSet.OUTPUTS else self._max_rows
        spare = self._spare[height, width]
        if not spare:
            spare.append(self._arena.floats(height, width))
            self.program.address(spare[0])
        activation = Activation(spare.pop(), kind)
        weakref.finalize(activation, spare.append, activation.buffer).atexit = False
        return activation

    def add(self, operation: ctypes.Structure) -> None:
        self.program.add(operation)

    def record(self, operation: ctypes.Structure, out: Activation) -> Tensor:
        self.add(operation)
        return cast(Tensor, out)

    def check(self, bound: ctypes.Structure) -> None:
        """Every layer asks for the same ones, and a batch passes each once."""
        if (key := (type(bound), bytes(bound))) not in self._checks:
            self._checks.add(key)
            self.add(bound)

    def limit(self, subject: native.Subject, limit: int) -> None:
        self.check(native.Bound(subject, limit))

    def own(self, x: Tensor) -> Activation:
        """An activation whose rows go with the batch's positions."""
        source = recorded(x)
        require(
            source.kind != TokenSet.OUTPUTS, "attention needs every row, not the selected outputs"
        )
        if source.kind == TokenSet.ALL:
            self.limit(native.Subject.OTHERS_ROWS, 0)
        return source

    def floats(self, tensor: Tensor, *shape: int) -> int:
        fits = tensor.dtype == torch.float32 and tensor.shape == shape
        require(fits, f"expected float32 {shape}, not {tensor.dtype} {tuple(tensor.shape)}")
        return self.program.address(tensor.contiguous())

    def by_position(self, table: Tensor, *shape: int) -> int:
        self.limit(native.Subject.POSITIONS, len(table))
        return self.floats(table, len(table), *shape)

    def matrix(self, matrix: PackedWeight, *, gated: bool = False, count: int = 1) -> native.Matrix:
        require(matrix.gated == gated, "`pack_gated` and `gated_linear` go only with each other")
        require(matrix.count == count, f"expected {count} weights, not {matrix.count}")
        assert isinstance(matrix.data, Packed)
        self.program.address(matrix.data.memory)
        return matrix.data.layout

    def norm(self, norm: Norm | None, width: int) -> native.Norm:
        if norm is None:
            return native.Norm()
        return native.Norm(self.floats(norm.weight, width), norm.epsilon)

    def rope(self, rope: RopeTables | None, width: int) -> native.Rope:
        if rope is None:
            return native.Rope()
        half, odd = divmod(width, 2)
        require(not odd, f"a rope turns pairs of features, and there are {width}")
        return native.Rope(self.by_position(rope.cos, half), self.by_position(rope.sin, half), half)

    def cache(self, cache: KVCache, tokens_per_row: int = 1) -> native.Cache:
        data, scales = cache.data, cache.scales or KvScales()
        blocks, _, heads, block_rows, width = data.shape
        require(data[:1].is_contiguous() and cache.group >= 0, "a cache is a slot of the pool")
        require(data.dtype in ELEMENTS, f"a cache cannot hold {data.dtype}")
        window = cache.attention_window.window
        require(window is None or window > 0, f"a window cannot be {window} tokens")
        attention_window = native.Retention(window or 0, cache.attention_window.chunked)
        self.check(
            native.TableBound(cache.group, blocks, block_rows * tokens_per_row, attention_window)
        )
        shape = (data.stride(0), heads, block_rows, width, ELEMENTS[data.dtype], cache.group)
        return native.Cache(
            self.program.address(data), *shape, attention_window, scales.key, scales.value
        )


class Recording:
    """The base of each family of operations."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self._library = library
        self._threads = threads
        self._recorder: Recorder | None = None

    @property
    def recorder(self) -> Recorder:
        if self._recorder is None:
            raise RuntimeError("the cpu kernels run only in a function given to `compile`")
        return self._recorder

    def compile(self, forward: Forward, *, max_rows: int, max_outputs: int) -> Forward:
        program = NativeProgram(self._library, self._threads)
        self._recorder = Recorder(program, max_rows, max_outputs)
        try:
            # There is no batch yet, and a forward function that looks inside this one fails.
            result = recorded(forward(cast(InputBatch, None)))
        finally:
            self._recorder = None
        view = program.view(result.buffer, result.kind)

        def replay(batch: InputBatch) -> Tensor:
            program.run(batch)
            return view()

        return replay
