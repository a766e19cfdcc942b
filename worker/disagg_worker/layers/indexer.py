"""DeepSeek Sparse Attention's lightning indexer, which picks the tokens that MLA attends to.

It has one key for all of its heads, so every TP rank computes it whole.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from disagg_worker.checkpoint.config import Config
from disagg_worker.core.kv_layout import CacheSpec
from disagg_worker.layers.builder import Builder, Order, WeightSlice, deinterleave, in_each_head
from disagg_worker.layers.context import ForwardContext
from disagg_worker.layers.rope import read_head_size
from disagg_worker.ops.interface import MAX_ROW_WIDTH, LayerNorm, RopeTables

if TYPE_CHECKING:
    from torch import Tensor

MAX_INDEX_HEADS = 128
MAX_PICKS = 8192
_CACHE = "index"
# DeepSeek's own code, like transformers, does not give this norm `rms_norm_eps`.
_EPSILON = 1e-6


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenIndexer:
    hidden_size: int
    q_lora_rank: int
    heads: int
    head_dim: int
    rope_dim: int
    interleaved: bool
    top_k: int

    @property
    def token_width(self) -> int:
        # A pick takes two 16-bit elements.
        return self.heads * (self.head_dim + 1) + self.head_dim + 2 * self.top_k

    def cache(self, layer: int) -> CacheSpec:
        return CacheSpec(layer=layer, name=_CACHE, parts=1, width=self.head_dim)

    def build(
        self, b: Builder, name: str, layer: int, rope: RopeTables
    ) -> Callable[[ForwardContext, Tensor, Tensor], Tensor]:
        """Builds a map from hidden states and low-rank queries to picks. It leaves out the model's
        constant score scale, which changes no top-k."""
        size, order = self.head_dim, self._order
        by_head = in_each_head(self.heads, size, order)
        expand = b.linear(
            WeightSlice(f"{name}.wq_b", (len(by_head), self.q_lora_rank), order=by_head)
        )
        project = b.linear(WeightSlice(f"{name}.wk", (size, self.hidden_size), order=order))
        weigh = b.linear(WeightSlice(f"{name}.weights_proj", (self.heads, self.hidden_size)))
        weight, bias = (b.reordered(f"{name}.k_norm.{part}", order) for part in ("weight", "bias"))
        norm = LayerNorm(weight, bias, _EPSILON)

        def select(ctx: ForwardContext, x: Tensor, query: Tensor) -> Tensor:
            ops, keys, batch = ctx.ops, ctx.cache(layer, _CACHE), ctx.batch
            ops.cache_index_keys(project(ctx, x), norm, rope, keys, batch)
            queries, weights = expand(ctx, query), weigh(ctx, x)
            return ops.select_tokens(queries, weights, keys, rope, batch, top_k=self.top_k)

        return select

    @property
    def _order(self) -> Order:
        """Checkpoints have a head's RoPE features first. The kernels, which DeepSeek-V4 shares,
        take them last and interleaved."""
        size = self.rope_dim
        rotary = np.arange(size) if self.interleaved else np.argsort(deinterleave(size))
        return np.concatenate([np.arange(size, self.head_dim), rotary])


def read_indexer(config: Config, *, interleaved: bool) -> TokenIndexer:
    rope_dim = read_head_size(config, "qk_rope_head_dim")
    config.count("index_head_dim", least=rope_dim, most=MAX_ROW_WIDTH)
    return TokenIndexer(
        hidden_size=config.count("hidden_size"),
        q_lora_rank=config.count("q_lora_rank"),
        heads=config.count("index_n_heads", most=MAX_INDEX_HEADS),
        head_dim=read_head_size(config, "index_head_dim"),
        rope_dim=rope_dim,
        interleaved=config.flag("indexer_rope_interleave", interleaved),
        top_k=config.count("index_topk", most=MAX_PICKS),
    )
