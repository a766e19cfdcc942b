"""Reads an EAGLE3 head's config.json in each published dialect, and checks it against the target.

The original's and ModelOpt's have the sizes at the top and their options in `eagle_config`. That of
the speculators library has the options at the top and the sizes in `transformer_layer_config`.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Literal

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.attention import Attention, read_attention
from disagg_worker.layers.mla import MLA, read_mla
from disagg_worker.layers.mlp import read_mlp
from disagg_worker.models import windows
from disagg_worker.models.architecture import DEFAULT_EPSILON, Architecture
from disagg_worker.models.eagle3 import Eagle3

# The original's heads call themselves plain Llamas.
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
# ModelOpt can also export heads of the older kinds, and tells by these.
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
