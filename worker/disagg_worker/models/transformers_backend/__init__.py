"""Any other decoder with ordinary attention, on transformers' own model code.

This module imports neither torch nor transformers, and the others in the package import both.
"""

import importlib.util
from dataclasses import dataclass
from typing import Any, NamedTuple

from disagg_worker.checkpoint.config import Config
from disagg_worker.core.kv_layout import FULL_ATTENTION, AttentionWindow, CacheSpec
from disagg_worker.core.topology import Topology
from disagg_worker.models.architecture import Architecture
from disagg_worker.utils.process_setup import import_torch


class AttentionLayer(NamedTuple):
    """One call of attention in the model's forward pass. Each has a cache of its own."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None

    @property
    def head_dim(self) -> int:
        """Keys and values share a cache, so the narrower are padded with zeros."""
        return max(self.key_dim, self.value_dim)


@dataclass(frozen=True, slots=True, kw_only=True)
class TransformersModel(Architecture):
    """What tracing the model has shown. Its `stack` is empty, since the layers are not ours."""

    config: Config
    model_class: Any
    # transformers' reading of `config`.
    pretrained_config: Any
    version: str
    attention_layers: tuple[AttentionLayer, ...]
    parameters: int
    activation_width: int
    notes: tuple[str, ...]

    @property
    def layers(self) -> int:
        return len(self.attention_layers)

    @property
    def token_width(self) -> int:
        return self.activation_width

    def token_width_on(self, topology: Topology) -> int:
        return self.activation_width

    def caches(self, max_positions: int) -> tuple[CacheSpec, ...]:
        return tuple(
            CacheSpec(
                layer=index,
                width=layer.head_dim,
                heads=layer.kv_heads,
                attention_window=AttentionWindow(layer.window) if layer.window else FULL_ATTENTION,
            )
            for index, layer in enumerate(self.attention_layers)
        )


def describe_with_transformers(config: Config, families: str) -> TransformersModel:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise config.error(
            "architectures",
            "to run it on transformers' code, install disagg[worker,transformers]; or use a model "
            f"with one of: {families}",
        )
    import_torch()
    from disagg_worker.models.transformers_backend.trace import trace

    return trace(config)
