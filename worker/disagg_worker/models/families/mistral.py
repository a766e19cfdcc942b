"""Mistral: a dense decoder whose layers all have the sliding window, if there is one."""

from disagg_worker.checkpoint.config import Config
from disagg_worker.models import windows
from disagg_worker.models.architecture import Architecture, read_decoder
from disagg_worker.models.attention import read_attention
from disagg_worker.models.mlp import read_mlp

ARCHITECTURES = ("MistralForCausalLM",)


def describe(config: Config) -> Architecture:
    attention, mlp = read_attention(config), read_mlp(config)
    return read_decoder(config, windows.in_every_layer(config, attention), lambda index: mlp)
