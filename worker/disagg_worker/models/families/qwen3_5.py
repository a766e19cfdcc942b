"""The text model of Qwen3.5, dense or MoE: Qwen3-Next's layers, with other tensor names.

Its multimodal RoPE gives a text token the same position on each axis, which is plain RoPE.
"""

from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.mlp import Mlp, read_mlp
from disagg_worker.layers.moe import MoE
from disagg_worker.models.architecture import Architecture
from disagg_worker.models.families import qwen3_next

_MOE_ARCHITECTURES = ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM")
ARCHITECTURES = ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM", *_MOE_ARCHITECTURES)

# What transformers takes for a field that is left out.
_DEFAULTS = qwen3_next.DEFAULTS | {"vocab_size": 248320}
_DENSE = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_key_value_heads": 4,
}
_MOE = {"num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8}
_MROPE = ("mrope_section", "mrope_interleaved")


def describe(whole: Config) -> Architecture:
    whole.ignore("language_model_only")
    is_moe = whole.texts("architectures")[0] in _MOE_ARCHITECTURES
    config = _without_mrope(whole.text).with_defaults(_DEFAULTS | (_MOE if is_moe else _DENSE))
    mlp: Mlp | MoE
    if is_moe:
        mlp = replace(qwen3_next.read_moe(config, normalize=True), stacked_rows=True)
    else:
        mlp = read_mlp(config)
    if not config.flag("attn_output_gate", True):
        raise config.error("attn_output_gate", "use a model whose attention is gated")
    if config.counts("mlp_only_layers", (), least=0):
        raise config.error("mlp_only_layers", "use a model whose MLPs are all alike")
    has_mtp = config.count("mtp_num_hidden_layers", 0, least=0) == 1
    has_mtp &= not config.flag("mtp_use_dedicated_embeddings")
    prefix = "model.language_model" if config.prefix else "model"
    model = qwen3_next.read_hybrid(
        config, prefix, lambda index: mlp, mlp if has_mtp else None, interleaved=False
    )
    return replace(model, tied_head=whole.flag("tie_word_embeddings", model.tied_head))


def _without_mrope(config: Config) -> Config:
    plain = {}
    for name in filter(config.has, ("rope_parameters", "rope_scaling")):
        rope = config.section(name)
        rope.ignore(*_MROPE)
        plain[name] = {field: value for field, value in rope.values.items() if field not in _MROPE}
    return replace(config, values={**config.values, **plain})
