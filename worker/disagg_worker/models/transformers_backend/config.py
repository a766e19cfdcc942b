"""Reads config.json with transformers' own classes, and refuses what the config alone rules out.

Only classes that come with transformers are used. `auto_map`, which names a checkpoint's own
code, is never followed.
"""

import copy
from collections.abc import Iterator
from typing import Any

import transformers

from disagg_worker.checkpoint.config import Config
from disagg_worker.checkpoint.quantization import read_quantization
from disagg_worker.checkpoint.unread import refuse_unsupported
from disagg_worker.models.architecture import MAX_LAYERS
from disagg_worker.models.transformers_backend.hooks import IMPLEMENTATION, UnsupportedError

_ORDINARY_LAYERS = {"full_attention", "sliding_attention"}
_SECTIONS = ("rope_scaling", "rope_parameters")
# How to run a model is ours to say. Some of these can name code on the hub.
_IGNORED = {
    *("attn_implementation", "_attn_implementation", "_attn_implementation_internal"),
    *("experts_implementation", "_experts_implementation", "_experts_implementation_internal"),
    *("auto_map", "fusion_config", "transformers_weights"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


def model_class_of(config: Config) -> Any:
    kind, known = config.get("model_type"), transformers.CONFIG_MAPPING
    if not isinstance(kind, str) or kind not in known:
        raise config.error(
            "architectures",
            f"neither disagg nor transformers {transformers.__version__} has code for it (its "
            f"model_type is {str(kind)[:80]!r}), and a checkpoint's own is never run; use another "
            "model",
        )
    if known[kind] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError(f"a {kind} model is not a causal language model")
    found: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[known[kind]]
    if config.get("architectures") != [found.__name__]:
        raise UnsupportedError(f"the causal language model of type {kind} is {found.__name__}")
    return found


def read_pretrained_config(config: Config, model_class: Any) -> Any:
    if sources := read_quantization(config).sources:
        raise UnsupportedError(f"it is quantized ({sources[0]})")
    config.text.count("num_hidden_layers", 1, most=MAX_LAYERS)
    config_class = transformers.CONFIG_MAPPING[config.get("model_type")]
    values = config_class._decode_special_floats(_without_ignored(config.values))
    pretrained = config_class.from_dict(values)
    pretrained._attn_implementation = IMPLEMENTATION
    text = pretrained.get_text_config()
    if pretrained.is_encoder_decoder or getattr(text, "add_cross_attention", False):
        raise UnsupportedError("it attends to an encoder")
    if others := set(getattr(text, "layer_types", None) or ()) - _ORDINARY_LAYERS:
        raise UnsupportedError(f"it has layers of type {', '.join(sorted(others))}")
    # Gemma 3's code ignores this field, and other engines apply it.
    if getattr(text, "attn_logit_softcapping", None):
        raise UnsupportedError("its attention has soft-capping (attn_logit_softcapping)")
    if getattr(text, "alibi", False):
        raise UnsupportedError("its attention has ALiBi")
    if not model_class._can_set_attn_implementation():
        raise UnsupportedError("its attention is its own, and cannot be replaced")
    _mark_read(config, pretrained)
    _mark_read(config.text, text)
    refuse_unsupported(config)
    return pretrained


def context_limit(pretrained: Any) -> tuple[int, tuple[str, ...]]:
    """Returns the longest sequence, and a note if the config allows a longer one.

    Past the original length, LongRoPE and dynamic RoPE rotate every token anew, also those whose
    keys are cached. Dynamic RoPE's original length is `max_position_embeddings`."""
    text = pretrained.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    if type(limit) is not int or limit < 2:
        raise UnsupportedError("its config gives no context length (max_position_embeddings)")
    ropes = (rope for rope in _ropes(text) if rope.get("rope_type") == "longrope")
    original = min((rope["original_max_position_embeddings"] for rope in ropes), default=limit)
    if original >= limit:
        return limit, ()
    note = (
        f"sequences are limited to {original} tokens of the model's {limit}, since LongRoPE "
        "changes the keys of every earlier token beyond that"
    )
    return original, (note,)


def freeze_dynamic_rope(model: Any) -> None:
    """Within the context limit it never changes, yet it reads the positions on the host."""

    def frozen(kind: str) -> str:
        return "default" if kind == "dynamic" else kind

    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        if isinstance(kinds, dict):
            module.rope_type = {layer_type: frozen(kind) for layer_type, kind in kinds.items()}
        elif isinstance(kinds, str):
            module.rope_type = frozen(kinds)


def _ropes(text: Any) -> Iterator[dict[str, Any]]:
    """A model has one set of RoPE parameters, or one for each type of layer."""
    parameters = getattr(text, "rope_parameters", None) or {}
    return (each for each in (parameters, *parameters.values()) if isinstance(each, dict))


def _without_ignored(values: Any) -> Any:
    if not isinstance(values, dict):
        return copy.deepcopy(values)
    return {name: _without_ignored(value) for name, value in values.items() if name not in _IGNORED}


def _mark_read(section: Config, pretrained: Any) -> None:
    """Leaves unread the fields that transformers only keeps, so that they are reported."""
    kind = type(pretrained)
    declared = {*kind.__dataclass_fields__, *kind.attribute_map, *_SECTIONS, *_IGNORED}
    for field in section.values:
        # A class takes its older fields out, and converts them.
        if field in declared or not hasattr(pretrained, field):
            section.ignore(field)
    for rope in map(section.section, _SECTIONS):
        rope.ignore(*rope.values)
