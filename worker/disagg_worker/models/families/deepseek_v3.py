"""DeepSeek-V3 and R1, and Kimi K2, K2.5 and K2.6: MLA, and MoE with group-limited routing."""

from collections.abc import Callable
from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.mla import MLA, read_mla
from disagg_worker.layers.mlp import read_mlp
from disagg_worker.layers.moe import GateConfig, MoE, read_expert_counts
from disagg_worker.models.architecture import Architecture, read_decoder

ARCHITECTURES = (
    "DeepseekV3ForCausalLM",
    "KimiK25ForConditionalGeneration",
    # As transformers saves it.
    "Kimi_K25ForConditionalGeneration",
)

# What transformers takes for a field that is left out.
DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}

MAX_MTP_LAYERS = 8
# transformers saves them under "model.".
_KIMI_VISION = ("*vision_tower.*", "*mm_projector.*")


def describe(whole: Config) -> Architecture:
    config = whole.text.with_defaults(DEFAULTS)
    config.choice("model_type", ("deepseek_v3", "kimi_k2"), "deepseek_v3")
    attention = read_mla(config)
    return describe_latent(config, lambda index: attention)


def describe_latent(config: Config, attention: Callable[[int], MLA]) -> Architecture:
    """Describes V3's MLPs, experts and MTP layers around each layer's attention."""
    if config.count("moe_layer_freq", 1) != 1:
        raise config.error("moe_layer_freq", "use a model with experts in every later layer")
    dense, moe = read_mlp(config), read_moe(config)
    dense_layers = config.count("first_k_dense_replace", least=0)
    # transformers 5 saves the second name.
    mtp = "num_nextn_predict_layers" if config.has("num_nextn_predict_layers") else "num_mtp_layers"
    return read_decoder(
        config,
        attention,
        lambda index: dense if index < dense_layers else moe,
        mtp_layers=config.count(mtp, 0, least=0, most=MAX_MTP_LAYERS),
        unused=_KIMI_VISION if config.prefix else (),
    )


def read_moe(config: Config) -> MoE:
    expert = read_mlp(config, "moe_intermediate_size")
    shared = config.count("n_shared_experts", least=0)
    return MoE(
        routing=_routing(config),
        expert=expert,
        shared=replace(expert, width=shared * expert.width) if shared else None,
    )


def _routing(config: Config) -> GateConfig:
    config.choice("scoring_func", ("sigmoid",), "sigmoid")
    config.choice("topk_method", ("noaux_tc",), "noaux_tc")
    experts, top_k = read_expert_counts(config, "n_routed_experts")
    groups = config.count("n_group")
    if experts % groups or experts < 2 * groups:
        raise config.error("n_group", f"it must divide {experts} experts into groups of 2 or more")
    kept_groups = config.count("topk_group", most=groups)
    if kept_groups * experts // groups < top_k:
        raise config.error("topk_group", f"the groups that it keeps must hold {top_k} experts")
    return GateConfig(
        experts=experts,
        top_k=top_k,
        score="sigmoid",
        groups=groups,
        kept_groups=kept_groups,
        normalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor"),
        bias="e_score_correction_bias",
    )
