"""MiniMax-M2 to M2.7: GQA with partial RoPE and QK-norm across heads, and sigmoid routing."""

from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.attention import HeadNorm, read_attention
from disagg_worker.layers.mlp import read_mlp
from disagg_worker.layers.moe import GateConfig, MoE, read_expert_counts
from disagg_worker.models import windows
from disagg_worker.models.architecture import Architecture, read_decoder

ARCHITECTURES = ("MiniMaxM2ForCausalLM",)

# What transformers takes for a field that is left out.
DEFAULTS = {
    "vocab_size": 200064,
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 196608,
    "rms_norm_eps": 1e-6,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}
# The published configs have these, and transformers has no code for any other value.
_FIXED = {
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "shared_intermediate_size": 0,
    "use_qk_norm": True,
    "use_routing_bias": True,
}


def describe(config: Config) -> Architecture:
    config = config.with_defaults(DEFAULTS)
    for field, value in _FIXED.items():
        if config.get(field, value) != value:
            raise config.error(field, f"use a model in which it is {value}")
    if set(config.counts("attn_type_list", ())) - {1}:
        raise config.error("attn_type_list", "use a model with full attention in every layer")
    # Neither transformers nor we have code for its MTP layers.
    config.ignore("use_mtp", "num_mtp_modules", "mtp_transformer_layers")
    head_dim = config.count("head_dim")
    rotated = config.count("rotary_dim", head_dim, most=head_dim) / head_dim
    attention = replace(
        read_attention(config, default_theta=5e6, default_partial_factor=rotated),
        head_norm=HeadNorm(config.number("rms_norm_eps"), across_heads=True),
    )
    experts, top_k = read_expert_counts(config, "num_local_experts")
    bias = "e_score_correction_bias"
    moe = MoE(
        routing=GateConfig(
            experts=experts, top_k=top_k, score="sigmoid", bias=bias, bias_in_moe=True
        ),
        expert=replace(read_mlp(config), names=("w1", "w3", "w2")),
    )
    model = read_decoder(
        config, windows.in_no_layer(config, attention), lambda _: moe, mlp_name="block_sparse_moe"
    )
    return replace(model, default_dtype="bfloat16")
