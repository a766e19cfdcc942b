"""The SwiGLU MLP: a dense layer's, a shared expert, or the shape of each routed expert."""

from __future__ import annotations

from dataclasses import dataclass

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.builder import Builder, MlpSlices, WeightSlice, own_share
from disagg_worker.layers.context import Sublayer, Transform


@dataclass(frozen=True, slots=True, kw_only=True)
class Mlp:
    hidden_size: int
    width: int
    bias: bool = False
    # See `Ops.gated_linear`.
    limit: float | None = None
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    @property
    def token_width(self) -> int:
        return self.width

    def sources(self, name: str, share: range) -> MlpSlices:
        gate, up, down = (f"{name}.{part}" for part in self.names)
        inward = (self.width, self.hidden_size)
        return MlpSlices(
            WeightSlice(gate, inward, share),
            WeightSlice(up, inward, share),
            WeightSlice(down, (self.hidden_size, self.width), columns=share),
        )

    def build(self, b: Builder, name: str) -> Sublayer:
        share = self.build_share(b, name)
        return lambda ctx, x, add: ctx.all_reduce(share(ctx, x, add), self.hidden_size)

    def build_share(self, b: Builder, name: str) -> Sublayer:
        """Builds this rank's TP shard, without the all-reduce."""
        share = own_share(b.shard, self.width, "an MLP's width")
        sources = self.sources(name, share)
        inward = self._inward(b, sources)
        down = b.linear(sources.down, bias=self.bias and share.start == 0)
        return lambda ctx, x, add: down(ctx, inward(ctx, x), add)

    def _inward(self, b: Builder, sources: MlpSlices) -> Transform:
        if b.adapt:
            # An adapter's term comes before the activation, so that cannot be in the multiply.
            both = b.linear(sources.gate, sources.up, bias=self.bias)
            return lambda ctx, x: ctx.ops.silu_and_mul(both(ctx, x), self.limit)
        weight, bias = b.gated(sources.gate, sources.up, bias=self.bias)
        return lambda ctx, x: ctx.ops.gated_linear(x, weight, bias=bias, limit=self.limit)


def read_mlp(config: Config, width_field: str = "intermediate_size") -> Mlp:
    config.choice("hidden_act", ("silu", "swish"), "silu")
    return Mlp(hidden_size=config.count("hidden_size"), width=config.count(width_field))
