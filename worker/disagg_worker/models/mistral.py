"""Mistral: a dense decoder whose layers all have the sliding window, if there is one."""

from disagg_worker.checkpoint.config import Config
from disagg_worker.models import windows
from disagg_worker.models.architecture import Architecture, read_dense


def describe(config: Config) -> Architecture:
    return windows.in_every_layer(config, read_dense(config))
