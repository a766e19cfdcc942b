"""GLM-4.5 to 4.7: GQA with partial RoPE, and DeepSeek-V3's MoE and MTP."""

from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.attention import HeadNorm, read_attention
from disagg_worker.layers.mlp import read_mlp
from disagg_worker.models.architecture import Architecture, read_decoder
from disagg_worker.models.families.deepseek_v3 import MAX_MTP_LAYERS, read_moe

ARCHITECTURES = ("Glm4MoeForCausalLM",)

# What transformers takes for a field that is left out.
DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}


def describe(config: Config) -> Architecture:
    config = config.with_defaults(DEFAULTS)
    attention = replace(
        read_attention(config, default_partial_factor=0.5),
        qkv_bias=config.flag("attention_bias"),
        head_norm=HeadNorm(config.number("rms_norm_eps")) if config.flag("use_qk_norm") else None,
    )
    dense, moe = read_mlp(config), read_moe(config)
    dense_layers = config.count("first_k_dense_replace", least=0)
    # transformers 5 saves the second name.
    mtp = "num_nextn_predict_layers" if config.has("num_nextn_predict_layers") else "num_mtp_layers"
    return read_decoder(
        config,
        lambda index: attention,
        lambda index: dense if index < dense_layers else moe,
        mtp_layers=config.count(mtp, 0, least=0, most=MAX_MTP_LAYERS),
    )
