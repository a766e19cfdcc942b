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
from disagg_worker.checkpoint.config import read_config
from disagg_worker.loader.weight_counter import Inventory
from disagg_worker.models.model import build_model
from disagg_worker.models.registry import describe
from tests.support.families import FAMILIES, tiny_config

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# It has no family here, and runs on transformers' code.
OTHER_REAL_MODEL = "distilbert/distilgpt2"
# The same ids as in the real model: 2 ends a turn.
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
SMALL_VOCABULARY = len(SPECIAL_TOKENS) + 256
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Attention outweighs the token's own embedding, so wrong KV changes the next token.
_GAINS = {"embed_tokens": 2, "lm_head": 2, "o_proj": 3} | dict.fromkeys(
    ["q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj"], 1.4
)


@functools.cache
def real_model():
    return fetch(REAL_MODEL, None, weights=True)


@functools.cache
def other_real_model():
    return fetch(OTHER_REAL_MODEL, None, weights=True)


def tiny_model(folder, family="llama", *, seed=0, small_vocabulary=False, **config):
    """Writes a random checkpoint whose tokens depend on the whole context, and gives its folder.

    It has the real model's tokenizer or, with `small_vocabulary`, one token for each byte, which
    needs no download. `config` overrides fields of the text model, such as `dtype="bfloat16"`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if small_vocabulary:
        write_byte_tokenizer(folder)
    else:
        real = fetch(REAL_MODEL, None, weights=False)
        for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
            shutil.copyfile(real / name, folder / name)
    vocab_size = SMALL_VOCABULARY if small_vocabulary else 49152
    whole = tiny_config(family, **{"vocab_size": vocab_size} | config)
    (folder / "config.json").write_text(json.dumps(whole, indent=2))
    inventory = Inventory(stored=_Everything())
    build_model(describe(read_config(folder)), inventory)
    weights = random_weights(inventory, seed)
    if config.get("for_llm_compressor"):
        weights = _with_separate_experts(weights)
    weights |= dict.fromkeys(FAMILIES[family].vision, np.ones(4, np.float32))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def random_weights(inventory, seed):
    """The names and shapes are the worker's. test_families.py holds them to transformers' own."""
    rng = np.random.default_rng(seed)
    weights = {}
    for module, shape in inventory.matrices.items():
        gain = _GAINS.get(module.rpartition(".")[2], 1)
        weights[f"{module}.weight"] = rng.normal(0, gain / shape[1] ** 0.5, shape)
    for name, shape in inventory.stacks.items():
        weights[name] = rng.normal(0, 1 / shape[1] ** 0.5, shape)
    for name, shape in inventory.tensors.items():
        is_norm = name.endswith(".weight")
        weights[name] = rng.uniform(0.7, 1.3, shape) if is_norm else rng.normal(0, 0.2, shape)
        if name.endswith(".A_log"):
            weights[name] = rng.uniform(-6, 0, shape)  # Some states last for hundreds of tokens.
        elif len(shape) == 3:  # A convolution's filters, or [expert, out, in].
            weights[name] = rng.normal(0, 1 / shape[2] ** 0.5, shape)
    return {name: value.astype(np.float32) for name, value in weights.items()}


class _Everything:
    def __contains__(self, name):
        return True


def _with_separate_experts(weights):
    """The same values, as Llama 4's checkpoints from llm-compressor hold them."""
    separate = {}
    for name, value in weights.items():
        if value.ndim < 3:
            separate[name] = value
            continue
        module, _, fused = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        for expert, matrix in enumerate(value):
            for part, rows in zip(parts, np.split(matrix.T, len(parts)), strict=True):
                separate[f"{module}.{expert}.{part}.weight"] = np.ascontiguousarray(rows)
    return separate


def write_byte_tokenizer(folder):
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
