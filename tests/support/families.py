"""A tiny config of each family, spelled as the published ones are.

One entry here gets a family `tiny_model` and every comparison in tests/model/test_families.py.
Windows are short, so that a test's prompt passes several. Each entry runs on four ranks.
"""

from typing import NamedTuple


class Family(NamedTuple):
    architecture: str
    config: dict
    # For a model that also sees images: the type of the config that wraps the text model's, and
    # some of the other tensors in its checkpoint.
    wrapper: str | None = None
    vision: tuple[str, ...] = ()


_COMMON = {
    "dtype": "float32",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# On four ranks every cut of columns is a multiple of 32, so these take each quantization.
_WIDE = {"hidden_size": 128, "intermediate_size": 128}
_YARN = {
    "type": "yarn",
    "factor": 40.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 128,
}
_DEEPSEEK = _WIDE | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rope_theta": 10000,
    "rope_scaling": _YARN,
    "max_position_embeddings": 5120,
    "first_k_dense_replace": 1,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 0,
}
_KIMI = _DEEPSEEK | {
    "model_type": "kimi_k2",
    "n_routed_experts": 12,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "rope_theta": 50000.0,
}
# With 16 heads, hardly a token has the score 0, and transformers breaks ties in no set way.
_SPARSE = _DEEPSEEK | {
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 20,
}
_LLAMA4 = _WIDE | {
    "model_type": "llama4_text",
    "num_hidden_layers": 4,
    "head_dim": 32,
    "intermediate_size_mlp": 256,
    "num_local_experts": 4,
    "num_experts_per_tok": 1,
    "attention_chunk_size": 48,
    "floor_scale": 32,
    "rope_theta": 500000.0,
}
_LLAMA4_VISION = ("vision_model.unused", "multi_modal_projector.unused")
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_HYBRID_MOE = (
    _HYBRID
    | _WIDE
    | {
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "num_experts": 4,
        "num_experts_per_tok": 2,
    }
)
_MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    }
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"model_type": "llama", "head_dim": 16}),
    "mistral": Family(
        "MistralForCausalLM", {"model_type": "mistral", "head_dim": 16, "sliding_window": 24}
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "qwen2": Family("Qwen2ForCausalLM", {"model_type": "qwen2", "head_dim": 16}),
    "qwen3": Family("Qwen3ForCausalLM", {"model_type": "qwen3", "head_dim": 32}),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _WIDE
        | {
            "model_type": "qwen3_moe",
            "head_dim": 32,
            "moe_intermediate_size": 128,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "norm_topk_prob": True,
        },
    ),
    "qwen3_next": Family(
        "Qwen3NextForCausalLM",
        _HYBRID_MOE | {"model_type": "qwen3_next", "partial_rotary_factor": 0.25},
    ),
    "qwen3_5": Family(
        "Qwen3_5ForConditionalGeneration",
        _HYBRID | _MROPE | {"model_type": "qwen3_5_text"},
        "qwen3_5",
        ("model.visual.unused",),
    ),
    "qwen3_5_moe": Family(
        "Qwen3_5MoeForConditionalGeneration",
        _HYBRID_MOE | _MROPE | {"model_type": "qwen3_5_moe_text"},
        "qwen3_5_moe",
        ("model.visual.unused",),
    ),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", _DEEPSEEK),
    "deepseek_v32": Family(
        "DeepseekV32ForCausalLM", _SPARSE | {"model_type": "deepseek_v32", "num_hidden_layers": 2}
    ),
    # The second of two pipeline stages begins with a layer that reuses picks.
    "glm_moe_dsa": Family(
        "GlmMoeDsaForCausalLM",
        _SPARSE
        | {
            "model_type": "glm_moe_dsa",
            "indexer_types": ["full", "shared", "full"],
            "rope_scaling": None,
            "qk_nope_head_dim": 48,
            "v_head_dim": 64,
        },
    ),
    "kimi_k2": Family(
        "DeepseekV3ForCausalLM", _KIMI | {"rope_scaling": _YARN | {"beta_fast": 1.0}}
    ),
    "kimi_k25": Family(
        "KimiK25ForConditionalGeneration",
        _KIMI,
        "kimi_k25",
        ("vision_tower.unused", "mm_projector.unused"),
    ),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM",
        _WIDE
        | {
            "model_type": "glm4_moe",
            "head_dim": 32,
            "partial_rotary_factor": 0.5,
            "attention_bias": True,
            "use_qk_norm": True,
            "moe_intermediate_size": 128,
            "n_routed_experts": 8,
            "num_experts_per_tok": 2,
            "routed_scaling_factor": 2.5,
            "num_nextn_predict_layers": 0,
        },
    ),
    "minimax_m2": Family(
        "MiniMaxM2ForCausalLM",
        _WIDE
        | {
            "model_type": "minimax_m2",
            "head_dim": 32,
            "rotary_dim": 8,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        _WIDE
        | {
            "model_type": "gpt_oss",
            "head_dim": 16,
            "sliding_window": 24,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "swiglu_limit": 1.5,
            "rope_theta": 150000,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": False,
                "original_max_position_embeddings": 128,
            },
        },
    ),
    "llama4_scout": Family(
        "Llama4ForConditionalGeneration",
        _LLAMA4 | {"use_qk_norm": True, "no_rope_layers": [], "rope_scaling": LLAMA3_ROPE},
        "llama4",
        _LLAMA4_VISION,
    ),
    "llama4_maverick": Family(
        "Llama4ForConditionalGeneration",
        _LLAMA4 | {"use_qk_norm": False, "interleave_moe_layer_step": 2, "num_local_experts": 8},
        "llama4",
        _LLAMA4_VISION,
    ),
}


def tiny_config(family, **changes):
    architecture, config, wrapper, _ = FAMILIES[family]
    text = _COMMON | config | changes
    if wrapper is None:
        return {"architectures": [architecture]} | text
    repeated = {field: text[field] for field in ("dtype", "tie_word_embeddings")}
    return {"architectures": [architecture], "model_type": wrapper, "text_config": text} | repeated
