"""Llama 2 and 3, and the models that share their code, such as SmolLM2 and TinyLlama."""

from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.attention import read_attention
from disagg_worker.layers.mlp import read_mlp
from disagg_worker.models import windows
from disagg_worker.models.architecture import Architecture, read_decoder

ARCHITECTURES = ("LlamaForCausalLM",)

# What transformers takes for a field that is left out.
DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def describe(config: Config) -> Architecture:
    config = config.with_defaults(DEFAULTS)
    bias = config.flag("attention_bias")
    attention = replace(read_attention(config), qkv_bias=bias, output_bias=bias)
    mlp = replace(read_mlp(config), bias=config.flag("mlp_bias"))
    return read_decoder(config, windows.in_no_layer(config, attention), lambda index: mlp)
