"""Multi-head and grouped-query attention (MHA, GQA), with RoPE, over the paged KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from disagg_worker.checkpoint.config import Config
from disagg_worker.core.kv_layout import FULL_ATTENTION, AttentionWindow, CacheSpec
from disagg_worker.layers.builder import (
    Builder,
    Linear,
    WeightSlice,
    deinterleave,
    in_each_head,
    own_heads,
    own_kv_heads,
    scaled,
)
from disagg_worker.layers.context import ForwardContext, Sublayer, Transform
from disagg_worker.layers.rope import DEFAULT_THETA, Floats, RopeConfig, read_head_size, read_rope
from disagg_worker.ops.interface import Norm

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Temperature:
    """Llama 4's attention temperature tuning: scales queries up in steps with the position."""

    gain: float
    step_tokens: int

    def values(self, positions: int) -> Floats:
        steps = np.arange(1, positions + 1) // self.step_tokens
        return (1 + self.gain * np.log1p(steps)).astype(np.float32)


@dataclass(frozen=True, slots=True)
class HeadNorm:
    """QK-norm: an RMSNorm on each query and key head, before RoPE."""

    epsilon: float
    # See `Builder.norm`.
    zero_centered: bool = False
    weighted: bool = True
    # One norm spans all query heads and another all key heads, so ranks add up their squares.
    across_heads: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    input_size: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rope_config: RopeConfig
    use_rope: bool = True
    # RoPE rotates a head's two halves (GPT-NeoX), and not neighbouring pairs (GPT-J).
    is_neox_style: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    # In q_proj, each head's query is followed by a gate, whose sigmoid scales the head's output.
    output_gate: bool = False
    head_norm: HeadNorm | None = None
    temperature: Temperature | None = None
    # Attention sinks: a learned logit for each head, which takes a share of its softmax.
    has_sinks: bool = False
    attention_window: AttentionWindow = FULL_ATTENTION

    @property
    def token_width(self) -> int:
        return ((3 + 2 * self.output_gate) * self.heads + 2 * self.kv_heads) * self.head_dim

    def caches(self, layer: int, max_positions: int) -> tuple[CacheSpec, ...]:
        # A window that holds the longest sequence hides nothing, and needs no pool of its own.
        forgets = (self.attention_window.window or max_positions) < max_positions
        window = self.attention_window if forgets else FULL_ATTENTION
        return (
            CacheSpec(
                layer=layer, width=self.head_dim, heads=self.kv_heads, attention_window=window
            ),
        )

    def build(self, b: Builder, name: str, layer: int) -> Sublayer:
        qkv, output = self._qkv(b, name), self._output(b, name)
        query_norm, key_norm = (self._norm(b, f"{name}.{part}_norm") for part in "qk")
        project = self._normed_across_heads(b, name, qkv)
        rope = b.rope(self.rope_config) if self.use_rope else None
        query_scales = b.by_position(self.temperature) if self.temperature else None
        scales = b.kv_scales(name)
        gate = self._gate(b, name) if self.output_gate else None
        heads, kv_heads = own_heads(b.shard, self.heads), own_kv_heads(b.shard, self.kv_heads)
        head_shape = (len(heads), len(kv_heads), self.head_dim, self.head_dim)
        sinks = b.tensor(f"{name}.sinks", (self.heads,), rows=heads) if self.has_sinks else None

        def attend(ctx: ForwardContext, x: Tensor, add: Tensor | None) -> Tensor:
            ops, cache = ctx.ops, ctx.cache(layer, scales=scales)
            queries = ops.rope_and_cache(
                project(ctx, x),
                rope,
                cache,
                ctx.batch,
                query_norm=query_norm,
                key_norm=key_norm,
                query_scales=query_scales,
            )
            run = ops.attention
            if ops.long_prompts.takes(ctx.batch, cache, head_shape):
                run = ops.long_prompts.gqa
            attended = run(queries, cache, ctx.batch, scale=self.head_dim**-0.5, sinks=sinks)
            if gate:
                attended = ops.sigmoid_gate(attended, gate(ctx, x))
            return output(ctx, attended, add)

        return lambda ctx, x, add: ctx.attend(attend, x, add, self.hidden_size)

    def _qkv(self, b: Builder, name: str) -> Linear:
        def source(part: str, count: int, own: range) -> WeightSlice:
            interleaved = not self.is_neox_style and part != "v"
            order = in_each_head(len(own), size, deinterleave(size)) if interleaved else None
            shape = (count * size, self.input_size)
            return WeightSlice(f"{name}.{part}_proj", shape, scaled(own, size), order=order)

        size = self.head_dim
        heads, kv_heads = own_heads(b.shard, self.heads), own_kv_heads(b.shard, self.kv_heads)
        keys, values = (source(part, self.kv_heads, kv_heads) for part in "kv")
        queries = self._half(b, name, 0) if self.output_gate else source("q", self.heads, heads)
        return b.linear(queries, keys, values, bias=self.qkv_bias)

    def _gate(self, b: Builder, name: str) -> Linear:
        return b.linear(self._half(b, name, 1), bias=self.qkv_bias)

    def _half(self, b: Builder, name: str, half: int) -> WeightSlice:
        """Picks the queries or the gates from a q_proj that has both."""
        assert self.is_neox_style
        size, heads = self.head_dim, own_heads(b.shard, self.heads)
        order = in_each_head(len(heads), 2 * size, half * size + np.arange(size))
        shape = (2 * self.heads * size, self.input_size)
        return WeightSlice(f"{name}.q_proj", shape, scaled(heads, 2 * size), order=order)

    def _output(self, b: Builder, name: str) -> Linear:
        heads, shape = b.shard.heads(self.heads), (self.hidden_size, self.heads * self.head_dim)
        source = WeightSlice(f"{name}.o_proj", shape, columns=scaled(heads, self.head_dim))
        return b.linear(source, bias=self.output_bias and heads.start == 0)

    def _normed_across_heads(self, b: Builder, name: str, qkv: Linear) -> Transform:
        if self.head_norm is None or not self.head_norm.across_heads:
            return qkv
        size, epsilon, topology = self.head_dim, self.head_norm.epsilon, b.shard.topology
        queries = scaled(own_heads(b.shard, self.heads), size)
        keys = scaled(own_kv_heads(b.shard, self.kv_heads), size)
        query_norm, key_norm = (
            Norm(b.tensor(f"{name}.{part}_norm.weight", (count * size,), rows=own), epsilon)
            for part, count, own in (("q", self.heads, queries), ("k", self.kv_heads, keys))
        )
        # Each rank gives a mean, so a KV head that several ranks hold counts no more than another.
        ranks = topology.tensor // topology.dp_size

        def project(ctx: ForwardContext, x: Tensor) -> Tensor:
            fused = qkv(ctx, x)
            squares = ctx.ops.qk_squares(fused, len(queries), len(keys))
            squares = ctx.all_reduce(squares, 2) if ranks > 1 else squares
            return ctx.ops.qk_norm(fused, squares, query_norm, key_norm, ranks)

        return project

    def _norm(self, b: Builder, module: str) -> Norm | None:
        if self.head_norm is None or self.head_norm.across_heads:
            return None
        if not self.head_norm.weighted:
            return b.unit_norm(self.head_dim, self.head_norm.epsilon)
        assert self.is_neox_style, "the weight would have to be reordered too"
        epsilon, zero_centered = self.head_norm.epsilon, self.head_norm.zero_centered
        return b.norm(module, self.head_dim, epsilon, zero_centered=zero_centered)


def read_attention(
    config: Config,
    *,
    default_head_dim: int | None = None,
    default_theta: float = DEFAULT_THETA,
    default_partial_factor: float | None = None,
) -> Attention:
    """Reads the config fields that families share. Each family then sets its own options."""
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"it must divide num_attention_heads, {heads}")
    head_dim = read_head_size(config, "head_dim", default_head_dim or hidden_size // heads)
    return Attention(
        input_size=hidden_size,
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope_config=read_rope(config, head_dim, default_theta, default_partial_factor),
    )
