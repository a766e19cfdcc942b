"""Gated DeltaNet: linear attention, whose cache is a recurrent state of a fixed size."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from disagg_worker.checkpoint.config import Config
from disagg_worker.core.kv_layout import STATE_TOKENS, AttentionWindow, CacheSpec
from disagg_worker.layers.builder import Builder, WeightSlice, in_each_head, own_heads, scaled
from disagg_worker.layers.context import ForwardContext, Sublayer
from disagg_worker.ops.recurrent import MAX_DELTA_HEAD_DIM, MAX_TAPS, DeltaRule, DeltaShape

if TYPE_CHECKING:
    from torch import Tensor

_WINDOW = AttentionWindow(STATE_TOKENS, recurrent=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class GatedDeltaNet:
    hidden_size: int
    shape: DeltaShape
    norm_epsilon: float
    # The checkpoint has two input projections, each ordered by key head, in place of four.
    interleaved: bool

    @property
    def token_width(self) -> int:
        # The projections, and as much again for a kernel's convolved copy or its output.
        return 2 * (sum(self.shape.widths) + 2 * self.shape.widths[2])

    def caches(self, layer: int, max_positions: int) -> tuple[CacheSpec, ...]:
        shape = self.shape
        cache = partial(CacheSpec, layer=layer, parts=1, attention_window=_WINDOW, dtype="float32")
        state = shape.key_dim * shape.value_dim
        return (
            cache(name="inputs", heads=shape.key_heads, width=shape.input_width),
            cache(name="state", heads=shape.heads, width=state, tokens_per_row=STATE_TOKENS),
        )

    def build(self, b: Builder, name: str, layer: int) -> Sublayer:
        whole = self.shape
        key_heads = own_heads(b.shard, whole.key_heads, "linear_num_key_heads")
        heads, shape = scaled(key_heads, whole.group), whole._replace(key_heads=len(key_heads))
        sources = self._interleaved if self.interleaved else self._separate
        project, project_gates = (b.linear(*slices) for slices in sources(name, key_heads))
        taps = (sum(whole.widths), 1, whole.taps)
        filters = tuple(
            b.tensor(f"{name}.conv1d.weight", taps, rows=rows) for rows in self._qkv_rows(key_heads)
        )
        rule = partial(
            DeltaRule,
            shape=shape,
            filters=filters,
            log_rates=b.tensor(f"{name}.A_log", (whole.heads,), rows=heads),
            step_biases=b.tensor(f"{name}.dt_bias", (whole.heads,), rows=heads),
        )
        norm = b.norm(f"{name}.norm", whole.value_dim, self.norm_epsilon)
        outward = (self.hidden_size, whole.widths[2])
        columns = scaled(heads, whole.value_dim)
        output = b.linear(WeightSlice(f"{name}.out_proj", outward, columns=columns))
        width = sum(shape.widths)

        def attend(ctx: ForwardContext, x: Tensor, add: Tensor | None) -> Tensor:
            ops, projected = ctx.ops, project(ctx, x)
            mixed = ops.gated_delta_rule(
                ops.columns(projected, 0, width),
                project_gates(ctx, x),
                rule(inputs=ctx.cache(layer, "inputs"), states=ctx.cache(layer, "state")),
                ctx.batch,
            )
            gate = ops.columns(projected, width, width + shape.widths[2])
            return output(ctx, ops.gated_head_norm(mixed, gate, norm), add)

        return lambda ctx, x, add: ctx.attend(attend, x, add, self.hidden_size)

    def _qkv_rows(self, key_heads: range) -> list[range]:
        """Returns those heads' channels among [queries | keys | values]."""
        widths, count = self.shape.widths, self.shape.key_heads
        shares = (scaled(key_heads, width // count) for width in widths)
        starts = (0, widths[0], widths[0] + widths[1])
        return [range(at + s.start, at + s.stop) for at, s in zip(starts, shares, strict=True)]

    def _separate(self, name: str, key_heads: range) -> list[list[WeightSlice]]:
        """Returns the sources of [queries | keys | values | output gates], and of the gates."""
        shape, heads = self.shape, scaled(key_heads, self.shape.group)

        def source(part: str, count: int, rows: range) -> WeightSlice:
            return WeightSlice(f"{name}.in_proj_{part}", (count, self.hidden_size), rows)

        qkv = [source("qkv", sum(shape.widths), rows) for rows in self._qkv_rows(key_heads)]
        gate = source("z", shape.widths[2], scaled(heads, shape.value_dim))
        return [[*qkv, gate], [source(part, shape.heads, heads) for part in "ba"]]

    def _interleaved(self, name: str, key_heads: range) -> list[list[WeightSlice]]:
        shape, values = self.shape, self.shape.group * self.shape.value_dim

        def source(parts: str, *sizes: int) -> list[WeightSlice]:
            each = sum(sizes)
            picks = np.split(np.arange(each), np.cumsum(sizes[:-1]))
            order = np.concatenate([in_each_head(len(key_heads), each, part) for part in picks])
            stored, rows = (shape.key_heads * each, self.hidden_size), scaled(key_heads, each)
            return [WeightSlice(f"{name}.in_proj_{parts}", stored, rows, order=order)]

        return [
            source("qkvz", shape.key_dim, shape.key_dim, values, values),
            source("ba", shape.group, shape.group),
        ]


def read_delta_net(config: Config, norm_epsilon: float, *, interleaved: bool) -> GatedDeltaNet:
    key_heads, heads = (config.count(f"linear_num_{part}_heads") for part in ("key", "value"))
    if heads % key_heads:
        raise config.error("linear_num_key_heads", f"it must divide the {heads} value heads")
    key_dim, value_dim = (
        config.count(f"linear_{part}_head_dim", most=MAX_DELTA_HEAD_DIM)
        for part in ("key", "value")
    )
    taps = config.count("linear_conv_kernel_dim", most=MAX_TAPS)
    # Other engines' precision for the state. Here it is float32 in any case.
    config.ignore("mamba_ssm_dtype")
    config.choice("output_gate_type", ("swish", "silu"), "silu")
    return GatedDeltaNet(
        hidden_size=config.count("hidden_size"),
        shape=DeltaShape(key_heads, heads // key_heads, key_dim, value_dim, taps),
        norm_epsilon=norm_epsilon,
        interleaved=interleaved,
    )
