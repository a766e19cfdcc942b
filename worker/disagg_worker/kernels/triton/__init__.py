"""The `triton` back end: cuBLAS multiplies, and Triton kernels do the rest.

Activations have the weights' dtype. No operation waits for the device, and none compiles a second
time for another batch. With TRITON_INTERPRET=1 the same kernels run, slowly, on the CPU.
"""

from collections.abc import MutableMapping, Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from disagg_api.errors import ConfigError
from disagg_worker.core.plan import Chunk
from disagg_worker.kernels.interface import Batch, Forward, KvScales, Matrix, Norm, Rope
from disagg_worker.kernels.triton import attention, copies, rowwise, sampler
from disagg_worker.kernels.triton.batch import NONE, BatchWriter, Capacity, DeviceBatch
from disagg_worker.kernels.triton.card import default_device, describe
from disagg_worker.kernels.triton.rope import rope_and_cache

_UNSCALED = KvScales()


class TritonKernels:
    name = "triton"

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device or default_device()
        self._uploaded: MutableMapping[Tensor, dict[torch.dtype, Tensor]] = WeakIdKeyDictionary()
        self._card = describe(self.device)

    def capacity(
        self,
        *,
        rows: int,
        sequences: int,
        list_entries: int,
        heads: int,
        kv_heads: int,
        prefill: bool,
        decode_rows: int = 1,
    ) -> Capacity:
        """With shares that give each multiprocessor three decode programs, or two of prefill."""
        return Capacity(
            rows=rows,
            sequences=sequences,
            list_entries=list_entries,
            decode_rows=decode_rows,
            decode_shares=max(3 * self._card.multiprocessors // kv_heads, 2),
            prefill_shares=max(2 * self._card.multiprocessors // heads, 2) if prefill else 0,
        )

    def upload(
        self, capacity: Capacity, chunks: Sequence[Chunk], output_rows: Sequence[int] | None = None
    ) -> DeviceBatch:
        """A batch in buffers of its own. A runner that keeps its buffers uses `BatchWriter`."""
        buffer = torch.empty(capacity.buffer_bytes, dtype=torch.uint8)
        BatchWriter(capacity, buffer).write(chunks, output_rows)
        sampled = torch.full((capacity.sequences,), NONE, dtype=torch.int32, device=self.device)
        return DeviceBatch.over(capacity, buffer.to(self.device), sampled)

    def fitted(
        self, chunks: Sequence[Chunk], *, heads: int = 32, kv_heads: int = 8, outputs: int = 0
    ) -> Capacity:
        """The least capacity that holds `chunks`. The heads bear on speed alone."""
        return self.capacity(
            rows=sum(len(chunk.tokens) for chunk in chunks),
            sequences=max(len(chunks), outputs),
            list_entries=sum(len(chunk.blocks) + len(chunk.banned_tokens) for chunk in chunks),
            heads=heads,
            kv_heads=kv_heads,
            prefill=any(len(chunk.tokens) > 1 for chunk in chunks),
        )

    def pack(self, weight: Tensor) -> Matrix:
        self._check_dtype("model.dtype", weight.dtype)
        data = weight.to(self.device, copy=True, memory_format=torch.contiguous_format)
        return Matrix(weight.shape[0], weight.shape[1], data)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        both = self.pack(torch.cat([gate, up]))
        return Matrix(gate.shape[0], gate.shape[1], both.data, gated=True)

    def compile(self, forward: Forward, *, max_rows: int, max_outputs: int) -> Forward:
        """The plain way to run: it waits for the device, and gives float32 logits on the host."""

        def run(batch: Batch) -> Tensor:
            chunks, outputs = _chunks(batch), batch.output_rows.tolist()
            uploaded = self.upload(self.fitted(chunks, outputs=len(outputs)), chunks, outputs)
            return forward(cast(Batch, uploaded))[: len(outputs)].to("cpu", torch.float32)

        return run

    def embed(self, table: Matrix, batch: Batch | DeviceBatch) -> Tensor:
        return rowwise.embed(table.data, _on_device(batch))

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.rms_norm(x.contiguous(), self._norm(norm, x.shape[1]))

    def linear(
        self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None, add: Tensor | None = None
    ) -> Tensor:
        bias = None if bias is None else self._resident(bias, x.dtype).flatten()
        if add is None:
            return torch.nn.functional.linear(x, weight.data, bias)
        # Summing into the residual makes the addition part of the multiply.
        total = (add.clone() if add is x else add).addmm_(x, weight.data.T)
        return total if bias is None else total.add_(bias)

    def gated_linear(self, x: Tensor, weight: Matrix, *, bias: Tensor | None = None) -> Tensor:
        return rowwise.gate(self.linear(x, weight, bias=bias))

    def rope_and_cache(
        self,
        qkv: Tensor,
        rope: Rope,
        cache: Tensor,
        batch: Batch | DeviceBatch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        scales: KvScales | None = None,
    ) -> Tensor:
        rows = _on_device(batch)
        self._check_heads(qkv, cache, rows)
        head_dim = cache.shape[-1]
        _require(rope.cos.shape[1] * 2 == head_dim, "the rotation must span the head")
        rope = Rope(self._resident(rope.cos), self._resident(rope.sin))
        norms = (
            query_norm and self._norm(query_norm, head_dim),
            key_norm and self._norm(key_norm, head_dim),
        )
        return rope_and_cache(qkv.contiguous(), rope, cache, rows, norms, scales or _UNSCALED)

    def attention(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch | DeviceBatch,
        *,
        scale: float,
        window: int | None = None,
        scales: KvScales | None = None,
    ) -> Tensor:
        rows = _on_device(batch)
        self._check_heads(queries, cache, rows)
        _require(scale > 0 and (window is None or window > 0), "scale and window must be positive")
        return attention.attend(
            queries.contiguous(),
            cache,
            rows,
            scale,
            window,
            scales or _UNSCALED,
            self._card.shared_bytes,
        )

    def select_outputs(self, x: Tensor, batch: Batch | DeviceBatch) -> Tensor:
        return rowwise.select_rows(x.contiguous(), _on_device(batch).output_rows)

    def sample(self, logits: Tensor, batch: DeviceBatch) -> None:
        """Writes each chunk's token, or NONE, to `batch.sampled`. Overwrites banned logits."""
        self._check_dtype("model.dtype", logits.dtype)
        _require(len(logits) == batch.capacity.sequences, "each sequence needs a row of logits")
        if logits.shape[1] > sampler.MAX_VOCAB:
            raise ConfigError(
                f"model.name: the triton kernels sample from at most {sampler.MAX_VOCAB} tokens, "
                f"and the model has {logits.shape[1]}; use another model"
            )
        sampler.sample(logits.contiguous(), batch)

    def gather(self, pool: Tensor, spans: copies.Spans, packed: Tensor) -> None:
        """Copies the pool's (offset, size) byte spans, end to end, to the start of `packed`."""
        copies.copy_spans(pool, spans, packed, to_pool=False)

    def scatter(self, pool: Tensor, spans: copies.Spans, packed: Tensor) -> None:
        """The reverse of `gather`."""
        copies.copy_spans(pool, spans, packed, to_pool=True)

    def _resident(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """A model's small constant, on the device. The copy lives as long as the original."""
        if tensor.device == self.device and tensor.dtype == dtype and tensor.is_contiguous():
            return tensor
        by_dtype = self._uploaded.setdefault(tensor, {})
        if dtype not in by_dtype:
            by_dtype[dtype] = tensor.to(self.device, dtype).contiguous()
        return by_dtype[dtype]

    def _norm(self, norm: Norm, width: int) -> Norm:
        _require(norm.weight.shape == (width,), f"the norm must have {width} weights")
        return Norm(self._resident(norm.weight), norm.epsilon)

    def _check_heads(self, heads: Tensor, cache: Tensor, batch: DeviceBatch) -> None:
        _, _, kv_heads, block_tokens, head_dim = cache.shape
        self._check_dtype("model.dtype", heads.dtype)
        self._check_dtype("engine.kvCache.dtype", cache.dtype)
        if head_dim % 2 or head_dim > attention.MAX_HEAD_DIM:
            raise ConfigError(
                f"the triton kernels need an even head_dim of at most {attention.MAX_HEAD_DIM}, "
                f"and the model's is {head_dim}; use another model"
            )
        plane = block_tokens * head_dim
        strides = (kv_heads * plane, plane, head_dim, 1)
        _require(cache.stride()[1:] == strides, "the cache must be a layer of the pool")
        _require(len(heads) == batch.capacity.rows, "attention needs every row of the batch")
        grouped = heads.shape[1] % (kv_heads * head_dim) == 0
        _require(grouped, "the query heads must be a multiple of the cache's heads")

    def _check_dtype(self, field: str, dtype: torch.dtype) -> None:
        if dtype == torch.bfloat16 and self.device.type == "cpu":
            raise ConfigError(
                f"{field}: Triton's interpreter gives wrong results in bfloat16; set it to float32"
            )
        if dtype == torch.float8_e4m3fn and not self._card.has_fp8:
            raise ConfigError(f"{field}: this GPU is older than FP8; set it to bfloat16")


def _chunks(batch: Batch) -> list[Chunk]:
    bounds = pairwise(batch.row_starts.tolist())
    return [
        Chunk(batch.tokens[start:end].tolist(), int(batch.positions[start]), table)
        for (start, end), table in zip(bounds, batch.block_tables.tolist(), strict=True)
    ]


def _on_device(batch: Batch | DeviceBatch) -> DeviceBatch:
    if not isinstance(batch, DeviceBatch):
        raise TypeError("the triton kernels take a DeviceBatch, or run through `compile`")
    return batch


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
