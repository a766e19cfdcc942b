"""Which layers attend to a sliding window, as each family's config spells it."""

from dataclasses import replace

from disagg_worker.checkpoint.config import Config
from disagg_worker.models.architecture import Architecture

# What transformers takes for a field that is left out.
_DEFAULT_WINDOW = 4096
_DEFAULT_FULL_LAYERS = 28
_FULL, _SLIDING = "full_attention", "sliding_attention"


def in_no_layer(config: Config, model: Architecture) -> Architecture:
    fix = "sliding-window attention is not part of this architecture, so correct the config"
    if config.flag("use_sliding_window"):
        raise config.error("use_sliding_window", fix)
    _require_all(config, model, _FULL)
    return model


def in_every_layer(config: Config, model: Architecture) -> Architecture:
    window = _window(config)
    _require_all(config, model, _SLIDING if window else _FULL)
    if window is None:
        return model
    return replace(model, window=window, windowed_layers=tuple(range(model.layers)))


def in_chosen_layers(config: Config, model: Architecture) -> Architecture:
    """A `sliding_window` alone is idle: most Qwen configs have one, and no layer that uses it."""
    window = _window(config) if config.flag("use_sliding_window") else None
    if window is None:
        _require_all(config, model, _FULL)
        return model
    kinds = config.get("layer_types")
    if kinds is None:
        first = config.count("max_window_layers", _DEFAULT_FULL_LAYERS, least=0)
        kinds = [_FULL if index < first else _SLIDING for index in range(model.layers)]
    known = kinds.count(_FULL) + kinds.count(_SLIDING) if isinstance(kinds, list) else 0
    if known != model.layers or len(kinds) != model.layers:
        raise config.error("layer_types", f"each of {model.layers} must be {_FULL} or {_SLIDING}")
    chosen = tuple(index for index, kind in enumerate(kinds) if kind == _SLIDING)
    return replace(model, window=window, windowed_layers=chosen) if chosen else model


def _window(config: Config) -> int | None:
    """Here null is not the same as absent: it turns the window off."""
    if config.values.get("sliding_window", _DEFAULT_WINDOW) is None:
        return None
    return config.count("sliding_window", _DEFAULT_WINDOW)


def _require_all(config: Config, model: Architecture, kind: str) -> None:
    if config.has("layer_types") and config.get("layer_types") != [kind] * model.layers:
        raise config.error("layer_types", f"all {model.layers} must be {kind} in this config")
