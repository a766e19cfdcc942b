"""Mixtral: Mistral with a mixture of experts in every layer."""

from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.attention import read_attention
from disagg_worker.layers.mlp import read_mlp
from disagg_worker.layers.moe import GateConfig, MoE, read_expert_counts
from disagg_worker.models import windows
from disagg_worker.models.architecture import Architecture, read_decoder
from disagg_worker.models.families import mistral

ARCHITECTURES = ("MixtralForCausalLM",)
DEFAULTS = mistral.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}


def describe(config: Config) -> Architecture:
    config = config.with_defaults(DEFAULTS)
    attention = read_attention(config, default_theta=1e6)
    experts, top_k = read_expert_counts(config, "num_local_experts")
    moe = MoE(
        routing=GateConfig(experts=experts, top_k=top_k, score="softmax"),
        expert=replace(read_mlp(config), names=("w1", "w3", "w2")),
    )
    return read_decoder(
        config,
        windows.in_every_layer(config, attention, enabled=config.has("sliding_window")),
        lambda index: moe,
        default_epsilon=1e-5,
        mlp_name="block_sparse_moe",
    )
