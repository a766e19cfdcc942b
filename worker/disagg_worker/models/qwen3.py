"""Dense Qwen3: each query and key head is normalized before it is rotated."""

from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.models import windows
from disagg_worker.models.architecture import Architecture, read_dense


def describe(config: Config) -> Architecture:
    bias = config.flag("attention_bias")
    dense = windows.in_chosen_layers(config, read_dense(config, default_head_dim=128))
    return replace(dense, qkv_bias=bias, output_bias=bias, qk_norm=True)
