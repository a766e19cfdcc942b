"""Qwen2 and Qwen2.5: a dense decoder with a bias on queries, keys and values."""

from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.models import windows
from disagg_worker.models.architecture import Architecture, read_dense


def describe(config: Config) -> Architecture:
    return replace(windows.in_chosen_layers(config, read_dense(config)), qkv_bias=True)
