"""EAGLE3: a draft head over each token's embedding and the target's auxiliary hidden states."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal

from disagg_api.errors import ConfigError
from disagg_worker.core.kv_layout import CacheSpec
from disagg_worker.layers.attention import Attention
from disagg_worker.layers.builder import Builder, WeightSlice
from disagg_worker.layers.context import ForwardContext, Transform
from disagg_worker.layers.decoder import DecoderLayer
from disagg_worker.layers.embedding import Embedding, LMHead, build_embedding, build_head
from disagg_worker.layers.mla import MLA
from disagg_worker.layers.mlp import Mlp
from disagg_worker.models.drafting import (
    ABSENT_LOGIT,
    BuiltDrafter,
    DraftForwards,
    HeadStates,
    HeadStep,
)
from disagg_worker.models.model import EmbeddingAndHead, Model

if TYPE_CHECKING:
    from torch import Tensor

    from disagg_worker.ops.table import Ops


@dataclass(frozen=True, slots=True, kw_only=True)
class Eagle3:
    first_layer: int
    # Layers after the first are plain decoder layers.
    layers: int
    attention: Attention | MLA
    mlp: Mlp
    norm_epsilon: float
    vocab_size: int
    draft_vocab_size: int
    target_hidden_size: int
    # The target's layers whose hidden states it reads. With none, it reads the final state.
    aux_layers: tuple[int, ...]
    # Whether those are normalized before `fc`.
    aux_norm: Literal["together", "each"] | None = None
    norm_before_residual: bool = False
    norm_output: bool = False

    @property
    def hidden_size(self) -> int:
        return self.attention.hidden_size

    @property
    def states(self) -> HeadStates:
        width = max(1, len(self.aux_layers)) * self.target_hidden_size
        return HeadStates(self.aux_layers, width, self.hidden_size)

    @property
    def token_width(self) -> int:
        streams = 3 * self.states.target_width + 7 * self.hidden_size
        return streams + self.attention.token_width + self.mlp.token_width

    def caches(self, max_positions: int) -> tuple[CacheSpec, ...]:
        layers = range(self.first_layer, self.first_layer + self.layers)
        return tuple(cache for i in layers for cache in self.attention.caches(i, max_positions))

    def build(self, b: Builder, model: Model) -> BuiltDrafter:
        # The second is `d2t` the other way round, for training.
        b.ignore("*.rotary_emb.inv_freq", "t2d")
        if model.ends is None:
            return partial(self.states.forwards, ())
        fuse, body = self._build_fusion(b), self._build_body(b, self._embedding(b, model.ends))
        norm, head = b.norm("norm", self.hidden_size, self.norm_epsilon), self._head(b, model.ends)
        mapped = self.draft_vocab_size < self.vocab_size or b.has("d2t")
        offsets = b.tensor("d2t", (self.draft_vocab_size,), "int32") if mapped else None

        def step(widen: Transform, ctx: ForwardContext, hidden: Tensor) -> tuple[Tensor, Tensor]:
            x = body(ctx, hidden)
            normed = ctx.ops.rms_norm(x, norm)
            logits = head(ctx, ctx.ops.select_outputs(normed, ctx.batch))
            return normed if self.norm_output else x, widen(ctx, logits)

        def forwards(ops: Ops, max_tokens: int) -> DraftForwards:
            again = partial(step, _to_target_ids(offsets, self.vocab_size))
            steps: list[HeadStep] = [
                lambda ctx, aux_states: again(ctx, fuse(ctx, aux_states)),
                again,
            ]
            return self.states.forwards(steps, ops, max_tokens)

        return forwards

    def _embedding(self, b: Builder, target: EmbeddingAndHead) -> Embedding:
        if self.hidden_size == self.target_hidden_size and not b.has("embed_tokens.weight"):
            return target.embed
        return build_embedding(b, "embed_tokens", self.vocab_size, self.hidden_size)

    def _head(self, b: Builder, target: EmbeddingAndHead) -> LMHead:
        shape = (self.draft_vocab_size, self.hidden_size)
        stored = b.has("lm_head.weight") or b.has("lm_head.weight_packed")
        if shape == (self.vocab_size, self.target_hidden_size) and not stored:
            return target.head
        return build_head(b, "lm_head", *shape)

    def _build_fusion(self, b: Builder) -> Transform:
        """Builds `fc`, which projects the auxiliary hidden states to the head's width."""
        if not self.aux_layers:
            return _unchanged
        width = self.states.target_width
        project = b.linear(WeightSlice("fc", (self.hidden_size, width)))
        if self.aux_norm is None:
            return project
        each = [f"fc_norm.{index}" for index in range(len(self.aux_layers))]
        names = each if self.aux_norm == "each" else ["input_norm"]
        size = width // len(names)
        norms = [b.norm(name, size, self.norm_epsilon) for name in names]

        def fuse(ctx: ForwardContext, aux_states: Tensor) -> Tensor:
            ops = ctx.ops
            parts = (
                ops.columns(aux_states, start, start + size) for start in range(0, width, size)
            )
            return project(ctx, ops.concat(list(map(ops.rms_norm, parts, norms))))

        return fuse

    def _build_body(self, b: Builder, embed: Callable[[ForwardContext], Tensor]) -> Transform:
        name = "midlayer" if b.has("midlayer.input_layernorm.weight") else "layers.0"
        embedding_norm, hidden_norm, mlp_norm = (
            b.norm(f"{name}.{part}", self.hidden_size, self.norm_epsilon)
            for part in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        wide = replace(self.attention, input_size=2 * self.hidden_size)
        attend = wide.build(b, f"{name}.self_attn", self.first_layer)
        feed_forward = self.mlp.build(b, f"{name}.mlp")
        later = [self._later(i).build(b, self.first_layer + i) for i in range(1, self.layers)]

        def body(ctx: ForwardContext, hidden: Tensor) -> Tensor:
            ops = ctx.ops
            normed = ops.rms_norm(hidden, hidden_norm)
            both = ops.concat([ops.rms_norm(embed(ctx), embedding_norm), normed])
            x = attend(ctx, both, normed if self.norm_before_residual else hidden)
            x = feed_forward(ctx, ops.rms_norm(x, mlp_norm), x)
            for layer in later:
                x = layer.feed_forward(ctx, layer.attend(ctx, x))
            return x

        return body

    def _later(self, index: int) -> DecoderLayer:
        return DecoderLayer(
            name=f"layers.{index}",
            attention=self.attention,
            mlp=self.mlp,
            norm_epsilon=self.norm_epsilon,
        )


def _to_target_ids(offsets: Tensor | None, vocab_size: int) -> Transform:
    """Moves each logit to its token's place in the target's vocabulary."""
    if offsets is None:
        return _unchanged
    ids = [index + offset for index, offset in enumerate(offsets.tolist())]
    _check_ids(ids, vocab_size)
    if ids == list(range(vocab_size)):
        return _unchanged
    places = offsets.new_tensor(ids).long()

    def scatter(logits: Tensor, out: Tensor) -> None:
        out.fill_(ABSENT_LOGIT).index_copy_(1, places, logits)

    return lambda ctx, logits: ctx.ops.call(scatter, [logits], ctx.batch, width=vocab_size)


def _check_ids(ids: list[int], vocab_size: int) -> None:
    start = "engine.speculation.model: tensor 'd2t' holds offsets, and takes"
    fix = "use a head that was trained for this model"
    for index, token in enumerate(ids):
        if not 0 <= token < vocab_size:
            raise ConfigError(
                f"{start} the head's token {index} to {token}, outside the model's vocabulary of "
                f"{vocab_size}; {fix}"
            )
    [(token, count)] = Counter(ids).most_common(1)
    if count > 1:
        raise ConfigError(f"{start} {count} of the head's tokens to the same id, {token}; {fix}")


def _unchanged(ctx: ForwardContext, x: Tensor) -> Tensor:
    return x
