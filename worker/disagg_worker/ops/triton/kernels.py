"""The GPU's entries in the table of operations. Activations have the weights' dtype."""

from dataclasses import replace
from functools import partial
from typing import cast

from torch import Tensor, int32

from disagg_api.errors import ConfigError
from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.batch.planning import AttentionShape
from disagg_worker.ops.interface import (
    Compressor,
    HyperConnection,
    IndexerInputs,
    KVCache,
    LayerNorm,
    Norm,
    RopeTables,
    SamplingTensors,
    TokenSet,
    check_rows,
    require,
)
from disagg_worker.ops.lora import LoraWeights
from disagg_worker.ops.recurrent import DeltaRule
from disagg_worker.ops.torch.lora import adapters_of
from disagg_worker.ops.triton import (
    delta_rule,
    lightning_indexer,
    lora,
    qk_norm,
    rowwise,
    sampler,
    sparse_mla,
    unpaged,
    v4_attention,
    v4_compress,
    v4_streams,
)
from disagg_worker.ops.triton.attention import MAX_HEAD_DIM, MAX_LATENT, MAX_TAIL, HeadShape, attend
from disagg_worker.ops.triton.linear import LinearKernels
from disagg_worker.ops.triton.rope import mla_rope_and_cache, rope_and_cache
from disagg_worker.ops.triton.split_kv import PREFILL_TILE_TOKENS, AttentionPlan, SplitKVPlanner

# Until a model has run, plans have room for the shape that is split the furthest.
_NARROWEST = HeadShape(1, 1, 16, is_latent=False, element_bytes=2, cached_bytes=2)


class TritonKernels(LinearKernels):
    # Of the attention with the most heads so far.
    head_shape = _NARROWEST

    def attention_planner(self, shape: AttentionShape) -> SplitKVPlanner:
        splits = partial(self.head_shape.splits, card=self.card)
        decode = splits(shape.decode_query_len, decode=True)
        prefill = splits(PREFILL_TILE_TOKENS, decode=False) if shape.prefill else 0
        return SplitKVPlanner(shape.tokens, shape.seqs, shape.decode_query_len, decode, prefill)

    # ---- Elementwise, and sampling ----

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.rms_norm(x, self.resident_norm(norm, x.shape[1]))

    def add_rms_norm(self, residual: Tensor, x: Tensor, norm: Norm) -> Tensor:
        require(residual.shape == x.shape and residual.is_contiguous(), "terms must have one shape")
        return rowwise.rms_norm(x, self.resident_norm(norm, x.shape[1]), residual)

    def qk_squares(self, qkv: Tensor, query_width: int, key_width: int) -> Tensor:
        require(query_width + key_width <= qkv.shape[1], "queries and keys must fit in a row")
        return qk_norm.squares(qkv.contiguous(), query_width, key_width)

    def qk_norm(
        self, qkv: Tensor, squares: Tensor, query_norm: Norm, key_norm: Norm, ranks: int
    ) -> Tensor:
        norms = [self.resident_norm(each, len(each.weight)) for each in (query_norm, key_norm)]
        fits = sum(len(each.weight) for each in norms) <= qkv.shape[1]
        require(fits and squares.shape == (len(qkv), 2), "the norms must be those of these rows")
        return qk_norm.normalize(qkv.contiguous(), squares.contiguous(), norms[0], norms[1], ranks)

    def columns(self, x: Tensor, start: int, end: int) -> Tensor:
        """A view. The norm and MLA's RoPE take its stride, and other kernels copy it."""
        return x[:, start:end]

    def select_outputs(self, x: Tensor, batch: InputBatch) -> Tensor:
        return rowwise.select_rows(x.contiguous(), batch.logits_indices)

    def local_tokens(self, x: Tensor, batch: InputBatch) -> Tensor:
        return rowwise.select_rows(x.contiguous(), batch.local_to_token)

    def all_tokens(self, x: Tensor, batch: InputBatch) -> Tensor:
        return rowwise.select_rows(x.contiguous(), batch.token_to_local)

    def load_hidden(self, states: Tensor, batch: InputBatch) -> Tensor:
        return rowwise.select_rows(states, batch.hidden_indices)

    def sample(self, logits: Tensor, params: SamplingTensors) -> Tensor:
        require(len(logits) == len(params.positions), "each output needs a row of logits")
        if logits.shape[1] > sampler.MAX_VOCAB:
            raise ConfigError(
                f"model.name: the triton kernels sample from at most {sampler.MAX_VOCAB} tokens, "
                f"and the model has {logits.shape[1]}; use another model"
            )
        return sampler.sample(logits.contiguous(), params)

    # ---- LoRA ----

    def add_lora(
        self, x: Tensor, out: Tensor, weights: LoraWeights, batch: InputBatch, rows: TokenSet
    ) -> Tensor:
        weights.check(x.shape[1], out.shape[1])
        if (adapters := adapters_of(batch, rows)) is not None and len(x):
            require(len(x) == len(out) == len(adapters), f"expected {rows.name} rows")
            lora.add_lora(x.contiguous(), out := out.contiguous(), weights, adapters)
        return out

    def silu_and_mul(self, gate_up: Tensor, limit: float | None) -> Tensor:
        return rowwise.gate(gate_up.contiguous(), limit)

    # ---- Recurrent state, and gates ----

    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, rule: DeltaRule, batch: InputBatch
    ) -> Tensor:
        rule.check(qkv.shape[1], gates.shape[1])
        require(len(qkv) == len(gates) == len(batch.positions), "each local token needs a row")
        require(qkv.stride(1) == gates.stride(1) == 1, "a row's features must be adjacent")
        resident = replace(
            rule,
            filters=tuple(map(self.resident, rule.filters)),
            log_rates=self.resident(rule.log_rates),
            step_biases=self.resident(rule.step_biases),
        )
        return delta_rule.gated_delta_rule(qkv, gates, resident, batch, self.card.multiprocessors)

    def gated_head_norm(self, x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
        size = len(norm.weight)
        fits = x.shape == gate.shape and gate.stride(1) == 1 and x.shape[1] % size == 0
        require(fits, "each whole head needs a gate")
        return rowwise.gated_head_norm(x.contiguous(), gate, self.resident_norm(norm, size))

    def sigmoid_gate(self, x: Tensor, gate: Tensor, *, add: Tensor | None = None) -> Tensor:
        fits = gate.shape in (x.shape, (len(x), 1)) and (add is None or add.shape == x.shape)
        require(fits, "terms must have one shape")
        term = None if add is None else add.contiguous()
        return rowwise.sigmoid_gate(x.contiguous(), gate.contiguous(), term)

    # ---- Attention ----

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
        head_dim = cache.data.shape[-1]
        self._check(qkv, cache, batch, None)
        require(not rope or rope.cos.shape[1] * 2 <= head_dim, "the rotation must fit in the head")
        norms = (
            query_norm and self.resident_norm(query_norm, head_dim),
            key_norm and self.resident_norm(key_norm, head_dim),
        )
        scales = None if query_scales is None else self.resident(query_scales)
        return rope_and_cache(
            qkv.contiguous(), rope and self.resident_rope(rope), cache, batch, norms, scales
        )

    def attention(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: InputBatch,
        *,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if sinks is not None:
            fits = queries.shape[1] == len(sinks) * cache.data.shape[-1]
            require(fits, "each head needs one sink")
            sinks = self.resident(sinks)
        return self._attend(queries, cache, batch, scale, None, sinks)

    def mla_rope_and_cache(
        self,
        nope_queries: Tensor,
        rope_queries: Tensor,
        kv: Tensor,
        norm: Norm,
        rope: RopeTables,
        cache: KVCache,
        batch: InputBatch,
    ) -> Tensor:
        rope_dim = 2 * rope.cos.shape[1]
        latent = cache.data.shape[-1] - rope_dim
        self._check(kv, cache, batch, latent)
        heads = rope_queries.shape[1] // rope_dim
        whole = len(nope_queries) == len(kv) and nope_queries.shape[1] % heads == 0
        require(whole, "each head needs both parts")
        return mla_rope_and_cache(
            nope_queries,
            rope_queries,
            kv,
            self.resident_norm(norm, latent),
            self.resident_rope(rope),
            cache,
            batch,
        )

    def mla_attention(
        self, queries: Tensor, cache: KVCache, batch: InputBatch, *, scale: float, kv_lora_rank: int
    ) -> Tensor:
        return self._attend(queries, cache, batch, scale, kv_lora_rank)

    gather_kv = staticmethod(unpaged.gather_kv)
    merge_attention = staticmethod(unpaged.merge_attention)

    # ---- DeepSeek-V4 ----

    def hc_gates(self, streams: Tensor, connection: HyperConnection) -> Tensor:
        connection.check(streams.shape[1])
        constants = (connection.weight, connection.scales, connection.bias)
        weight, scales, bias = map(self.resident, constants)
        connection = replace(connection, weight=weight, scales=scales, bias=bias)
        return v4_streams.gates(streams.contiguous(), connection)

    def hc_read(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        require(len(streams) == len(gates), "the gates are not of these streams")
        return v4_streams.read_streams(streams.contiguous(), gates, count)

    def hc_write(self, streams: Tensor, gates: Tensor, result: Tensor) -> Tensor:
        count = streams.shape[1] // result.shape[1]
        require(gates.shape == (len(streams), count * (2 + count)), "these gates do not write")
        fits = streams.shape == (len(result), count * result.shape[1])
        require(fits, "the result must have the shape of one stream")
        return v4_streams.write_streams(streams.contiguous(), gates, result.contiguous())

    def cache_window(
        self, x: Tensor, norm: Norm, rope: RopeTables, window: KVCache, batch: InputBatch
    ) -> None:
        rope, width = self._checked_rope(x, window, rope, batch), window.data.shape[-1]
        require(x.shape[1] == width, f"{x.shape[1]} features meet {width}")
        v4_compress.cache_rows(x.contiguous(), self.resident_norm(norm, width), rope, window, batch)

    def compress(
        self, x: Tensor, compressor: Compressor, rope: RopeTables, batch: InputBatch
    ) -> None:
        rope = self._checked_rope(x, compressor.rows, rope, batch)
        compressor.check(x.shape[1])
        norm = self.resident_norm(compressor.norm, compressor.rows.data.shape[-1])
        compressor = replace(compressor, bias=self.resident(compressor.bias), norm=norm)
        v4_compress.compress(x.contiguous(), compressor, rope, batch)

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
        rope, width = self._checked_rope(queries, window, rope, batch), window.data.shape[-1]
        require(queries.shape[1] == len(sinks) * width, "each head needs one sink")
        slides = window.attention_window.window and not window.attention_window.chunked
        require(bool(slides), "the window must slide")
        alike = compressed is None or compressed.rows.data.shape[-1] == width
        require(alike, "all rows must be equally wide")
        picks = None if indexer is None else self.select(indexer, rope, batch)
        inputs = (queries.contiguous(), self.resident(sinks), window, rope, batch)
        return v4_attention.attend(*inputs, norm_epsilon, compressed, picks)

    def select(self, indexer: IndexerInputs, rope: RopeTables, batch: InputBatch) -> Tensor:
        queries, weights, keys, top_k = indexer
        return self._select(queries, weights, keys.rows, keys.ratio, rope, batch, top_k)

    def _select(
        self,
        queries: Tensor,
        weights: Tensor,
        keys: KVCache,
        ratio: int,
        rope: RopeTables,
        batch: InputBatch,
        top_k: int,
    ) -> Tensor:
        rope = self._checked_rope(queries, keys, rope, batch)
        fits = queries.shape == (len(weights), weights.shape[1] * keys.data.shape[-1])
        require(fits, "each head needs one weight")
        inputs = (queries.contiguous(), weights.contiguous(), keys, ratio, rope, batch)
        return lightning_indexer.select(*inputs, top_k, self.card.multiprocessors)

    # ---- DeepSeek Sparse Attention ----

    def cache_index_keys(
        self, x: Tensor, norm: LayerNorm, rope: RopeTables, keys: KVCache, batch: InputBatch
    ) -> None:
        rope, width = self._checked_rope(x, keys, rope, batch), keys.data.shape[-1]
        fits = x.shape[1:] == norm.weight.shape == norm.bias.shape == (width,)
        require(fits, f"keys and their norm must have {width} features")
        norm = LayerNorm(self.resident(norm.weight), self.resident(norm.bias), norm.epsilon)
        v4_compress.cache_rows(x.contiguous(), norm, rope, keys, batch)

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
        return self._select(queries, weights, keys, 1, rope, batch, top_k).view(queries.dtype)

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
        self._check(queries, cache, batch, kv_lora_rank)
        require(scale > 0, "the scale must be positive")
        require(len(picks) == len(queries), "each token needs its picks")
        inputs = (queries.contiguous(), picks.contiguous().view(int32), cache, batch)
        return sparse_mla.attend(*inputs, scale, kv_lora_rank, self.card)

    # ---- Arguments ----

    def resident_norm(self, norm: Norm, width: int) -> Norm:
        require(norm.weight.shape == (width,), f"the norm must have {width} weights")
        return Norm(self.resident(norm.weight), norm.epsilon)

    def resident_rope(self, rope: RopeTables) -> RopeTables:
        return RopeTables(self.resident(rope.cos), self.resident(rope.sin))

    def _checked_rope(
        self, x: Tensor, cache: KVCache, rope: RopeTables, batch: InputBatch
    ) -> RopeTables:
        self.check_dtype("model.dtype", x.dtype)
        self.check_dtype("engine.kvCache.dtype", cache.data.dtype)
        check_rows(cache, rope)
        require(len(x) == len(batch.positions), "attention needs the batch's local tokens")
        return self.resident_rope(rope)

    def _attend(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: InputBatch,
        scale: float,
        latent: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        self._check(queries, cache, batch, latent)
        require(scale > 0, "the scale must be positive")
        self.head_shape = max(self.head_shape, HeadShape.of(queries, cache, latent))
        plan = cast(AttentionPlan, batch.attention_plans[self.name])
        return attend(queries.contiguous(), cache, batch, plan, scale, self.card, latent, sinks)

    def _check(self, heads: Tensor, cache: KVCache, batch: InputBatch, latent: int | None) -> None:
        _, parts, kv_heads, _, width = cache.data.shape
        self.check_dtype("model.dtype", heads.dtype)
        self.check_dtype("engine.kvCache.dtype", cache.data.dtype)
        if latent is None and (width % 2 or width > MAX_HEAD_DIM):
            raise NotImplementedError(f"it needs an even head_dim of at most {MAX_HEAD_DIM}")
        if latent is not None and not (latent <= MAX_LATENT and 0 < width - latent <= MAX_TAIL):
            raise NotImplementedError(
                f"it needs a kv_lora_rank of at most {MAX_LATENT} and a qk_rope_head_dim of 2 to "
                f"{MAX_TAIL}"
            )
        require(parts == 2 if latent is None else parts == kv_heads == 1, "wrong kind of cache")
        require(cache.data[0].is_contiguous(), "each block of the cache must be contiguous")
        require(len(heads) == len(batch.positions), "attention needs the batch's local tokens")
        grouped = heads.shape[1] % (kv_heads * width) == 0
        require(grouped, "the query heads must be a multiple of the cache's heads")
