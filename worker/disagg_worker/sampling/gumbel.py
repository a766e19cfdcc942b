"""Keyed Gumbel-max sampling: a token is a pure function of (seed, choice, position) and the logits.

Each candidate's noise comes from its own counter of SplitMix64. A group of neighbouring ids is
drawn first, and then one of its tokens, so a draw needs only a few hundred random numbers. No
generator carries state, so any device can compute any part of a draw, and a small change in the
logits changes the token only when two candidates were close.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from disagg_worker.core.sequence import (
    GROUP_TOKENS,
    HOPELESS_LOGIT,
    MAX_TEMPERATURE,
    MIN_TEMPERATURE,
    SamplingParams,
)

_MASK = (1 << 64) - 1

Floats = NDArray[np.float32]
Bits = TypeVar("Bits", int, NDArray[np.uint64])


def sample(
    logits: Floats, sampling: SamplingParams, position: int, banned: Sequence[int] = ()
) -> int | None:
    """None if a logit is not finite, or if every token is banned."""
    allowed = without(logits, banned)
    return None if allowed is None else pick(allowed, sampling, position)


def without(logits: Floats, banned: Sequence[int]) -> Floats | None:
    """Minus infinity for the banned tokens. None if a logit was not finite before."""
    if not np.isfinite(logits).all():
        return None
    if banned:
        logits = logits.copy()
        logits[[token for token in banned if 0 <= token < len(logits)]] = -np.inf
    return logits


def pick(logits: Floats, sampling: SamplingParams, position: int) -> int | None:
    """None if every logit is minus infinity. Lower ids win ties."""
    best = int(logits.argmax())
    if logits[best] == -np.inf:
        return None
    if sampling.temperature == 0:
        return best
    return draw(_kept_weights(logits, sampling), key_of(sampling, position))


def probabilities(logits: Floats, sampling: SamplingParams) -> Floats:
    """With which `pick` gives each token, at a temperature above 0."""
    weights = _kept_weights(logits, sampling)
    weights[weights < math.exp(HOPELESS_LOGIT + 1)] = 0
    weights /= weights.sum(dtype=np.float64)
    return weights


def best_tokens(logits: Floats, count: int) -> list[int]:
    """Best first. Lower ids win ties, so the first is the greedy pick."""
    if (count := min(count, len(logits))) <= 1:
        return [int(logits.argmax())] * count
    kept = _top(logits, count)
    return cast(list[int], kept[np.argsort(-logits[kept], kind="stable")].tolist())


def key_of(sampling: SamplingParams, position: int, *purpose: int) -> int:
    """Keys that differ in `purpose` give independent draws. That of `pick` has none."""
    key = 0
    for part in (sampling.seed, sampling.choice, position, *purpose):
        key = _splitmix(key, part)
    return key


def uniform(key: int) -> float:
    """From 0 to just below 1."""
    return (_splitmix(key, 0) >> 11) * 2.0**-53


def draw(weights: Floats, key: int) -> int:
    """Token i runs on counter i, and the groups on the counters after the vocabulary's."""
    groups = np.add.reduceat(weights, np.arange(0, len(weights), GROUP_TOKENS))
    first = _gumbel_max(groups, key, len(weights)) * GROUP_TOKENS
    return first + _gumbel_max(weights[first : first + GROUP_TOKENS], key, first)


def _kept_weights(logits: Floats, sampling: SamplingParams) -> Floats:
    if not 0 < sampling.top_k < len(logits):
        return _weights(logits, sampling)
    kept = _top(logits, sampling.top_k)
    weights = np.zeros_like(logits)
    weights[kept] = _weights(logits[kept], sampling)
    return weights


def _top(logits: Floats, count: int) -> NDArray[np.intp]:
    """The ids of that many best tokens, lowest first."""
    return np.flatnonzero(_largest(logits, np.partition(logits, -count)[-count], count))


def _weights(logits: Floats, sampling: SamplingParams) -> Floats:
    """Probabilities after temperature and top-p, scaled so that the best token's is 1."""
    with np.errstate(over="ignore", under="ignore"):
        weights: Floats = logits - logits.max()
        weights /= np.float32(min(max(sampling.temperature, MIN_TEMPERATURE), MAX_TEMPERATURE))
    np.exp(weights.clip(HOPELESS_LOGIT, 0, out=weights), out=weights)
    if sampling.top_p < 1:
        weights *= _nucleus(weights, sampling.top_p)
    return weights


def _nucleus(weights: Floats, top_p: float) -> NDArray[np.bool_]:
    """Marks the fewest tokens that have `top_p` of the weight."""
    total = float(weights.sum())
    # Even a whole vocabulary of tokens below this floor would fit in the share that is cut off.
    floor = (1 - top_p) * total / len(weights)
    ranked = np.sort(weights.compress(weights >= min(floor, 1)))[::-1]
    short = int(np.searchsorted(ranked.cumsum(dtype=np.float64), top_p * total))
    count = min(short + 1, len(ranked))
    return _largest(weights, ranked[count - 1], count)


def _largest(values: Floats, last: np.float32, count: int) -> NDArray[np.bool_]:
    """Marks the `count` largest values, of which `last` is the least."""
    kept = values >= last
    if surplus := np.count_nonzero(kept) - count:
        kept[np.flatnonzero(values == last)[-surplus:]] = False
    return kept


def _gumbel_max(weights: Floats, key: int, first_counter: int) -> int:
    counters = np.arange(first_counter, first_counter + len(weights), dtype=np.uint64)
    # 52 bits and a half step keep the uniform strictly between 0 and 1.
    uniforms = ((_splitmix(key, counters) >> 12) + 0.5) * 2.0**-52
    return int((weights / -np.log(uniforms)).argmax())


def _splitmix(key: int, counter: Bits) -> Bits:
    """That output of the SplitMix64 generator which starts from `key`."""
    bits: Any = ((counter + 1) * 0x9E3779B97F4A7C15 + key) & _MASK
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & _MASK
    return cast(Bits, bits ^ (bits >> 31))
