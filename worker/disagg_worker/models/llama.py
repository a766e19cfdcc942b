"""Llama 2 and 3, and the models that share their code, such as SmolLM2 and TinyLlama."""

from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.models import windows
from disagg_worker.models.architecture import Architecture, read_dense


def describe(config: Config) -> Architecture:
    attention_bias = config.flag("attention_bias")
    return replace(
        windows.in_no_layer(config, read_dense(config)),
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        mlp_bias=config.flag("mlp_bias"),
    )
