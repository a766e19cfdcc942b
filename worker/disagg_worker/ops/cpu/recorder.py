"""Records a forward function as a native program: activation buffers, and a list of operations.

Each table that an operation indexes by the batch gets a bounds check, which runs before the pass,
so that the kernels need none.
"""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from disagg_worker.batch.input_batch import Forward, InputBatch
from disagg_worker.core.sequence import NONE
from disagg_worker.ops.backend import Backend
from disagg_worker.ops.cpu import native
from disagg_worker.ops.cpu.arena import Arena
from disagg_worker.ops.cpu.program import NativeProgram
from disagg_worker.ops.interface import (
    KVCache,
    KvScales,
    Norm,
    PackedWeight,
    RopeTables,
    TokenSet,
    require,
)

ELEMENTS = {
    torch.float32: native.Element.FLOAT,
    torch.bfloat16: native.Element.BF16,
    torch.float8_e4m3fn: native.Element.E4M3,
}
# What a forward function gets for a batch while it is recorded. To look inside it fails.
_BATCH = cast(InputBatch, object())
_MAX_GROUPS = 256


class Packed(NamedTuple):
    memory: Tensor
    layout: native.Matrix


class Activation:
    """Stands for a tensor during recording. It is not one, so that a torch operation on it, which
    a replay would leave out, fails at once."""

    def __init__(self, buffer: Tensor, kind: TokenSet) -> None:
        self.buffer = buffer
        self.kind = kind
        self.shape, self.width, self.dtype = buffer.shape, buffer.shape[1], buffer.dtype
        self.rows = native.Rows(buffer.data_ptr(), self.width, kind)


def recorded(x: object) -> Activation:
    if not isinstance(x, Activation):
        raise TypeError("an activation must come straight from another kernel")
    return x


class Recorder:
    def __init__(self, program: NativeProgram, max_tokens: int, max_outputs: int) -> None:
        self.program = program
        self._max_tokens, self._max_outputs = max_tokens, max_outputs
        self._arena = Arena()
        self._spare: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)
        self._checks: set[tuple[type, bytes]] = set()
        self.check(native.ShapeBound(max_tokens, max_outputs))

    def activation(self, width: int, kind: TokenSet) -> Activation:
        """Its buffer is reused once the forward function drops its last reference."""
        height = self._max_outputs if kind == TokenSet.OUTPUTS else self._max_tokens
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
        """Adds a bounds check, once, however many layers ask for it."""
        if (key := (type(bound), bytes(bound))) not in self._checks:
            self._checks.add(key)
            self.add(bound)

    def limit(self, subject: native.Subject, limit: int) -> None:
        self.check(native.Bound(subject, limit))

    def own(self, x: Tensor) -> Activation:
        """Requires an activation with a row for each local token."""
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


class RecordingBackend(Backend):
    """Calls a forward function once, to record it, and then replays it in one native call."""

    def __init__(self, name: str, library_file: Path, threads: int) -> None:
        super().__init__()
        self.name = name
        self._library = native.load_library(library_file)
        self._threads = threads
        self._recorder: Recorder | None = None

    @property
    def recorder(self) -> Recorder:
        if self._recorder is None:
            raise RuntimeError("the cpu kernels run only in a function given to `compile`")
        return self._recorder

    def limit_threads(self, threads: int) -> None:
        self._library.disagg_limit_threads(threads)

    def compile(self, forward: Forward, *, max_tokens: int, max_outputs: int) -> Forward:
        program = NativeProgram(self._library, self._threads)
        # A kernel's check is compiled in the middle of the function that first uses that kernel.
        outer, self._recorder = self._recorder, Recorder(program, max_tokens, max_outputs)
        try:
            result = recorded(forward(_BATCH))
        finally:
            self._recorder = outer
        view = program.view(result.buffer, result.kind)

        def replay(batch: InputBatch) -> Tensor:
            program.run(batch)
            return view()

        return replay

    def call(
        self,
        function: Callable[..., None],
        inputs: Sequence[Tensor],
        batch: InputBatch,
        *,
        width: int,
        rows: TokenSet | None = None,
        in_place: bool = False,
    ) -> Tensor:
        sources = [recorded(x) for x in inputs]
        require(bool(sources) or rows is not None, "a call without inputs needs `rows`")
        out = self.recorder.activation(width, sources[0].kind if rows is None else rows)
        program = self.recorder.program
        views = [program.view(argument.buffer, argument.kind) for argument in (*sources, out)]
        program.add_call(lambda: function(*(view() for view in views)))
        return cast(Tensor, out)

    def run_torch(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        gives: TokenSet | None,
    ) -> Any:
        """Records a call back into Python. A run on one padded token shows the result's width."""
        leaves, structure = tree_flatten((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, Activation)]
        places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Activation)]
        # The callback must not hold the activations, or their buffers would never be reused.
        constants = [None if isinstance(leaf, Activation) else leaf for leaf in leaves]
        current = self.recorder.program.current

        def invoke(batch: InputBatch | None, tensors: Sequence[Tensor]) -> Any:
            values = [batch if value is _BATCH else value for value in constants]
            for place, tensor in zip(places, tensors, strict=True):
                values[place] = tensor
            given, named = tree_unflatten(values, structure)
            return function(*given, **named)

        def replay(*tensors: Tensor) -> None:
            if (result := invoke(current.batch, tensors[:-1])) is not None:
                tensors[-1].copy_(result)

        sample = invoke(_one_padded_token(), [torch.zeros(1, x.width) for x in inputs])
        width = 0 if sample is None else sample.shape[1]
        rows = TokenSet.ALL if gives is None and not inputs else gives
        out = self.call(replay, cast(list[Tensor], inputs), _BATCH, width=width, rows=rows)
        return None if sample is None else out


def _one_padded_token() -> InputBatch:
    zero = torch.zeros(1, dtype=torch.int32)
    return InputBatch(
        input_ids=zero + NONE,
        logits_indices=zero + NONE,
        hidden_indices=zero + NONE,
        first_local=zero,
        positions=zero,
        query_start_loc=zero.expand(2),
        slots=zero,
        block_tables=zero.expand(_MAX_GROUPS, 1, 1),
    )
