"""Checks and records DeepSeek Sparse Attention's operations. Its indexer runs on V4's kernels."""

from ctypes import Structure, c_float, c_int64
from typing import cast

from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.cpu import native
from disagg_worker.ops.cpu.deepseek_v4 import CacheRows, DeepseekV4Kernels
from disagg_worker.ops.interface import KVCache, LayerNorm, Norm, RopeTables, require

# kMaxKeyWidth in src/compressed.h.
_MAX_KEY_WIDTH = 576


class SparseMlaAttention(Structure):
    _fields_ = (
        *native.fields("queries picks", native.Rows),
        ("cache", native.Cache),
        ("latent", c_int64),
        ("scale", c_float),
        ("out", native.Rows),
    )


class SparseMlaKernels(DeepseekV4Kernels):
    def cache_index_keys(
        self, x: Tensor, norm: LayerNorm, rope: RopeTables, keys: KVCache, batch: InputBatch
    ) -> None:
        recorder = self.recorder
        source, cache = recorder.own(x), self._rows(keys, rope)
        require(source.width == cache.width, f"{source.width} features meet {cache.width}")
        scale = recorder.norm(Norm(norm.weight, norm.epsilon), cache.width)
        bias = recorder.floats(norm.bias, cache.width)
        recorder.add(CacheRows(source.rows, scale, self._rope(rope), cache, bias))

    def select_tokens(
        self,
        queries: Tensor,
        weights: Tensor,
        keys: KVCache,
        rope: RopeTables,
        batch: InputBatch,
        *,
        top_k: int,
    ) -> Tensor:
        return cast(Tensor, self._select(queries, weights, keys, 1, rope, top_k))

    def sparse_mla_attention(
        self,
        queries: Tensor,
        picks: Tensor,
        cache: KVCache,
        batch: InputBatch,
        *,
        scale: float,
        kv_lora_rank: int,
    ) -> Tensor:
        recorder, (_, parts, kv_heads, _, width) = self.recorder, cache.data.shape
        if width % 2 or width > _MAX_KEY_WIDTH:
            raise NotImplementedError(f"it needs rows of an even width up to {_MAX_KEY_WIDTH}")
        require(parts == kv_heads == 1, "a latent needs a cache of one part and one head")
        require(cache.attention_window.window is None, "any token may be picked, so all are kept")
        require(0 < kv_lora_rank <= width, "the latent must fit in a cached row")
        source, picked = recorder.own(queries), recorder.own(picks)
        require(source.width % width == 0, "each query head must be as wide as a cached row")
        out = recorder.activation(source.width // width * kv_lora_rank, source.kind)
        operation = SparseMlaAttention(
            source.rows, picked.rows, recorder.cache(cache), kv_lora_rank, scale, out.rows
        )
        return recorder.record(operation, out)
