"""Rotary position embeddings (RoPE), with linear, Llama 3 and YaRN scaling."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from disagg_worker.checkpoint.config import MAX_COUNT, Config

Floats = NDArray[np.float32]

DEFAULT_THETA = 10_000
MAX_HEAD_DIM = 1024
# All 10 million of Llama 4 Scout's at once would pass through 13 GB of each rank's memory.
_POSITIONS_AT_ONCE = 4096


@dataclass(frozen=True, slots=True)
class RopeConfig:
    # Inverse frequencies: radians per position, for each pair of a head's rotated dimensions.
    frequencies: tuple[float, ...]
    max_positions: int
    amplitude: float = 1.0

    def tables(self, positions: int) -> tuple[Floats, Floats]:
        """Returns cos and sin as [position, pair]. Values do not depend on the table's length."""
        frequencies = np.array(self.frequencies, np.float32)
        cos, sin = (np.empty((positions, len(frequencies)), np.float32) for _ in range(2))
        for start in range(0, positions, _POSITIONS_AT_ONCE):
            end = min(start + _POSITIONS_AT_ONCE, positions)
            # The angles are rounded to float32, as they were in training.
            steps = np.arange(start, end).astype(np.float32)
            angles = np.outer(steps, frequencies).astype(np.float64)
            cos[start:end] = np.cos(angles) * self.amplitude
            sin[start:end] = np.sin(angles) * self.amplitude
        return cos, sin


@dataclass(frozen=True, slots=True)
class _Unscaled:
    theta: float
    frequencies: Floats
    max_positions: int
    # The context that the model was first trained on.
    original_positions: int


def read_head_size(config: Config, field: str, default: int | None = None) -> int:
    size = config.count(field, default, most=MAX_HEAD_DIM)
    if size % 2:
        raise config.error(field, f"heads must have an even size, and not {size}")
    return size


def read_rope(
    config: Config,
    head_dim: int,
    default_theta: float = DEFAULT_THETA,
    default_partial_factor: float | None = None,
) -> RopeConfig:
    """Reads transformers 5's `rope_parameters`, or 4's `rope_theta` and `rope_scaling`.

    A family with partial RoPE, which rotates only the start of a head, gives its default factor."""
    scaling = _scaling(config)
    _refuse_other_layouts(config, scaling)
    rotary_dim = _rotary_dim(config, scaling, head_dim, default_partial_factor)
    sources = (scaling, config, config.section("rope_parameters"))
    theta_source = next((source for source in sources if source.has("rope_theta")), config)
    theta = theta_source.number("rope_theta", default_theta)
    if theta <= 1:
        raise theta_source.error("rope_theta", "it must be more than 1")
    periods = (theta ** (np.arange(0, rotary_dim, 2) / rotary_dim)).astype(np.float32)
    limit = config.count("max_position_embeddings")
    original = "original_max_position_embeddings"
    original_positions = config.count(original, scaling.count(original, limit))
    unscaled = _Unscaled(theta, np.reciprocal(periods), limit, original_positions)
    kind = _kind(scaling)
    if kind == "default" and scaling.number("factor", 1) != 1:
        raise scaling.error("factor", "it needs a rope_type that scales, such as linear or yarn")
    rope_config = _KINDS[kind](scaling, unscaled)
    return replace(
        rope_config, max_positions=min(rope_config.max_positions, _plain_positions(config))
    )


def read_mscale(config: Config) -> float:
    """Returns YaRN's mscale, by which MLA multiplies both queries and keys."""
    scaling = _scaling(config)
    if _kind(scaling) == "default" or not scaling.get("mscale_all_dim"):
        return 1.0
    return 1 + _growth(scaling.number("factor")) * scaling.number("mscale_all_dim")


def _plain_positions(config: Config) -> int:
    """Returns the length up to which dual chunk attention equals plain attention."""
    if not config.get("dual_chunk_attention_config"):
        return MAX_COUNT
    chunks = config.section("dual_chunk_attention_config")
    size = chunks.count("chunk_size")
    return min(size, chunks.count("original_max_position_embeddings", size))


def _scaling(config: Config) -> Config:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def _kind(scaling: Config) -> str:
    return scaling.choice("rope_type" if scaling.has("rope_type") else "type", _KINDS, "default")


def _growth(factor: float) -> float:
    return 0.1 * math.log(max(factor, 1))


def _rotary_dim(config: Config, scaling: Config, head_dim: int, default: float | None) -> int:
    field = "partial_rotary_factor"
    if default is None:
        for source in (config, scaling):
            if source.number(field, 1) != 1:
                raise source.error(field, "this family rotates whole heads")
        return head_dim
    config.ignore(field)  # Some configs have it in both places.
    source = scaling if scaling.has(field) else config
    size = int(head_dim * source.number(field, default))
    if size % 2 or not 0 < size <= head_dim:
        raise source.error(field, f"it must select an even number of a head's {head_dim} features")
    return size


def _refuse_other_layouts(config: Config, scaling: Config) -> None:
    if config.flag("rope_interleaved"):
        raise config.error("rope_interleaved", "use a checkpoint in transformers' own layout")
    for field, value in scaling.values.items():
        if isinstance(value, dict) or field == "mrope_section":
            raise scaling.error(field, "use a model with one rotation for all layers and tokens")


def _default(scaling: Config, base: _Unscaled) -> RopeConfig:
    return RopeConfig(tuple(base.frequencies.tolist()), base.max_positions)


def _linear(scaling: Config, base: _Unscaled) -> RopeConfig:
    return RopeConfig(_interpolated(base, scaling.number("factor"), 1.0), base.max_positions)


def _llama3(scaling: Config, base: _Unscaled) -> RopeConfig:
    """Interpolates the frequencies that rotate few times within the original context."""
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    if high < low:
        raise scaling.error("high_freq_factor", "it must be at least low_freq_factor")
    rotations = base.frequencies * base.original_positions / math.tau
    # Llama 4 Scout has equal factors, which make the ramp a step.
    ramp = (high - rotations) / (high - low) if high > low else (rotations < low).astype(np.float32)
    return RopeConfig(_interpolated(base, scaling.number("factor"), ramp), base.max_positions)


def _yarn(scaling: Config, base: _Unscaled) -> RopeConfig:
    """Interpolates with a ramp that is linear in the pair's index, and scales the amplitude."""
    pairs = len(base.frequencies)
    factor = scaling.number("factor", base.max_positions / base.original_positions)

    def correction_dim(rotations: float) -> float:
        return pairs * math.log(base.original_positions / (rotations * math.tau), base.theta)

    first = correction_dim(scaling.number("beta_fast", 32))
    last = correction_dim(scaling.number("beta_slow", 1))
    if scaling.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    ramp = (np.arange(pairs) - first) / (last - first or 0.001)
    # Qwen's instructions add YaRN to a config without raising max_position_embeddings.
    limit = max(base.max_positions, min(int(base.original_positions * factor), MAX_COUNT))
    return RopeConfig(_interpolated(base, factor, ramp), limit, _yarn_amplitude(scaling, factor))


def _yarn_amplitude(scaling: Config, factor: float) -> float:
    growth = _growth(factor)
    amplitude = 1 + growth
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        above, below = scaling.number("mscale"), scaling.number("mscale_all_dim")
        amplitude = (1 + growth * above) / (1 + growth * below)
    return scaling.number("attention_factor", amplitude)


def _interpolated(
    base: _Unscaled, factor: float, ramp: NDArray[np.floating] | float
) -> tuple[float, ...]:
    """Blends each frequency with itself divided by `factor`, weighted by `ramp`."""
    weight = np.clip(ramp, 0, 1)
    return tuple((base.frequencies * (1 - weight + weight / factor)).astype(np.float32).tolist())


_KINDS: dict[str, Callable[[Config, _Unscaled], RopeConfig]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
