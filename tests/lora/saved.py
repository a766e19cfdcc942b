"""Adapters that the real peft saves, and what it computes with them."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.model.harness import transformers_model

# Between them, every field that changes what is computed.
KINDS = {
    "plain": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    "stabilized": {
        "r": 5,
        "lora_alpha": 4,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj"],
    },
    "patterned": {
        "r": 4,
        "target_modules": ["k_proj", "o_proj", "up_proj", "down_proj"],
        "rank_pattern": {"^model.layers.1.mlp.up_proj": 16, "up_proj": 2, "o_proj": 1},
        "alpha_pattern": {r"layers\.0\..*_proj": 3, "down_proj": 12},
    },
    "one-layer": {
        "r": 16,
        "target_modules": ["gate_proj", "v_proj"],
        "layers_to_transform": [1],
        "lora_alpha": 64,
    },
}


def save_adapter(model, folder, seed=0, **config):
    torch.manual_seed(seed)
    config = LoraConfig(**{"task_type": "CAUSAL_LM", "init_lora_weights": False} | config)
    get_peft_model(transformers_model(model), config).save_pretrained(folder)
    return folder


def peft_model(model, adapter):
    """With no adapter, it is the base."""
    base = transformers_model(model)
    return (base if adapter is None else PeftModel.from_pretrained(base, adapter)).eval()


@torch.inference_mode()
def greedy_tokens(reference, prompt, count):
    tokens, cache, new = [], None, list(prompt)
    for _ in range(count):
        result = reference(torch.tensor([new]), cache=cache, use_cache=True)
        cache, new = result.past_key_values, [int(result.logits[0, -1].argmax())]
        tokens += new
    return tokens
