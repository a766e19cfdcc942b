"""Tiny random checkpoints of any causal language model in transformers, saved by transformers."""

import torch
import transformers

from tests.support.models import SMALL_VOCABULARY, write_byte_tokenizer

WINDOW = 24
# Each config takes those that it has a field for.
_TINY = {
    "vocab_size": SMALL_VOCABULARY,
    "vocab_size_per_layer_input": SMALL_VOCABULARY,
    "max_position_embeddings": 256,
    "original_max_position_embeddings": 256,
    "sliding_window": WINDOW,
    "is_decoder": True,
    **dict.fromkeys(["hidden_size", "word_embed_proj_dim", "embedding_size"], 64),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "decoder_layers", "encoder_layers"], 4),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank", "kv_channels"], 16),
    **dict.fromkeys(["qk_nope_head_dim", "global_head_dim", "hidden_size_per_layer_input"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "rotary_dim"], 8),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "n_shared_experts"], 1),
    **dict.fromkeys(["pad_token_id", "num_kv_shared_layers"], 0),
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MOST_PARAMETERS = 20_000_000


def tiny_config(config_class, **changes):
    fields = config_class.__dataclass_fields__
    renamed = {config_class.attribute_map.get(name, name): value for name, value in _TINY.items()}
    values = {name: value for name, value in (renamed | _TINY).items() if name in fields}
    if "kv_lora_rank" in values:  # Latent attention has a key for each head.
        if "head_dim" in values:
            values["head_dim"] = values["qk_rope_head_dim"]
        values["num_key_value_heads"] = 4
    for name in config_class.sub_configs:
        if default := getattr(config_class(), name):
            own = changes if name == "text_config" else {}
            values[name] = tiny_config(type(default), **own).to_dict()
    return config_class(**values | ({} if "text_config" in values else changes))


def tiny_transformers_model(folder, model_type, **changes):
    """Saves a model whose tokens depend on the whole context, and gives it as transformers loads
    it, with eager attention."""
    config = tiny_config(transformers.CONFIG_MAPPING[model_type], **changes)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        if (count := model_class(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = model_class(config)
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    write_byte_tokenizer(folder)
    return model_class.from_pretrained(folder, attn_implementation="eager")


@torch.no_grad()
def logits_after(model, tokens, ends):
    return model(torch.tensor([tokens]), use_cache=False).logits[0, torch.tensor(ends) - 1].numpy()


def greedy_tokens(model, prompt, count):
    ids = torch.tensor([prompt])
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, -count:].tolist()
