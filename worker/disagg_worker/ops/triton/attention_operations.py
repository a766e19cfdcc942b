"""The operations that write a paged cache, and attend over it."""

from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_worker.ops.interface import KVCache, Norm, RopeTables, require
from disagg_worker.ops.triton.attention import MAX_HEAD_DIM, MAX_LATENT, MAX_TAIL, attend
from disagg_worker.ops.triton.base import Operations
from disagg_worker.ops.triton.batch import AnyBatch, DeviceBatch, on_device
from disagg_worker.ops.triton.rope import mla_rope_and_cache, rope_and_cache
from disagg_worker.ops.triton.variants import Heads


class AttentionOperations(Operations):
    def rope_and_cache(
        self,
        qkv: Tensor,
        rope: RopeTables | None,
        cache: KVCache,
        batch: AnyBatch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        query_scales: Tensor | None = None,
    ) -> Tensor:
        rows, head_dim = on_device(batch), cache.data.shape[-1]
        self._check(qkv, cache, rows, None)
        require(not rope or rope.cos.shape[1] * 2 == head_dim, "the rotation must span the head")
        norms = (
            query_norm and self.resident_norm(query_norm, head_dim),
            key_norm and self.resident_norm(key_norm, head_dim),
        )
        scales = None if query_scales is None else self.resident(query_scales)
        return rope_and_cache(
            qkv.contiguous(), rope and self.resident_rope(rope), cache, rows, norms, scales
        )

    def attention(
        self, queries: Tensor, cache: KVCache, batch: AnyBatch, *, scale: float
    ) -> Tensor:
        return self._attend(queries, cache, on_device(batch), scale, None)

    def mla_rope_and_cache(
        self,
        latent_queries: Tensor,
        rope_queries: Tensor,
        kv: Tensor,
        norm: Norm,
        rope: RopeTables,
        cache: KVCache,
        batch: AnyBatch,
    ) -> Tensor:
        rows, turned = on_device(batch), 2 * rope.cos.shape[1]
        latent = cache.data.shape[-1] - turned
        self._check(kv, cache, rows, latent)
        heads = rope_queries.shape[1] // turned
        require(latent_queries.shape == (len(kv), heads * latent), "each head needs both parts")
        return mla_rope_and_cache(
            latent_queries.contiguous(),
            rope_queries.contiguous(),
            kv.contiguous(),
            self.resident_norm(norm, latent),
            self.resident_rope(rope),
            cache,
            rows,
        )

    def mla_attention(
        self, queries: Tensor, cache: KVCache, batch: AnyBatch, *, scale: float, latent: int
    ) -> Tensor:
        return self._attend(queries, cache, on_device(batch), scale, latent)

    def _attend(
        self, queries: Tensor, cache: KVCache, batch: DeviceBatch, scale: float, latent: int | None
    ) -> Tensor:
        self._check(queries, cache, batch, latent)
        require(scale > 0, "the scale must be positive")
        _, _, kv_heads, block_tokens, width = cache.data.shape
        heads = queries.shape[1] // width
        self.used.attention.add(
            Heads(heads, kv_heads, width, block_tokens, cache.data.dtype, latent)
        )
        return attend(queries.contiguous(), cache, batch, scale, self.card.shared_bytes, latent)

    def _check(self, heads: Tensor, cache: KVCache, batch: DeviceBatch, latent: int | None) -> None:
        _, parts, kv_heads, _, width = cache.data.shape
        self.check_dtype("model.dtype", heads.dtype)
        self.check_dtype("engine.kvCache.dtype", cache.data.dtype)
        if latent is None and (width % 2 or width > MAX_HEAD_DIM):
            raise ConfigError(
                f"the triton kernels need an even head_dim of at most {MAX_HEAD_DIM}, "
                f"and the model's is {width}; use another model"
            )
        if latent is not None and not (latent <= MAX_LATENT and 0 < width - latent <= MAX_TAIL):
            raise ConfigError(
                f"the triton kernels need a kv_lora_rank of at most {MAX_LATENT} and a "
                f"qk_rope_head_dim of 2 to {MAX_TAIL}, and the model's are {latent} and "
                f"{width - latent}; use another model"
            )
        require(parts == 2 if latent is None else parts == kv_heads == 1, "wrong kind of cache")
        require(cache.data[0].is_contiguous(), "each block of the cache must be contiguous")
        require(len(heads) == batch.capacity.own_rows, "attention needs the batch's own rows")
        grouped = heads.shape[1] % (kv_heads * width) == 0
        require(grouped, "the query heads must be a multiple of the cache's heads")
