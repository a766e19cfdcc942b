"""Describes a model by running it on the meta device, which needs no weights and no memory.

Tensors there have no values. So a model that passes makes the same calls of attention whatever
its input, and what they ask for is all that our attention has to give.
"""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor

from disagg_worker.checkpoint.config import Config
from disagg_worker.models.transformers_backend import AttentionLayer, TransformersModel
from disagg_worker.models.transformers_backend.config import (
    context_limit,
    freeze_dynamic_rope,
    model_class_of,
    read_pretrained_config,
)
from disagg_worker.models.transformers_backend.hooks import (
    AttentionCall,
    Mask,
    UnsupportedError,
    forward,
    refusing,
)

_TOKENS, _OUTPUTS = 7, 3
# The most positions at which a mask is tried. A longer context is cut to it.
MAX_POSITIONS = 1 << 24
# Options of attention that we honour, or that change nothing. Any other is refused.
_UNDERSTOOD = {"scaling", "sliding_window", "is_causal", "position_ids", "use_cache"}
_UNDERSTOOD |= {"return_dict", "logits_to_keep", "output_attentions", "output_hidden_states"}
_OWN_MASK = "its attention is not causal, or has a mask of its own"
_NAMES = {
    "softcap": "soft-capping",
    "s_aux": "sinks",
    "sinks": "sinks",
    "position_bias": "a position bias",
    "indices": "a sparse selection of keys",
}


def trace(config: Config) -> TransformersModel:
    with refusing(config, "reading its config"):
        model_class = model_class_of(config)
        pretrained = read_pretrained_config(config, model_class)
        limit, notes = context_limit(pretrained)
        limit = min(limit, MAX_POSITIONS)
    with refusing(config, "tracing it with paged attention"):
        model = _without_weights(model_class, pretrained)
        layers, vocab_size, widest = _run(model, limit)
    hidden_size, version = model.get_input_embeddings().weight.shape[1], transformers.__version__
    attention = max(4 * (each.heads + each.kv_heads) * each.head_dim for each in layers)
    slower = (
        f"{model_class.__name__} runs on the model code of transformers {version}, which is the "
        "slower path: one rank, no CUDA graphs, and torch's kernels outside attention"
    )
    return TransformersModel(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        max_positions=limit,
        norm_epsilon=0.0,
        tied_head=False,
        stack=(),
        config=config,
        model_class=model_class,
        pretrained_config=pretrained,
        version=version,
        attention_layers=layers,
        parameters=sum(each.numel() for each in model.parameters()),
        activation_width=6 * hidden_size + max(attention, 4 * widest, _experts_width(model)),
        notes=(slower, *notes),
    )


def _without_weights(model_class: Any, pretrained: Any) -> Any:
    pretrained = copy.deepcopy(pretrained)
    if model_class._can_set_experts_implementation():
        pretrained._experts_implementation = "batched_mm"  # The others read the routing.
    with torch.device("meta"):
        model = model_class(pretrained).eval()
    freeze_dynamic_rope(model)
    return model


def _run(model: Any, limit: int) -> tuple[tuple[AttentionLayer, ...], int, int]:
    """Returns the calls of attention, the vocabulary's size, and the widest activation."""
    layers: list[AttentionLayer] = []
    windows: dict[Mask, int | None] = {}
    widths = [0]

    def attend(call: AttentionCall) -> Tensor:
        _check_options(call)
        if not isinstance(call.mask, Mask):
            raise UnsupportedError(_OWN_MASK)
        if call.mask not in windows:
            windows[call.mask] = _window(call.mask, limit)
        layers.append(layer := _describe(call, windows[call.mask], limit))
        return call.queries.new_empty(1, _TOKENS, layer.heads, layer.value_dim)

    def measure(module: object, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.shape[-2:-1] == (_TOKENS,):
            widths.append(output.shape[-1])

    for module in model.modules():
        module.register_forward_hook(measure)
    ids = torch.zeros(_TOKENS, dtype=torch.long, device="meta")
    try:
        logits = forward(model, attend, ids, ids, ids[:_OUTPUTS])
    except RuntimeError as error:
        if "meta tensor" in str(error):
            raise UnsupportedError("its code branches on the values of tensors") from error
        raise
    if not layers:
        raise UnsupportedError("it has no attention that can be replaced")
    if logits.shape[:-1] != (_OUTPUTS,) or logits.shape[1] > len(
        model.get_input_embeddings().weight
    ):
        raise UnsupportedError("it does not give one row of its tokens' logits for each output")
    return tuple(layers), logits.shape[1], max(widths)


def _check_options(call: AttentionCall) -> None:
    for name, value in call.options.items():
        idle = value is None or (isinstance(value, int | float) and not value)
        if name not in _UNDERSTOOD and not idle:
            raise UnsupportedError(f"its attention has {_NAMES.get(name, 'an option')} ({name})")


def _window(mask: Mask, limit: int) -> int | None:
    """Requires the mask to be causal, within any sliding window, over the whole context."""
    keys, zero = torch.arange(limit), torch.tensor(0)

    def seen_from(query: int) -> Tensor:
        try:
            return mask.sees(zero, zero, torch.tensor(query), keys).expand(limit)
        except (IndexError, RuntimeError) as error:  # It looks up something about each token.
            raise UnsupportedError(_OWN_MASK) from error

    window = int(seen_from(limit - 1).sum())
    for query in {0, 1, window - 1, window % limit, limit // 3, limit - 2, limit - 1}:
        if not seen_from(query).equal((keys <= query) & (keys > query - window)):
            raise UnsupportedError(_OWN_MASK)
    return window if window < limit else None


def _describe(call: AttentionCall, window: int | None, limit: int) -> AttentionLayer:
    (_, heads, _, key_dim), (_, kv_heads, _, value_dim) = call.queries.shape, call.values.shape
    sizes = ((heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim))
    shapes = [each.shape for each in (call.queries, call.keys, call.values)]
    if heads % kv_heads or shapes != [(1, count, _TOKENS, width) for count, width in sizes]:
        raise UnsupportedError("its attention does not have one key and value for each token")
    # transformers' eager attention follows the mask, and its FlashAttention this option.
    if (option := call.options.get("sliding_window")) and min(option, limit) != (window or limit):
        raise UnsupportedError(f"its mask and its sliding_window of {option} disagree")
    return AttentionLayer(heads, kv_heads, key_dim, value_dim, window)


def _experts_width(model: Any) -> int:
    """Estimates the activations of a token's experts, whose weights are stacked."""
    top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    stacked = (sum(each.shape[1:]) for each in model.parameters() if each.dim() == 3)
    return 3 * max(stacked, default=0) * (top_k if isinstance(top_k, int) else 8)
