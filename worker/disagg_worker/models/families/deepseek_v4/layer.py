"""DeepSeek-V4's layers, with hyper-connections: sublayers mix several residual streams."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from disagg_worker.core.kv_layout import CacheSpec
from disagg_worker.layers.builder import Builder, WeightSlice
from disagg_worker.layers.context import Block, ForwardContext, Residual, Sublayer, Transform
from disagg_worker.layers.decoder import BuiltLayer
from disagg_worker.layers.moe import MoE
from disagg_worker.models.families.deepseek_v4.attention import CompressedAttention
from disagg_worker.models.mtp import BuiltMtp
from disagg_worker.ops.interface import HyperConnection

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class Streams:
    """The sizes of every `HyperConnection` in a model."""

    count: int
    hidden_size: int
    norm_epsilon: float
    epsilon: float
    rounds: int

    def build(self, b: Builder, prefix: str = "") -> Transform:
        """Builds `hc_head`, which merges the residual streams after the last layer."""
        connection = self._connection(b, f"{prefix}hc_head", self.count, scales=1)

        def merge(ctx: ForwardContext, x: Tensor) -> Tensor:
            ops = ctx.ops
            return ops.hc_read(x, ops.hc_gates(x, connection), self.count)

        return merge

    def around(self, b: Builder, layer: str, part: str, sublayer: Sublayer) -> Block:
        gates = self.count * (2 + self.count)
        connection = self._connection(b, f"{layer}.hc_{part}", gates, scales=3)
        norm = b.norm(f"{layer}.{part}_norm", self.hidden_size, self.norm_epsilon)

        def update(ctx: ForwardContext, residual: Residual) -> Residual:
            ops, x = ctx.ops, residual.total(ctx)
            gates = ops.hc_gates(x, connection)
            result = sublayer(ctx, ops.rms_norm(ops.hc_read(x, gates, self.count), norm), None)
            return Residual(ops.hc_write(x, gates, result))

        return update

    def _connection(self, b: Builder, name: str, gates: int, scales: int) -> HyperConnection:
        return HyperConnection(
            streams=self.count,
            weight=b.tensor(f"{name}_fn", (gates, self.count * self.hidden_size)),
            scales=b.tensor(f"{name}_scale", (scales,)),
            bias=b.tensor(f"{name}_base", (gates,)),
            norm_epsilon=self.norm_epsilon,
            epsilon=self.epsilon,
            rounds=self.rounds,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamLayer:
    name: str
    streams: Streams
    attention: CompressedAttention
    moe: MoE

    @property
    def token_width(self) -> int:
        residual = (2 * self.streams.count + 3) * self.streams.hidden_size
        return residual + self.attention.token_width + self.moe.token_width

    @property
    def head_width(self) -> int:
        return self.attention.head_width

    def caches(self, index: int, max_positions: int) -> tuple[CacheSpec, ...]:
        return self.attention.caches(index)

    def build(self, b: Builder, index: int) -> BuiltLayer:
        attention = self.attention.build(b, f"{self.name}.attn", index)
        moe = self.moe.build(b, f"{self.name}.ffn")
        return BuiltLayer(
            self.streams.around(b, self.name, "attn", attention),
            self.streams.around(b, self.name, "ffn", moe),
            reads_tokens=self.moe.routing.by_token is not None,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamMtpLayer(StreamLayer):
    """V4's MTP layer. It reads the unmerged streams, and fuses each with the embedding."""

    def build_draft(self, b: Builder, index: int) -> BuiltMtp:
        name, streams, size = self.name, self.streams, self.streams.hidden_size
        embedding_norm, hidden_norm, final_norm = (
            b.norm(f"{name}.{part}", size, streams.norm_epsilon)
            for part in ("enorm", "hnorm", "norm")
        )
        from_embedding, from_hidden = (
            b.linear(WeightSlice(f"{name}.{part}", (size, size))) for part in ("e_proj", "h_proj")
        )
        merge = streams.build(b, f"{name}.")

        def fuse(ctx: ForwardContext, embedding: Tensor, hidden: Tensor) -> Tensor:
            ops = ctx.ops
            term = from_embedding(ctx, ops.rms_norm(embedding, embedding_norm))
            parts = (ops.columns(hidden, i * size, (i + 1) * size) for i in range(streams.count))
            normed = (ops.rms_norm(part, hidden_norm) for part in parts)
            return ops.concat([ops.add(from_hidden(ctx, part), term) for part in normed])

        def finish(ctx: ForwardContext, x: Tensor) -> tuple[Tensor, Tensor]:
            return x, ctx.ops.rms_norm(merge(ctx, x), final_norm)

        return BuiltMtp(fuse, self.build(b, index), finish)
