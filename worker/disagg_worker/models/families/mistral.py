"""Mistral: a dense decoder whose layers all have the sliding window, if there is one."""

from disagg_worker.checkpoint.config import Config
from disagg_worker.layers.attention import read_attention
from disagg_worker.layers.mlp import read_mlp
from disagg_worker.models import windows
from disagg_worker.models.architecture import Architecture, read_decoder

ARCHITECTURES = ("MistralForCausalLM",)

# What transformers takes for a field that is left out.
DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
}


def describe(config: Config) -> Architecture:
    config = config.with_defaults(DEFAULTS)
    attention, mlp = read_attention(config), read_mlp(config)
    return read_decoder(config, windows.in_every_layer(config, attention), lambda index: mlp)
