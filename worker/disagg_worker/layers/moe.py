"""Mixture of experts (MoE). Under EP, every rank routes all tokens, and an all-reduce combines."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.builder import (
    Builder,
    MlpSlices,
    Stacked,
    WeightSlice,
    own_expert_share,
    own_experts,
    scaled,
)
from disagg_worker.layers.context import ForwardContext, Sublayer
from disagg_worker.layers.mlp import Mlp
from disagg_worker.ops.interface import BiasedExperts, MoEGate, PackedWeight

if TYPE_CHECKING:
    from torch import Tensor

MAX_EXPERTS = 1024
MAX_TOP_K = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class GateConfig:
    """Describes a `MoEGate`. `name` is relative to the MoE module, and tensor names to `name`."""

    experts: int
    top_k: int
    score: Literal["softmax", "sigmoid", "sqrt_softplus"]
    groups: int = 1
    kept_groups: int = 1
    normalize: bool = True
    scale: float = 1.0
    name: str = "gate"
    bias: str | None = None
    # `bias` is a tensor of the MoE module itself.
    bias_in_moe: bool = False
    # The router is a linear layer with a bias, which is part of its logits.
    logit_bias: bool = False
    # Hash routing: the tensor of each token id's experts, and the size of the vocabulary.
    by_token: tuple[str, int] | None = None

    def build(self, b: Builder, moe: str, hidden_size: int) -> tuple[PackedWeight, MoEGate]:
        name, by_token = f"{moe}.{self.name}", None
        if self.by_token:
            table, tokens = self.by_token
            by_token = b.expert_ids(f"{name}.{table}", (tokens, self.top_k), self.experts)
        weight = b.matrix(WeightSlice(name, (self.experts, hidden_size)), "float32")
        owner = moe if self.bias_in_moe else name
        return weight, MoEGate(
            top_k=self.top_k,
            score=self.score,
            bias=b.tensor(f"{owner}.{self.bias}", (self.experts,)) if self.bias else None,
            groups=self.groups,
            kept_groups=self.kept_groups,
            normalize=self.normalize,
            scale=self.scale,
            by_token=by_token,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class MoE:
    routing: GateConfig
    expert: Mlp
    shared: Mlp | None = None
    shared_name: str = "shared_experts"
    # A projection to one value, whose sigmoid scales the shared expert's output.
    shared_gate: str | None = None
    # The checkpoint may hold all experts in two tensors of [expert, out, in].
    stacked_rows: bool = False
    # An expert's weight scales its input, and not its output.
    weigh_input: bool = False
    # The checkpoint may hold all experts in two tensors of [expert, in, out].
    stackable: bool = False
    # Set for gpt-oss's experts: see `BiasedExperts`. They are always stacked, with the gate's and
    # `up`'s rows interleaved.
    swiglu_alpha: float | None = None

    @property
    def token_width(self) -> int:
        routed = self.routing.top_k * (self.expert.width + self.expert.hidden_size)
        return self.routing.experts + routed + (self.shared.width if self.shared else 0)

    def build(self, b: Builder, name: str) -> Sublayer:
        hidden_size, limit = self.expert.hidden_size, self.expert.limit
        own = own_experts(b.shard, self.routing.experts)
        share = own_expert_share(b.shard, self.expert.width)
        biased = self._biased(b, f"{name}.experts", own, share)
        stackable = self.stackable or self.stacked_rows
        stacked = biased or (stackable and b.has(f"{name}.experts.gate_up_proj"))
        sources = self._stacked_sources if stacked else self._separate_sources
        scorer, gate = self.routing.build(b, name, hidden_size)
        logit_bias = None
        if self.routing.logit_bias:
            logit_bias = b.tensor(f"{name}.{self.routing.name}.bias", (self.routing.experts,))
        experts = b.experts(own, partial(sources, f"{name}.experts", share), biased=bool(biased))
        shared = self._shared(b, name)

        def feed_forward(ctx: ForwardContext, x: Tensor, add: Tensor | None) -> Tensor:
            ops = ctx.ops
            if shared:
                add = shared(ctx, x, add)
            logits = ops.linear(x, scorer, bias=logit_bias)
            own = ops.moe(
                x,
                logits,
                gate,
                experts,
                ctx.batch,
                weigh_input=self.weigh_input,
                limit=limit,
                biased=biased,
                add=add,
            )
            return ctx.all_reduce(own, hidden_size)

        return feed_forward

    def _shared(self, b: Builder, name: str) -> Sublayer | None:
        if self.shared is None:
            return None
        shared = self.shared.build_share(b, f"{name}.{self.shared_name}")
        if self.shared_gate is None:
            return shared
        source = WeightSlice(f"{name}.{self.shared_gate}", (1, self.shared.hidden_size))
        gate = b.matrix(source, "plain")
        return lambda ctx, x, add: ctx.ops.sigmoid_gate(
            shared(ctx, x, None), ctx.ops.linear(x, gate), add=add
        )

    def _biased(self, b: Builder, name: str, own: range, share: range) -> BiasedExperts | None:
        if self.swiglu_alpha is None:
            return None
        count, down = self.routing.experts, None
        inward, outward = (count, 2 * self.expert.width), (count, self.expert.hidden_size)
        gate_up = b.tensor(f"{name}.gate_up_proj_bias", inward, rows=own, columns=scaled(share, 2))
        if share.start == 0:
            down = b.tensor(f"{name}.down_proj_bias", outward, rows=own)
        return BiasedExperts(gate_up, down, self.swiglu_alpha)

    def _separate_sources(self, name: str, share: range, expert: int) -> MlpSlices:
        return self.expert.sources(f"{name}.{expert}", share)

    def _stacked_sources(self, name: str, share: range, expert: int) -> MlpSlices:
        hidden_size, width = self.expert.hidden_size, self.expert.width
        source = partial(
            WeightSlice, stacked=Stacked(expert, self.routing.experts, self.stacked_rows)
        )
        inward = partial(source, f"{name}.gate_up_proj", (2 * width, hidden_size))
        down = source(f"{name}.down_proj", (hidden_size, width), columns=share)
        if self.swiglu_alpha is None:
            up = inward(range(width + share.start, width + share.stop))
            return MlpSlices(inward(share), up, down)
        both, even = scaled(share, 2), 2 * np.arange(len(share))
        return MlpSlices(inward(both, order=even), inward(both, order=even + 1), down)


def read_expert_counts(config: Config, field: str) -> tuple[int, int]:
    """Returns the number of experts, from that field, and their top-k."""
    experts = config.count(field, most=MAX_EXPERTS)
    return experts, config.count("num_experts_per_tok", most=min(experts, MAX_TOP_K))
