"""Multi-token prediction (MTP): the layers that DeepSeek stores after the model's, as a drafter.

Each layer makes one draft, and the last makes the rest. A layer's cache must hold every position
before its draft, so each forward pass also writes the later layers' caches, from the same hidden
states. A position's KV then depends on one token ahead, however many layers there are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

from disagg_api.errors import ConfigError
from disagg_worker.core.kv_layout import CacheSpec
from disagg_worker.layers.builder import Builder, WeightSlice
from disagg_worker.layers.context import ForwardContext, Residual
from disagg_worker.layers.decoder import BuiltLayer, Layer
from disagg_worker.models.architecture import Architecture, MtpModules
from disagg_worker.models.drafting import BuiltDrafter, HeadStates, HeadStep
from disagg_worker.models.model import EmbeddingAndHead, Model

if TYPE_CHECKING:
    from torch import Tensor

MAX_LAYERS = 4


class BuiltMtp(NamedTuple):
    # Maps the embedding and hidden states, which it leaves intact, to the layer's input.
    fuse: Callable[[ForwardContext, Tensor, Tensor], Tensor]
    layer: BuiltLayer
    # Maps the layer's output to the next draft's hidden states, and to the LM head's input.
    finish: Callable[[ForwardContext, Tensor], tuple[Tensor, Tensor]]


@runtime_checkable
class MtpLayer(Protocol):
    @property
    def token_width(self) -> int: ...

    def caches(self, index: int, max_positions: int) -> tuple[CacheSpec, ...]: ...

    def build_draft(self, b: Builder, index: int) -> BuiltMtp: ...


@dataclass(frozen=True, slots=True)
class DeepseekMtp:
    """V3's MTP layer, which Qwen has too. Any copies of the embedding and head go unread."""

    layer: Layer
    target: Architecture

    @property
    def token_width(self) -> int:
        return self.layer.token_width + 4 * self.target.hidden_size

    def caches(self, index: int, max_positions: int) -> tuple[CacheSpec, ...]:
        return self.layer.caches(index, max_positions)

    def build_draft(self, b: Builder, index: int) -> BuiltMtp:
        target, size = self.target, self.target.hidden_size
        parts = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        names = target.mtp_modules or MtpModules(*(f"{self.layer.name}.{part}" for part in parts))
        embedding_norm, hidden_norm, final_norm = (
            b.norm(name, size, target.norm_epsilon, zero_centered=target.zero_centered)
            for name in (names.embedding_norm, names.hidden_norm, names.final_norm)
        )
        project = b.linear(WeightSlice(names.projection, (size, 2 * size)))

        def fuse(ctx: ForwardContext, embedding: Tensor, hidden: Tensor) -> Tensor:
            ops = ctx.ops
            normed = [ops.rms_norm(embedding, embedding_norm), ops.rms_norm(hidden, hidden_norm)]
            return project(ctx, ops.concat(normed))

        def finish(ctx: ForwardContext, x: Tensor) -> tuple[Tensor, Tensor]:
            normed = ctx.ops.rms_norm(x, final_norm)
            return normed, normed

        return BuiltMtp(fuse, self.layer.build(b, index), finish)


@dataclass(frozen=True, slots=True)
class Mtp:
    first_layer: int
    stack: tuple[MtpLayer, ...]
    states: HeadStates

    @property
    def token_width(self) -> int:
        return max(layer.token_width for layer in self.stack) + 2 * self.states.own_width

    def caches(self, max_positions: int) -> tuple[CacheSpec, ...]:
        layers = enumerate(self.stack, self.first_layer)
        return tuple(cache for i, layer in layers for cache in layer.caches(i, max_positions))

    def build(self, b: Builder, model: Model) -> BuiltDrafter:
        steps: list[HeadStep] = []
        if model.ends:
            built = [each.build_draft(b, i) for i, each in enumerate(self.stack, self.first_layer)]
            # Even a single layer needs a second forward, which reads its own hidden states.
            for depth in range(max(2, len(self.stack))):
                steps.append(partial(_step, model.ends, built[depth:] or built[-1:]))
        return partial(self.states.forwards, steps)


def _step(
    ends: EmbeddingAndHead, layers: Sequence[BuiltMtp], ctx: ForwardContext, hidden: Tensor
) -> tuple[Tensor, Tensor]:
    embedding = ends.embed(ctx)
    attended, *_ = [
        each.layer.attend(ctx, Residual(each.fuse(ctx, embedding, hidden))) for each in layers
    ]
    hidden, normed = layers[0].finish(ctx, layers[0].layer.feed_forward(ctx, attended).total(ctx))
    return hidden, ends.head(ctx, ctx.ops.select_outputs(normed, ctx.batch))


def describe_mtp(target: Architecture) -> Mtp:
    if not 1 <= len(target.mtp_layers) <= MAX_LAYERS:
        raise ConfigError(
            f"engine.speculation.method: mtp needs from 1 to {MAX_LAYERS} MTP layers, and the "
            f"model has {len(target.mtp_layers)} (num_nextn_predict_layers); choose another method"
        )
    stack = tuple(
        layer if isinstance(layer, MtpLayer) else DeepseekMtp(layer, target)
        for layer in target.mtp_layers
    )
    # Hyper-connection streams are read before their merge, and a single one after the final norm.
    aux_layers = (target.layers - 1,) if target.streams > 1 else ()
    width = target.streams * target.hidden_size
    return Mtp(target.layers, stack, HeadStates(aux_layers, width, width))
