"""Multi-head latent attention (MLA), which caches one compressed latent per token.

Decode uses weight absorption: the key half of `kv_b_proj` (W_UK) is folded into the queries, and
its value half (W_UV) is applied to the attention's output. A long prompt on a GPU expands the
latents to keys and values instead, which takes under a third of the arithmetic.

Under DeepSeek Sparse Attention each token reads its own top-k latents, so prompts stay absorbed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from disagg_worker.checkpoint.config import Config
from disagg_worker.core.kv_layout import CacheSpec
from disagg_worker.layers.builder import (
    Builder,
    Order,
    WeightSlice,
    deinterleave,
    in_each_head,
    own_heads,
    scaled,
)
from disagg_worker.layers.context import ForwardContext, Sublayer
from disagg_worker.layers.indexer import TokenIndexer
from disagg_worker.layers.rope import (
    MAX_HEAD_DIM,
    RopeConfig,
    read_head_size,
    read_mscale,
    read_rope,
)
from disagg_worker.ops.interface import PackedWeight

if TYPE_CHECKING:
    from torch import Tensor

# DeepSeek's and Moonshot's own code, like transformers, does not give these norms `rms_norm_eps`.
_INNER_EPSILON = 1e-6


@dataclass(frozen=True, slots=True, kw_only=True)
class MLA:
    input_size: int
    hidden_size: int
    heads: int
    # None where queries are projected in one step.
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope_config: RopeConfig
    interleaved: bool
    scale: float
    # Sparse attention. A layer with `top_k` and no indexer reuses an earlier layer's picks.
    top_k: int | None = None
    indexer: TokenIndexer | None = None

    @property
    def token_width(self) -> int:
        latents = 3 * self.kv_lora_rank + self.qk_rope_head_dim
        indexer = self.indexer.token_width if self.indexer else 0
        return self.heads * (2 * self._query_dim + latents + self.v_head_dim) + indexer

    def caches(self, layer: int, max_positions: int) -> tuple[CacheSpec, ...]:
        latents = CacheSpec(layer=layer, width=self.kv_lora_rank + self.qk_rope_head_dim, parts=1)
        return (latents, self.indexer.cache(layer)) if self.indexer else (latents,)

    def build(self, b: Builder, name: str, layer: int) -> Sublayer:
        heads = own_heads(b.shard, self.heads)
        project = self._projections(b, name, heads, layer)
        norm = b.norm(f"{name}.kv_a_layernorm", self.kv_lora_rank, _INNER_EPSILON)
        w_uk, w_uv = self._absorbed_weights(b, name, heads)
        shape = (self.hidden_size, self.heads * self.v_head_dim)
        output = b.linear(
            WeightSlice(f"{name}.o_proj", shape, columns=scaled(heads, self.v_head_dim))
        )
        rope, scales = b.rope(self.rope_config), b.kv_scales(name)
        nope_end, rope_end = len(heads) * self.qk_nope_head_dim, len(heads) * self._query_dim
        expanded_shape = (len(heads), len(heads), self._query_dim, self.v_head_dim)

        def attend(ctx: ForwardContext, x: Tensor, add: Tensor | None) -> Tensor:
            ops, cache, batch = ctx.ops, ctx.cache(layer, scales=scales), ctx.batch
            queries, kv = project(ctx, x)
            q_nope = ops.columns(queries, 0, nope_end)
            q_pe = ops.columns(queries, nope_end, rope_end)
            if not self.top_k and ops.long_prompts.takes(batch, cache, expanded_shape):
                queries = ops.mla_rope_and_cache(q_nope, q_pe, kv, norm, rope, cache, batch)
                values = ops.long_prompts.mla(queries, w_uk, w_uv, cache, batch, scale=self.scale)
                return output(ctx, values, add)
            absorbed = ops.head_linear(q_nope, w_uk)
            queries = ops.mla_rope_and_cache(absorbed, q_pe, kv, norm, rope, cache, batch)
            scale, rank = self.scale, self.kv_lora_rank
            if self.top_k:
                latents = ops.sparse_mla_attention(
                    queries, ctx.picks[0], cache, batch, scale=scale, kv_lora_rank=rank
                )
            else:
                latents = ops.mla_attention(queries, cache, batch, scale=scale, kv_lora_rank=rank)
            return output(ctx, ops.head_linear(latents, w_uv), add)

        return lambda ctx, x, add: ctx.attend(attend, x, add, self.hidden_size)

    def _projections(
        self, b: Builder, name: str, heads: range, layer: int
    ) -> Callable[[ForwardContext, Tensor], tuple[Tensor, Tensor]]:
        """Builds the projections to the queries, and to [latent | RoPE key]. An indexer reads the
        low-rank queries, so it runs here, and leaves its picks in the context."""
        rank, size = self.q_lora_rank, self.input_size
        order = np.concatenate([np.arange(self.kv_lora_rank), self.kv_lora_rank + self._rope_order])
        kv = WeightSlice(f"{name}.kv_a_proj_with_mqa", (len(order), size), order=order)
        if rank is None:
            first, second = self._queries(f"{name}.q_proj", size, heads), None
        else:
            first = WeightSlice(f"{name}.q_a_proj", (rank, size))
            norm = b.norm(f"{name}.q_a_layernorm", rank, _INNER_EPSILON)
            second = b.linear(self._queries(f"{name}.q_b_proj", rank, heads))
        fused, split = b.linear(first, kv), first.kept_rows
        rope = b.rope(self.rope_config)
        if self.top_k and not self.indexer:
            b.ignore(f"{name}.indexer.*")  # Sharing may be turned on for weights that have them.
        select = self.indexer and self.indexer.build(b, f"{name}.indexer", layer, rope)

        def project(ctx: ForwardContext, x: Tensor) -> tuple[Tensor, Tensor]:
            ops, both = ctx.ops, fused(ctx, x)
            latent_and_key = ops.columns(both, split, split + kv.kept_rows)
            if second is None:
                return both, latent_and_key
            query = ops.rms_norm(ops.columns(both, 0, split), norm)
            if select:
                ctx.picks[:] = [select(ctx, x, query)]
            return second(ctx, query), latent_and_key

        return project

    def _queries(self, module: str, columns: int, heads: range) -> WeightSlice:
        """Slices the query projection, with all heads' NoPE dimensions before their RoPE ones."""
        size = self._query_dim
        parts = (np.arange(self.qk_nope_head_dim), self.qk_nope_head_dim + self._rope_order)
        order = np.concatenate([in_each_head(len(heads), size, part) for part in parts])
        return WeightSlice(module, (self.heads * size, columns), scaled(heads, size), order=order)

    def _absorbed_weights(
        self, b: Builder, name: str, heads: range
    ) -> tuple[PackedWeight, PackedWeight]:
        size = self.qk_nope_head_dim + self.v_head_dim
        keys, values = (
            WeightSlice(
                f"{name}.kv_b_proj",
                (self.heads * size, self.kv_lora_rank),
                scaled(heads, size),
                order=in_each_head(len(heads), size, part),
            )
            for part in (np.arange(self.qk_nope_head_dim), np.arange(self.qk_nope_head_dim, size))
        )
        return b.heads(keys, len(heads), transposed=True), b.heads(values, len(heads))

    @property
    def _query_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def _rope_order(self) -> Order:
        size = self.qk_rope_head_dim
        return deinterleave(size) if self.interleaved else np.arange(size)


def read_mla(config: Config) -> MLA:
    if config.flag("attention_bias"):
        raise config.error("attention_bias", "latent attention with biases is not supported")
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if config.count("num_key_value_heads", heads) != heads:
        raise config.error("num_key_value_heads", f"it must equal num_attention_heads, {heads}")
    qk_nope_head_dim = config.count("qk_nope_head_dim", most=MAX_HEAD_DIM)
    qk_rope_head_dim = read_head_size(config, "qk_rope_head_dim")
    # Here null is not the same as absent.
    one_step = config.values.get("q_lora_rank", 0) is None
    return MLA(
        input_size=hidden_size,
        hidden_size=hidden_size,
        heads=heads,
        q_lora_rank=None if one_step else config.count("q_lora_rank"),
        kv_lora_rank=config.count("kv_lora_rank", most=MAX_HEAD_DIM),
        qk_nope_head_dim=qk_nope_head_dim,
        qk_rope_head_dim=qk_rope_head_dim,
        v_head_dim=config.count("v_head_dim", most=MAX_HEAD_DIM),
        rope_config=read_rope(config, qk_rope_head_dim),
        interleaved=config.flag("rope_interleave", True),
        scale=read_mscale(config) ** 2 * (qk_nope_head_dim + qk_rope_head_dim) ** -0.5,
    )
