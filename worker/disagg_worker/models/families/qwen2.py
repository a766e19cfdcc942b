"""Qwen2 and Qwen2.5: a dense decoder with a bias on queries, keys and values."""

from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.attention import read_attention
from disagg_worker.layers.mlp import read_mlp
from disagg_worker.models import windows
from disagg_worker.models.architecture import Architecture, read_decoder

ARCHITECTURES = ("Qwen2ForCausalLM",)

# What transformers takes for a field that is left out.
DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
}


def describe(config: Config) -> Architecture:
    config = config.with_defaults(DEFAULTS)
    attention, mlp = replace(read_attention(config), qkv_bias=True), read_mlp(config)
    return read_decoder(config, windows.in_chosen_layers(config, attention), lambda index: mlp)
