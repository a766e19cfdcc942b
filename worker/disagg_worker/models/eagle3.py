"""EAGLE3: a draft head over each token's embedding and the target's auxiliary hidden states."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Literal

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.config import Config
from disagg_worker.core.kv_layout import CacheSpec
from disagg_worker.layers.attention import Attention, read_attention
from disagg_worker.layers.builder import Builder, WeightSlice
from disagg_worker.layers.context import ForwardContext, Residual, Transform
from disagg_worker.layers.decoder import DecoderLayer
from disagg_worker.layers.embedding import Embedding, LMHead, build_embedding, build_head
from disagg_worker.layers.mla import MLA, read_mla
from disagg_worker.layers.mlp import Mlp, read_mlp
from disagg_worker.models import windows
from disagg_worker.models.architecture import DEFAULT_EPSILON, Architecture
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
        # `t2d` is the inverse of `d2t`, and is used only in training.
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
        plain = partial(
            DecoderLayer, attention=self.attention, mlp=self.mlp, norm_epsilon=self.norm_epsilon
        )
        later = [
            plain(name=f"layers.{i}").build(b, self.first_layer + i) for i in range(1, self.layers)
        ]

        def body(ctx: ForwardContext, hidden: Tensor) -> Tensor:
            ops = ctx.ops
            normed = ops.rms_norm(hidden, hidden_norm)
            both = ops.concat([ops.rms_norm(embed(ctx), embedding_norm), normed])
            x = Residual(normed if self.norm_before_residual else hidden).plus(ctx, attend, both)
            x = x.through(ctx, mlp_norm, feed_forward)
            for layer in later:
                x = layer.feed_forward(ctx, layer.attend(ctx, x))
            return x.total(ctx)

        return body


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


# The EAGLE authors' own heads declare themselves plain Llamas.
ARCHITECTURES = (
    "LlamaForCausalLM",
    "LlamaForCausalLMEagle3",
    "Eagle3LlamaForCausalLM",
    "Eagle3DeepseekV2ForCausalLM",
    "Eagle3DeepseekV3ForCausalLM",
    "Eagle3Speculator",
    "Eagle3DraftModel",
)
MAX_LAYERS = 4
_AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"
_POSITIONS = "max_position_embeddings"
_FIX = "use a head that was trained for this model"
_IF_A_MODEL = "set method to draft if this is a whole model"
# ModelOpt also exports older kinds of head, which differ in these flags.
_REQUIRED = {
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


def is_eagle3(config: Config) -> bool:
    """Whether the config declares EAGLE3. An original head with a full vocabulary does not."""
    named = any(config.get("architectures") == [name] for name in ARCHITECTURES[1:])
    return named or config.has("draft_vocab_size")


def describe_eagle3(config: Config, target: Architecture) -> Eagle3:
    """Reads a head's config. The original's and ModelOpt's nest the options in `eagle_config`, and
    the speculators library nests the sizes in `transformer_layer_config`."""
    if not any(config.get("architectures") == [name] for name in ARCHITECTURES):
        fix = f"{_IF_A_MODEL}, or use a head with one of: {', '.join(ARCHITECTURES)}"
        raise config.error("architectures", fix)
    if not is_eagle3(config) and config.count("num_hidden_layers", 1) > MAX_LAYERS:
        raise config.error("num_hidden_layers", f"a head has at most {MAX_LAYERS}; {_IF_A_MODEL}")
    nested = config.has("transformer_layer_config")
    sizes = config.section("transformer_layer_config") if nested else config
    # A head runs as far as its target does, whatever it says here, and some say nothing.
    if not sizes.has(_POSITIONS):
        sizes = replace(sizes, values={**sizes.values, _POSITIONS: target.max_positions})
    options = config.section("eagle_config")
    for field, value in _REQUIRED.items():
        if options.flag(field, value) != value:
            raise options.error(field, f"use an EAGLE3 head, in which it is {str(value).lower()}")
    _check_sizes(config, sizes, target)
    return Eagle3(
        first_layer=target.layers,
        layers=sizes.count("num_hidden_layers", 1, most=MAX_LAYERS),
        attention=_attention(sizes),
        mlp=replace(read_mlp(sizes), bias=sizes.flag("mlp_bias")),
        norm_epsilon=sizes.number("rms_norm_eps", DEFAULT_EPSILON),
        vocab_size=target.vocab_size,
        draft_vocab_size=config.count("draft_vocab_size", target.vocab_size),
        target_hidden_size=target.streams * target.hidden_size,
        aux_layers=_aux_layers(config, sizes, target),
        aux_norm=_aux_norm(config),
        norm_before_residual=_option(config, "norm_before_residual"),
        norm_output=_option(config, "norm_output") or options.flag("return_hidden_post_norm"),
    )


def _check_sizes(config: Config, sizes: Config, target: Architecture) -> None:
    if sizes.count("vocab_size") != target.vocab_size:
        raise sizes.error("vocab_size", f"the model's is {target.vocab_size}, so {_FIX}")
    if config.count("draft_vocab_size", target.vocab_size) > target.vocab_size:
        raise config.error("draft_vocab_size", f"the model has {target.vocab_size} ids, so {_FIX}")
    stated = config.has("target_hidden_size")
    source, field = (config, "target_hidden_size") if stated else (sizes, "hidden_size")
    if source.count(field) != (width := target.streams * target.hidden_size):
        raise source.error(field, f"the model's hidden size is {width}, so {_FIX}")


def _attention(sizes: Config) -> Attention | MLA:
    """Reads the head's own attention, whatever kind of attention or RoPE the target has."""
    if sizes.has("kv_lora_rank"):
        return read_mla(sizes)
    bias = sizes.flag("attention_bias")
    attention = replace(read_attention(sizes), qkv_bias=bias, output_bias=bias)
    return windows.in_no_layer(sizes, attention)(0)


def _aux_layers(config: Config, sizes: Config, target: Architecture) -> tuple[int, ...]:
    """Reads the auxiliary layers. `eagle_config` names them by output, the top level by input."""
    options, layers = config.section("eagle_config"), target.layers
    if not options.flag("use_aux_hidden_state", True):
        if target.streams > 1 or sizes.count("hidden_size") != target.hidden_size:
            raise sizes.error("hidden_size", f"it takes the model's last state as it is, so {_FIX}")
        return ()
    source, shift = (options, 0) if options.get(_AUX_LAYERS) else (config, 1)
    if not source.get(_AUX_LAYERS):
        aux_layers: tuple[int, ...] = (1, layers // 2 - 1, layers - 4)
        if not _are_layers(aux_layers, layers):
            fix = f"the model's {layers} layers are too few for the default, so list three of them"
            raise options.error(_AUX_LAYERS, fix)
        return aux_layers
    aux_layers = tuple(index - shift for index in source.counts(_AUX_LAYERS))
    if not _are_layers(aux_layers, layers):
        rule = f"they must rise, within {shift} to {layers - 1 + shift} for {layers} layers"
        raise source.error(_AUX_LAYERS, f"{rule}, so {_FIX}")
    return aux_layers


def _are_layers(aux_layers: tuple[int, ...], layers: int) -> bool:
    return all(low < high for low, high in pairwise((-1, *aux_layers, layers)))


def _aux_norm(config: Config) -> Literal["together", "each"] | None:
    together, each = _option(config, "norm_before_fc"), _option(config, "fc_norm")
    if together and each:
        raise config.error("fc_norm", "norm_before_fc is set too; use a head with one of them")
    return "together" if together else "each" if each else None


def _option(config: Config, field: str) -> bool:
    return config.flag(field, config.section("eagle_config").flag(field))
