"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases."""

from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.core.kv_layout import AttentionWindow
from disagg_worker.layers.attention import read_attention
from disagg_worker.layers.mlp import read_mlp
from disagg_worker.layers.moe import GateConfig, MoE, read_expert_counts
from disagg_worker.models.architecture import Architecture, read_decoder, read_layer_count
from disagg_worker.models.windows import read_layer_types

ARCHITECTURES = ("GptOssForCausalLM",)

# What transformers takes for a field that is left out.
DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


def describe(config: Config) -> Architecture:
    config = config.with_defaults(DEFAULTS)
    # The names in OpenAI's own code, for what other fields say too.
    config.ignore("experts_per_token", "initial_context_length")
    bias = config.flag("attention_bias", True)
    full = replace(
        read_attention(config, default_theta=150_000),
        qkv_bias=bias,
        output_bias=bias,
        has_sinks=True,
    )
    sliding = replace(full, attention_window=AttentionWindow(config.count("sliding_window")))
    usual = [index % 2 == 0 for index in range(read_layer_count(config))]
    slides = read_layer_types(config, "sliding_attention", usual)
    experts, top_k = read_expert_counts(config, "num_local_experts")
    moe = MoE(
        routing=GateConfig(
            experts=experts, top_k=top_k, score="softmax", name="router", logit_bias=True
        ),
        expert=replace(read_mlp(config), limit=config.number("swiglu_limit", 7.0)),
        swiglu_alpha=config.number("swiglu_alpha", 1.702),
    )
    model = read_decoder(
        config,
        lambda index: sliding if slides[index] else full,
        lambda index: moe,
        default_epsilon=1e-5,
    )
    return replace(model, default_dtype="bfloat16")
