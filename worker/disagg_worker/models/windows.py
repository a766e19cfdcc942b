"""Which layers attend to a sliding window, as each family's config spells it.

Each function takes the attention without one, and gives the attention for a layer's index.
"""

from collections.abc import Callable
from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.core.kv_layout import AttentionWindow
from disagg_worker.layers.attention import Attention
from disagg_worker.models.architecture import read_layer_count

# What transformers takes for a field that is left out.
_DEFAULT_WINDOW = 4096
_DEFAULT_FULL_LAYERS = 28
_FULL, _SLIDING = "full_attention", "sliding_attention"


def in_no_layer(config: Config, attention: Attention) -> Callable[[int], Attention]:
    fix = "sliding-window attention is not part of this architecture, so correct the config"
    if config.flag("use_sliding_window"):
        raise config.error("use_sliding_window", fix)
    return _alike(config, attention, None)


def in_every_layer(
    config: Config, attention: Attention, *, enabled: bool = True
) -> Callable[[int], Attention]:
    return _alike(config, attention, _window(config) if enabled else None)


def in_chosen_layers(config: Config, attention: Attention) -> Callable[[int], Attention]:
    """Reads Qwen's per-layer windows, which apply only if `use_sliding_window` is set."""
    window = _window(config) if config.flag("use_sliding_window") else None
    if window is None:
        return _alike(config, attention, None)
    first = config.count("max_window_layers", _DEFAULT_FULL_LAYERS, least=0)
    usual = [index >= first for index in range(read_layer_count(config))]
    slides = read_layer_types(config, _SLIDING, usual)
    sliding = replace(attention, attention_window=AttentionWindow(window))
    return lambda index: sliding if slides[index] else attention


def read_layer_types(config: Config, kind: str, default: list[bool]) -> list[bool]:
    """Whether each layer is of that kind, and not of full attention."""
    kinds = config.get("layer_types")
    if kinds is None:
        return default
    known = kinds.count(_FULL) + kinds.count(kind) if isinstance(kinds, list) else 0
    if known != len(default) or len(kinds) != len(default):
        raise config.error("layer_types", f"each of {len(default)} must be {_FULL} or {kind}")
    return [found == kind for found in kinds]


def _window(config: Config) -> int | None:
    """Reads `sliding_window`, where null turns it off and absence means the default."""
    if config.values.get("sliding_window", _DEFAULT_WINDOW) is None:
        return None
    return config.count("sliding_window", _DEFAULT_WINDOW)


def _alike(config: Config, attention: Attention, window: int | None) -> Callable[[int], Attention]:
    kind, layers = _SLIDING if window else _FULL, read_layer_count(config)
    if config.has("layer_types") and config.get("layer_types") != [kind] * layers:
        raise config.error("layer_types", f"all {layers} must be {kind} in this config")
    attention = replace(attention, attention_window=AttentionWindow(window))
    return lambda index: attention
