"""The text model of Llama 4 Scout and Maverick.

Most layers have RoPE and chunked local attention. The others (NoPE) have full attention.
"""

from collections.abc import Callable
from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.core.kv_layout import FULL_ATTENTION, AttentionWindow
from disagg_worker.layers.attention import Attention, HeadNorm, Temperature, read_attention
from disagg_worker.layers.mlp import Mlp, read_mlp
from disagg_worker.layers.moe import GateConfig, MoE, read_expert_counts
from disagg_worker.models.architecture import Architecture, read_decoder, read_layer_count
from disagg_worker.models.windows import read_layer_types

ARCHITECTURES = ("Llama4ForCausalLM", "Llama4ForConditionalGeneration")

# What transformers takes for a field that is left out.
DEFAULTS = {
    "vocab_size": 202048,
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16384,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
}
_EPSILON = 1e-5
_CHUNK_TOKENS = 8192
_VISION = ("vision_model.*", "multi_modal_projector.*")


def describe(whole: Config) -> Architecture:
    config = whole.text.with_defaults(DEFAULTS)
    return read_decoder(
        config,
        _attention(config),
        _mlp(config),
        default_epsilon=_EPSILON,
        mlp_name="feed_forward",
        unused=_VISION if config.prefix else (),
    )


def _attention(config: Config) -> Callable[[int], Attention]:
    bias = config.flag("attention_bias")
    plain = read_attention(config, default_head_dim=128, default_theta=500_000)
    plain = replace(plain, qkv_bias=bias, output_bias=bias)
    without_rope = replace(plain, use_rope=False, temperature=_temperature(config))
    with_rope = replace(plain, is_neox_style=False)
    if config.flag("use_qk_norm", True):
        # The model normalizes after RoPE. Rotation keeps a head's length, so that is the same as
        # normalizing first, but for RoPE's amplitude, which it cancels.
        norm = HeadNorm(config.number("rms_norm_eps", _EPSILON), weighted=False)
        rope_config = replace(plain.rope_config, amplitude=1.0)
        with_rope = replace(with_rope, head_norm=norm, rope_config=rope_config)
    rotates, chunks = _rope_layers(config), _chunks(config)
    chunked = read_layer_types(config, "chunked_attention", rotates)
    return lambda index: replace(
        with_rope if rotates[index] else without_rope,
        attention_window=chunks if chunked[index] else FULL_ATTENTION,
    )


def _rope_layers(config: Config) -> list[bool]:
    layers = read_layer_count(config)
    # Despite its name, it has 1 for a layer with rope.
    if listed := config.counts("no_rope_layers", (), least=0):
        if len(listed) != layers or max(listed) > 1:
            raise config.error("no_rope_layers", f"it must have 0 or 1 for each of {layers} layers")
        return [bool(flag) for flag in listed]
    interval = config.count("no_rope_layer_interval", config.count("nope_layer_interval", 4))
    return [(index + 1) % interval != 0 for index in range(layers)]


def _chunks(config: Config) -> AttentionWindow:
    """Reads the attention chunk size, where null turns it off and absence means the default."""
    if config.values.get("attention_chunk_size", _CHUNK_TOKENS) is None:
        return FULL_ATTENTION
    return AttentionWindow(config.count("attention_chunk_size", _CHUNK_TOKENS), chunked=True)


def _temperature(config: Config) -> Temperature | None:
    field = "attn_temperature_tuning"
    # The first releases wrote a number here.
    numeric = type(config.get(field)) is int
    if not (config.count(field, least=0) if numeric else config.flag(field, True)):
        return None
    return Temperature(config.number("attn_scale", 0.1), config.count("floor_scale", _CHUNK_TOKENS))


def _mlp(config: Config) -> Callable[[int], Mlp | MoE]:
    experts, top_k = read_expert_counts(config, "num_local_experts")
    routing = GateConfig(
        experts=experts, top_k=top_k, score="sigmoid", normalize=False, name="router"
    )
    expert = read_mlp(config)
    moe = MoE(
        routing=routing,
        expert=expert,
        shared=expert,
        shared_name="shared_expert",
        weigh_input=True,
        stackable=True,
    )
    step = config.count("interleave_moe_layer_step", 1)
    usual = tuple(range(step - 1, read_layer_count(config), step))
    sparse = config.counts("moe_layers", usual, least=0)
    return lambda index: moe if index in sparse else read_mlp(config, "intermediate_size_mlp")
