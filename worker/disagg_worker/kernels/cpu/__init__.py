"""The `cpu` back end: each operation checks its shapes and records itself for the library in src/.

Within one instruction set, every logit has the same bits whatever the batch, the chunks, the
blocks or the number of threads.
"""

from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_worker.kernels.cpu import native
from disagg_worker.kernels.cpu.arena import Arena
from disagg_worker.kernels.cpu.program import Activation, Program
from disagg_worker.kernels.interface import Batch, Forward, KvScales, Matrix, Norm, Rope


class CpuKernels:
    device = torch.device("cpu")

    def __init__(self, name: str, library_file: Path, threads: int) -> None:
        self.name = name
        self._library = native.load_library(library_file)
        self._threads = threads
        self._weights = Arena()
        self._recording: Program | None = None

    def pack(self, weight: Tensor) -> Matrix:
        return self._pack(weight.contiguous(), None)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        _require((gate.shape, gate.dtype) == (up.shape, up.dtype), "gate and up must be alike")
        return self._pack(gate.contiguous(), up.contiguous())

    def compile(self, forward: Forward, *, max_rows: int, max_outputs: int) -> Forward:
        program = self._recording = Program(self._library, self._threads, max_rows, max_outputs)
        try:
            # There is no batch yet, and a forward function that looks inside this one fails.
            result = _recorded(forward(cast(Batch, None)))
        finally:
            self._recording = None
        values = result.buffer.numpy()  # Slicing it in torch would give up the GIL.

        def replay(batch: Batch) -> Tensor:
            program.run(batch)
            rows = batch.output_rows if result.selected else batch.tokens
            return torch.from_numpy(values[: len(rows)])

        return replay

    def embed(self, table: Matrix, batch: Batch) -> Tensor:
        out = self._program.activation(table.columns, selected=False)
        return self._record(native.Embed(self._matrix(table, gated=False), out.rows), out)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        source = _recorded(x)
        out = self._program.activation(source.width, selected=source.selected)
        operation = native.RmsNorm(source.rows, self._norm(norm, source.width), out.rows)
        return self._record(operation, out)

    def linear(
        self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None, add: Tensor | None = None
    ) -> Tensor:
        return self._linear(_recorded(x), self._matrix(weight, gated=False), bias, add)

    def gated_linear(self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None) -> Tensor:
        return self._linear(_recorded(x), self._matrix(weight, gated=True), bias, None)

    def rope_and_cache(
        self,
        qkv: Tensor,
        rope: Rope,
        cache: Tensor,
        batch: Batch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        scales: KvScales | None = None,
    ) -> Tensor:
        _refuse(scales is not None, "scales for the KV cache")
        source, layer = _recorded(qkv), self._cache(cache)
        query_width = source.width - 2 * layer.heads * layer.head_dim
        out = self._heads(source, query_width, layer)
        positions = len(rope.cos)
        tables = [self._floats(t, positions, layer.head_dim // 2) for t in (rope.cos, rope.sin)]
        norms = [self._norm(norm, layer.head_dim) for norm in (query_norm, key_norm)]
        operation = native.RopeAndCache(source.rows, *tables, positions, *norms, layer, out.rows)
        return self._record(operation, out)

    def attention(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        *,
        scale: float,
        window: int | None = None,
        scales: KvScales | None = None,
    ) -> Tensor:
        _refuse(window is not None, "sliding-window attention")
        _refuse(scales is not None, "scales for the KV cache")
        source, layer = _recorded(queries), self._cache(cache)
        out = self._heads(source, source.width, layer)
        return self._record(native.Attention(source.rows, layer, scale, out.rows), out)

    def select_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        source = _recorded(x)
        _require(not source.selected, "the outputs were already selected")
        out = self._program.activation(source.width, selected=True)
        return self._record(native.SelectOutputs(source.rows, out.rows), out)

    @property
    def _program(self) -> Program:
        if self._recording is None:
            raise RuntimeError("the cpu kernels run only in a function given to `compile`")
        return self._recording

    def _record(self, operation: native.Operation, out: Activation) -> Tensor:
        self._program.add(operation)
        return cast(Tensor, out)

    def _pack(self, weight: Tensor, up: Tensor | None) -> Matrix:
        rows, columns = weight.shape
        if _is_bf16(weight) and columns % 2:
            raise ConfigError(
                f"the cpu kernels need bfloat16 weights of even width, and one has {columns} "
                "columns; set model.dtype to float32"
            )
        matrix = native.Matrix(None, rows, columns, _is_bf16(weight), up is not None)
        data = self._weights.allocate(self._library.disagg_packed_bytes(matrix)).view(weight.dtype)
        matrix.words = data.data_ptr()
        self._library.disagg_pack(matrix, weight.data_ptr(), None if up is None else up.data_ptr())
        return Matrix(rows, columns, data, gated=up is not None)

    def _linear(
        self, x: Activation, weight: native.Matrix, bias: Tensor | None, add: Tensor | None
    ) -> Tensor:
        _require(x.width == weight.columns, f"{x.width} features meet {weight.columns} columns")
        scratch = self._program.activation(x.width, selected=x.selected)
        out = self._program.activation(weight.rows, selected=x.selected)
        operation = native.Linear(x=x.rows, weight=weight, scratch=scratch.rows, out=out.rows)
        if bias is not None:
            shape = (2, out.width) if weight.gated else (out.width,)
            operation.bias = self._floats(bias, *shape)
        if add is not None:
            term = _recorded(add)
            alike = (term.width, term.selected) == (out.width, out.selected)
            _require(alike, "`add` must have the shape of the result")
            operation.add = term.rows
        return self._record(operation, out)

    def _heads(self, source: Activation, width: int, cache: native.Cache) -> Activation:
        """A result with a value for each query head."""
        _require(not source.selected, "attention needs every row, not the selected outputs")
        grouped = width > 0 and width % (cache.heads * cache.head_dim) == 0
        _require(grouped, "the query heads must be a multiple of the cache's heads")
        return self._program.activation(width, selected=False)

    def _matrix(self, matrix: Matrix, *, gated: bool) -> native.Matrix:
        _require(matrix.gated == gated, "`pack_gated` and `gated_linear` go only with each other")
        words = self._program.address(matrix.data)
        return native.Matrix(words, matrix.rows, matrix.columns, _is_bf16(matrix.data), gated)

    def _norm(self, norm: Norm | None, width: int) -> native.Norm:
        if norm is None:
            return native.Norm()
        return native.Norm(self._floats(norm.weight, width), norm.epsilon)

    def _floats(self, tensor: Tensor, *shape: int) -> int:
        fits = tensor.dtype == torch.float32 and tensor.shape == shape
        _require(fits, f"expected float32 {shape}, not {tensor.dtype} {tuple(tensor.shape)}")
        return self._program.address(tensor.contiguous())

    def _cache(self, cache: Tensor) -> native.Cache:
        _refuse(cache.dtype == torch.float8_e4m3fn, "FP8 KV cache (engine.kvCache.dtype)")
        blocks, pair, heads, block_tokens, head_dim = cache.shape
        _require(pair == 2 and cache[0].is_contiguous(), "the cache must be a layer of the pool")
        limit = self._library.disagg_max_head_dim()
        if head_dim % 2 or head_dim > limit:
            raise ConfigError(
                f"the cpu kernels need an even head_dim of at most {limit}, and the model's is "
                f"{head_dim}; set engine.kernels to reference"
            )
        sizes = (blocks, cache.stride(0), heads, block_tokens, head_dim)
        return native.Cache(self._program.address(cache), *sizes, _is_bf16(cache))


def _recorded(x: object) -> Activation:
    if not isinstance(x, Activation):
        raise TypeError("an activation must come straight from another kernel")
    return x


def _is_bf16(tensor: Tensor) -> bool:
    _require(tensor.dtype in (torch.bfloat16, torch.float32), f"{tensor.dtype} is not supported")
    return tensor.dtype == torch.bfloat16


def _refuse(wanted: bool, option: str) -> None:
    if wanted:
        raise ConfigError(f"engine.kernels: cpu has no {option}; choose triton or reference")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
