"""Models for tests: the real SmolLM2, and tiny random ones that the whole system can load.

Tiny models are written with numpy alone, so making one costs no import of torch.
"""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from disagg_api.model_files import fetch

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# The same ids as in the real model: 2 ends a turn.
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
SMALL_VOCABULARY = len(SPECIAL_TOKENS) + 256
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@functools.cache
def real_model():
    return fetch(REAL_MODEL, None, weights=True)


def tiny_model(folder, family="llama", *, seed=0, small_vocabulary=False, **config):
    """Writes a random checkpoint whose tokens depend on the whole context, and gives its folder.

    It has the real model's tokenizer or, with `small_vocabulary`, one token for each byte, which
    needs no download. `config` overrides fields of config.json; `dtype="bfloat16"` is one.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if small_vocabulary:
        _write_byte_tokenizer(folder)
    else:
        real = fetch(REAL_MODEL, None, weights=False)
        for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
            shutil.copyfile(real / name, folder / name)
    config = {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "dtype": "float32",
        "vocab_size": SMALL_VOCABULARY if small_vocabulary else 49152,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32 if family == "qwen3" else 16,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | config
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(_random_weights(config, seed), folder / "model.safetensors", {"format": "pt"})
    return folder


def _random_weights(config, seed):
    """Spelled out here, and not taken from the worker, so that its names and shapes are tested."""
    rng = np.random.default_rng(seed)
    family, hidden, inner = (config[k] for k in ("model_type", "hidden_size", "intermediate_size"))
    head_dim = config["head_dim"]
    queries, keys = (config[f"num_{k}_heads"] * head_dim for k in ("attention", "key_value"))
    weights = {}

    def linear(name, rows, columns, bias=False, gain=1.0):
        weights[f"{name}.weight"] = rng.normal(0, gain / columns**0.5, (rows, columns))
        if bias:
            weights[f"{name}.bias"] = rng.normal(0, 0.3, rows)

    def norm(name, size):
        weights[f"{name}.weight"] = rng.uniform(0.7, 1.3, size)

    # Attention outweighs the token's own embedding, so wrong KV changes the next token.
    linear("model.embed_tokens", config["vocab_size"], hidden, gain=2)
    for index in range(config["num_hidden_layers"]):
        layer, biased = f"model.layers.{index}", config.get("attention_bias")
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            linear(f"{layer}.self_attn.{name}_proj", rows, hidden, biased or family == "qwen2", 1.4)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, biased, gain=3)
        linear(f"{layer}.mlp.gate_proj", inner, hidden, config.get("mlp_bias"))
        linear(f"{layer}.mlp.up_proj", inner, hidden, config.get("mlp_bias"))
        linear(f"{layer}.mlp.down_proj", hidden, inner, config.get("mlp_bias"))
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        if family == "qwen3":
            norm(f"{layer}.self_attn.q_norm", head_dim)
            norm(f"{layer}.self_attn.k_norm", head_dim)
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, gain=2)
    return {name: value.astype(np.float32) for name, value in weights.items()}


def _write_byte_tokenizer(folder):
    symbols = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
