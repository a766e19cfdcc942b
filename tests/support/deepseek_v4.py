"""A tiny random DeepSeek-V4 under the names that the real one is published with.

It is written with numpy alone. The window and the ratios are the real ones, so a few hundred
tokens pass every boundary, and the indexer starts to leave rows out after `4 * index_topk`.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
MARKS = ["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>"]
CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "float32",
    "vocab_size": 2 + 256 + len(MARKS),
    "bos_token_id": 0,
    "eos_token_id": 1,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 1,
    "compress_ratios": [0, 4, 128, 4, 0],
    "sliding_window": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 4,
    "o_lora_rank": 32,
    # With fewer heads, scores of exactly 0 would tie, and transformers breaks ties as it likes.
    "index_n_heads": 24,
    "index_head_dim": 16,
    "index_topk": 12,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "moe_intermediate_size": 128,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_hash_layers": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "hidden_act": "silu",
    "swiglu_limit": 1.5,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1024,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 256,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "tie_word_embeddings": False,
}
# Sizes that fill no vector or tile, and the other value of each option.
ODD = {
    "hidden_size": 52,
    "head_dim": 22,
    "qk_rope_head_dim": 6,
    "num_attention_heads": 18,
    "o_groups": 3,
    "index_n_heads": 21,
    "index_head_dim": 10,
    "index_topk": 5,
    "sliding_window": 5,
    "hc_mult": 2,
    "hc_eps": 0.05,
    "hc_sinkhorn_iters": 2,
    "rms_norm_eps": 0.1,
    "num_hidden_layers": 2,
    "compress_ratios": [128, 4, 0],
    "num_hash_layers": 2,
    "rope_scaling": None,
}


def tiny_v4(folder, *, seed=0, mtp=False, **config):
    """Writes it, with a token for each byte, and gives its folder. `config` overrides fields."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | config
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    weights = _RandomWeights(config, seed)
    weights.model()
    if mtp:
        weights.draft_layer()
    save_file(weights.tensors, folder / "model.safetensors", {"format": "pt"})
    _write_tokenizer(folder)
    return folder


class _RandomWeights:
    """Spelled out here, and not taken from the worker, so that its names and shapes are tested."""

    def __init__(self, config, seed):
        self.config, self.rng, self.tensors = config, np.random.default_rng(seed), {}
        self.hidden, self.streams = config["hidden_size"], config["hc_mult"]

    def model(self):
        self.normal("embed.weight", (self.config["vocab_size"], self.hidden), 0.5)
        self.linear("head", self.config["vocab_size"], self.hidden, gain=2)
        self.ending("")
        for index in range(self.config["num_hidden_layers"]):
            self.layer(f"layers.{index}", index)

    def draft_layer(self):
        self.layer("mtp.0", self.config["num_hidden_layers"])
        self.ending("mtp.0.")
        for source in "eh":
            self.norm(f"mtp.0.{source}norm", self.hidden)
            self.linear(f"mtp.0.{source}_proj", self.hidden, self.hidden)

    def ending(self, prefix):
        self.connection(f"{prefix}hc_head", self.streams, scales=1)
        self.norm(f"{prefix}norm", self.hidden)

    def layer(self, name, index):
        for part in ("attn", "ffn"):
            self.connection(f"{name}.hc_{part}", self.streams * (2 + self.streams), scales=3)
            self.norm(f"{name}.{part}_norm", self.hidden)
        self.attention(f"{name}.attn", self.config["compress_ratios"][index])
        self.mixture(f"{name}.ffn", hashed=index < self.config["num_hash_layers"])

    def attention(self, name, ratio):
        c = self.config
        heads, width, rank = c["num_attention_heads"], c["head_dim"], c["q_lora_rank"]
        self.linear(f"{name}.wq_a", rank, self.hidden)
        self.norm(f"{name}.q_norm", rank)
        self.linear(f"{name}.wq_b", heads * width, rank)
        self.linear(f"{name}.wkv", width, self.hidden)
        self.norm(f"{name}.kv_norm", width)
        self.normal(f"{name}.attn_sink", heads, 2)
        inner = c["o_groups"] * c["o_lora_rank"]
        self.linear(f"{name}.wo_a", inner, heads * width // c["o_groups"])
        # Attention outweighs the token's own embedding, so a wrong row changes the next token.
        self.linear(f"{name}.wo_b", self.hidden, inner, gain=4)
        if ratio:
            self.compressor(f"{name}.compressor", ratio, width)
        if ratio == 4:
            self.compressor(f"{name}.indexer.compressor", ratio, c["index_head_dim"])
            self.linear(f"{name}.indexer.wq_b", c["index_n_heads"] * c["index_head_dim"], rank)
            self.linear(f"{name}.indexer.weights_proj", c["index_n_heads"], self.hidden)

    def compressor(self, name, ratio, width):
        values = 2 * width if ratio == 4 else width
        self.linear(f"{name}.wkv", values, self.hidden)
        self.linear(f"{name}.wgate", values, self.hidden)
        self.normal(f"{name}.ape", (ratio, values), 1)
        self.norm(f"{name}.norm", width)

    def mixture(self, name, hashed):
        c = self.config
        experts, width = c["n_routed_experts"], c["moe_intermediate_size"]
        self.linear(f"{name}.gate", experts, self.hidden)
        if hashed:
            order = self.rng.random((c["vocab_size"], experts)).argsort(1)
            self.tensors[f"{name}.gate.tid2eid"] = order[:, : c["num_experts_per_tok"]].copy()
        else:
            self.normal(f"{name}.gate.bias", experts, 0.2)
        for expert in ("shared_experts", *(f"experts.{e}" for e in range(experts))):
            self.linear(f"{name}.{expert}.w1", width, self.hidden)
            self.linear(f"{name}.{expert}.w3", width, self.hidden)
            self.linear(f"{name}.{expert}.w2", self.hidden, width, gain=0.5)

    def connection(self, name, gates, scales):
        width = self.streams * self.hidden
        self.normal(f"{name}_fn", (gates, width), width**-0.5)
        self.normal(f"{name}_base", gates, 0.5)
        self.tensors[f"{name}_scale"] = self.rng.uniform(0.5, 1.5, scales).astype(np.float32)

    def linear(self, name, rows, columns, gain=1.0):
        self.normal(f"{name}.weight", (rows, columns), gain / columns**0.5)

    def norm(self, name, width):
        self.tensors[f"{name}.weight"] = self.rng.uniform(0.7, 1.3, width).astype(np.float32)

    def normal(self, name, shape, deviation):
        self.tensors[name] = self.rng.normal(0, deviation, shape).astype(np.float32)


def _write_tokenizer(folder):
    symbols = [BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS])
    tokenizer.add_tokens(MARKS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
