"""RoPE with the KV cache write (src/rope.h), and paged GQA and MLA (src/attention.h)."""

from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.ops.cpu import native
from disagg_worker.ops.cpu.recorder import RecordingBackend
from disagg_worker.ops.cpu.weights import require_pairs
from disagg_worker.ops.interface import KVCache, Norm, RopeTables, require


class AttentionKernels(RecordingBackend):
    def rope_and_cache(
        self,
        qkv: Tensor,
        rope: RopeTables | None,
        cache: KVCache,
        batch: InputBatch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        query_scales: Tensor | None = None,
    ) -> Tensor:
        recorder = self.recorder
        source, slot = recorder.own(qkv), self._slot(cache, parts=2)
        heads = _heads(source.width - 2 * slot.heads * slot.width, slot)
        out = recorder.activation(heads * slot.width, source.kind)
        turned = 2 * rope.cos.shape[1] if rope else 0
        require(turned <= slot.width, "the rotation must fit in the head")
        operation = native.RopeAndCache(
            source.rows,
            recorder.rope(rope, turned),
            recorder.norm(query_norm, slot.width),
            recorder.norm(key_norm, slot.width),
            None if query_scales is None else recorder.by_position(query_scales),
            slot,
            out.rows,
        )
        return recorder.record(operation, out)

    def attention(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: InputBatch,
        *,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        slot = self._slot(cache, parts=2)
        return self._attend(queries, slot, scale, cache.data[0, 0].numel(), slot.width, sinks)

    def mla_rope_and_cache(
        self,
        latent_queries: Tensor,
        rope_queries: Tensor,
        kv: Tensor,
        norm: Norm,
        rope: RopeTables,
        cache: KVCache,
        batch: InputBatch,
    ) -> Tensor:
        recorder, slot = self.recorder, self._slot(cache, parts=1)
        sources = [recorder.own(x) for x in (latent_queries, rope_queries, kv)]
        latent = len(norm.weight)
        heads, turned = _heads(sources[0].width + sources[1].width, slot), slot.width - latent
        fits = [source.width for source in sources] == [heads * latent, heads * turned, slot.width]
        require(fits, f"queries and keys must have {latent} latent and {turned} rope features")
        out = recorder.activation(heads * slot.width, sources[0].kind)
        operation = native.LatentRopeAndCache(
            *(source.rows for source in sources),
            recorder.norm(norm, latent),
            recorder.rope(rope, turned),
            slot,
            out.rows,
        )
        return recorder.record(operation, out)

    def mla_attention(
        self, queries: Tensor, cache: KVCache, batch: InputBatch, *, scale: float, kv_lora_rank: int
    ) -> Tensor:
        slot = self._slot(cache, parts=1)
        require(0 < kv_lora_rank <= slot.width, "the latent must fit in a cached row")
        return self._attend(queries, slot, scale, 0, kv_lora_rank)

    def _attend(
        self,
        queries: Tensor,
        slot: native.Cache,
        scale: float,
        value_offset: int,
        value_width: int,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if slot.element != native.Element.FLOAT:
            for width in (slot.width, value_width):
                require_pairs(width, "keys and values", "engine.kvCache.dtype")
        source = self.recorder.own(queries)
        out = self.recorder.activation(_heads(source.width, slot) * value_width, source.kind)
        operation = native.Attention(source.rows, slot, value_offset, value_width, scale, out.rows)
        if sinks is not None:
            operation.sinks = self.recorder.floats(sinks, _heads(source.width, slot))
        return self.recorder.record(operation, out)

    def _slot(self, cache: KVCache, *, parts: int) -> native.Cache:
        slot = self.recorder.cache(cache)
        fits = cache.data.shape[1] == parts and (parts == 2 or slot.heads == 1)
        require(
            fits, "keys and values need a cache of two parts, and a latent one part and one head"
        )
        return slot


def _heads(query_width: int, slot: native.Cache) -> int:
    grouped = query_width > 0 and query_width % (slot.heads * slot.width) == 0
    require(grouped, "the query heads must be a multiple of the cache's heads")
    return int(query_width // slot.width)
