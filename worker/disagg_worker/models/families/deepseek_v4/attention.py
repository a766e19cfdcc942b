"""DeepSeek-V4's attention: a sliding window and, in most layers, compressed KV of the rest.

As in MQA, a cache entry serves all heads. So every TP rank computes the caches and the indexer
whole, and only the query heads are sharded.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from disagg_worker.core.kv_layout import AttentionWindow, CacheSpec
from disagg_worker.layers.builder import Builder, WeightSlice, own_heads, scaled
from disagg_worker.layers.context import ForwardContext, Sublayer
from disagg_worker.layers.rope import RopeConfig
from disagg_worker.ops.interface import Compressor, IndexerInputs, RopeTables

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class Pooling:
    """A `Compressor`'s sizes. `cache` names its rows among the layer's caches."""

    cache: str
    hidden_size: int
    width: int
    ratio: int
    overlaps: bool
    norm_epsilon: float

    @property
    def groups(self) -> int:
        return 2 if self.overlaps else 1

    @property
    def tail_width(self) -> int:
        return 2 * self.groups * self.width

    def caches(self, layer: int, window: int) -> tuple[CacheSpec, ...]:
        # A block is kept or dropped whole, so a shorter window would save next to nothing.
        recent = AttentionWindow(max(window, self.groups * self.ratio))
        tail = CacheSpec(
            layer=layer,
            name=f"{self.cache} tail",
            parts=1,
            width=self.tail_width,
            attention_window=recent,
            dtype="float32",
        )
        rows = CacheSpec(
            layer=layer, name=self.cache, parts=1, width=self.width, tokens_per_row=self.ratio
        )
        return rows, tail

    def build(
        self, b: Builder, name: str, layer: int, rope: RopeTables
    ) -> Callable[[ForwardContext, Tensor], Compressor]:
        shape = (self.groups * self.width, self.hidden_size)
        project = b.linear(WeightSlice(f"{name}.wkv", shape), WeightSlice(f"{name}.wgate", shape))
        bias = b.tensor(f"{name}.ape", (self.ratio, shape[0]))
        norm = b.norm(f"{name}.norm", self.width, self.norm_epsilon)

        def compress(ctx: ForwardContext, x: Tensor) -> Compressor:
            tail, rows = ctx.cache(layer, f"{self.cache} tail"), ctx.cache(layer, self.cache)
            compressor = Compressor(ratio=self.ratio, bias=bias, norm=norm, tail=tail, rows=rows)
            ctx.ops.compress(project(ctx, x), compressor, rope, ctx.batch)
            return compressor

        return compress


@dataclass(frozen=True, slots=True, kw_only=True)
class Indexer:
    keys: Pooling
    heads: int
    q_lora_rank: int
    count: int

    def build(
        self, b: Builder, name: str, layer: int, rope: RopeTables
    ) -> Callable[[ForwardContext, Tensor, Tensor], IndexerInputs]:
        """Builds the indexer, without the model's constant score scale, which changes no top-k."""
        compress = self.keys.build(b, f"{name}.compressor", layer, rope)
        expand = b.linear(
            WeightSlice(f"{name}.wq_b", (self.heads * self.keys.width, self.q_lora_rank))
        )
        weigh = b.linear(WeightSlice(f"{name}.weights_proj", (self.heads, self.keys.hidden_size)))

        def select(ctx: ForwardContext, x: Tensor, query: Tensor) -> IndexerInputs:
            return IndexerInputs(expand(ctx, query), weigh(ctx, x), compress(ctx, x), self.count)

        return select


@dataclass(frozen=True, slots=True, kw_only=True)
class CompressedAttention:
    hidden_size: int
    heads: int
    width: int
    q_lora_rank: int
    # Each group of heads is projected down to `output_rank` before they are all mixed.
    output_groups: int
    output_rank: int
    window: int
    rope_config: RopeConfig
    norm_epsilon: float
    pooling: Pooling | None = None
    indexer: Indexer | None = None

    @property
    def token_width(self) -> int:
        inner = 3 * self.q_lora_rank + 2 * self.width + self.output_groups * self.output_rank
        if indexer := self.indexer:
            inner += indexer.heads * (indexer.keys.width + 1) + indexer.count
        return inner + self.head_width + sum(p.tail_width for p in self._poolings)

    @property
    def head_width(self) -> int:
        return 2 * self.heads * self.width

    @property
    def _poolings(self) -> list[Pooling]:
        return [p for p in (self.pooling, self.indexer.keys if self.indexer else None) if p]

    def caches(self, layer: int) -> tuple[CacheSpec, ...]:
        window = CacheSpec(
            layer=layer, parts=1, width=self.width, attention_window=AttentionWindow(self.window)
        )
        return window, *(c for each in self._poolings for c in each.caches(layer, self.window))

    def build(self, b: Builder, name: str, layer: int) -> Sublayer:
        rank, width, epsilon = self.q_lora_rank, self.width, self.norm_epsilon
        groups = own_heads(b.shard, self.output_groups, "o_groups")
        heads = scaled(groups, self.heads // self.output_groups)
        narrow = b.linear(
            WeightSlice(f"{name}.wq_a", (rank, self.hidden_size)),
            WeightSlice(f"{name}.wkv", (width, self.hidden_size)),
        )
        query_norm = b.norm(f"{name}.q_norm", rank, epsilon)
        row_norm = b.norm(f"{name}.kv_norm", width, epsilon)
        expand = b.linear(
            WeightSlice(f"{name}.wq_b", (self.heads * width, rank), scaled(heads, width))
        )
        sinks = b.tensor(f"{name}.attn_sink", (self.heads,), rows=heads)
        rope = b.rope(self.rope_config)
        compress = self.pooling and self.pooling.build(b, f"{name}.compressor", layer, rope)
        select = self.indexer and self.indexer.build(b, f"{name}.indexer", layer, rope)
        output = self._build_output(b, name, groups)

        def attend(ctx: ForwardContext, x: Tensor, add: Tensor | None) -> Tensor:
            ops, window, both = ctx.ops, ctx.cache(layer), narrow(ctx, x)
            query = ops.rms_norm(ops.columns(both, 0, rank), query_norm)
            rows = ops.columns(both, rank, rank + width)
            ops.cache_window(rows, row_norm, rope, window, ctx.batch)
            attended = ops.sparse_attention(
                expand(ctx, query),
                sinks,
                window,
                rope,
                ctx.batch,
                norm_epsilon=epsilon,
                compressed=compress(ctx, x) if compress else None,
                indexer=select(ctx, x, query) if select else None,
            )
            return output(ctx, attended, add)

        return lambda ctx, x, add: ctx.attend(attend, x, add, self.hidden_size)

    def _build_output(self, b: Builder, name: str, groups: range) -> Sublayer:
        inner, own = self.output_groups * self.output_rank, scaled(groups, self.output_rank)
        group_width = self.heads * self.width // self.output_groups
        narrow = b.heads(WeightSlice(f"{name}.wo_a", (inner, group_width), own), len(groups))
        mix = b.linear(WeightSlice(f"{name}.wo_b", (self.hidden_size, inner), columns=own))
        return lambda ctx, x, add: mix(ctx, ctx.ops.head_linear(x, narrow), add)
