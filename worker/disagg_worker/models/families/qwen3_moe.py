"""Qwen3-MoE: Qwen3's attention, and MoE with softmax top-k routing."""

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.mlp import Mlp, read_mlp
from disagg_worker.layers.moe import GateConfig, MoE, read_expert_counts
from disagg_worker.models import windows
from disagg_worker.models.architecture import Architecture, read_decoder
from disagg_worker.models.families.qwen3 import read_normed_attention

ARCHITECTURES = ("Qwen3MoeForCausalLM",)

# What transformers takes for a field that is left out.
DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def describe(config: Config) -> Architecture:
    config = config.with_defaults(DEFAULTS)
    # transformers 5 saves the second name.
    field = "num_local_experts" if config.has("num_local_experts") else "num_experts"
    experts, top_k = read_expert_counts(config, field)
    normalize = config.flag("norm_topk_prob")
    moe = MoE(
        routing=GateConfig(experts=experts, top_k=top_k, score="softmax", normalize=normalize),
        expert=read_mlp(config, "moe_intermediate_size"),
    )
    step = config.count("decoder_sparse_step", 1)
    dense_layers = config.counts("mlp_only_layers", (), least=0)

    def mlp(index: int) -> Mlp | MoE:
        return read_mlp(config) if index in dense_layers or (index + 1) % step else moe

    attention, slides = read_normed_attention(config), config.flag("use_sliding_window")
    return read_decoder(config, windows.in_every_layer(config, attention, enabled=slides), mlp)
