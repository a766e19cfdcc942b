"""Keyed Gumbel-max sampling as tensor code. It picks what `sampling/gumbel.py` does on the host."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from disagg_worker.core.sequence import GROUP_TOKENS, HOPELESS_LOGIT, NONE
from disagg_worker.ops.interface import SamplingTensors


def sample(logits: Tensor, params: SamplingTensors) -> Tensor:
    """Returns an int32 token for each row, after temperature, top-k and top-p.

    Minus infinity masks a token. A row with nothing else, or with NaN or infinity, gets NONE."""
    drawn = draw(_kept_weights(logits, params), keys_of(params))
    tokens = torch.where(params.temperatures == 0, logits.argmax(1), drawn)
    return torch.where(logits.amax(1).isfinite() & (params.positions >= 0), tokens, NONE).int()


def probabilities(logits: Tensor, params: SamplingTensors) -> Tensor:
    """Returns the distribution that `sample` draws from, at a temperature above 0."""
    weights = _kept_weights(logits, params)
    weights = torch.where(weights < math.exp(HOPELESS_LOGIT + 1), 0, weights)
    return weights / weights.sum(1, keepdim=True)


def keys_of(params: SamplingTensors, *purpose: int) -> Tensor:
    key = torch.zeros_like(params.seeds)
    for part in (params.seeds, params.choices, params.positions):
        key = _splitmix(key, part.long())
    for number in purpose:
        key = _splitmix(key, torch.full_like(key, number))
    return key


def uniform(keys: Tensor) -> Tensor:
    return _shifted(_splitmix(keys, torch.zeros_like(keys)), 11).double() * 2.0**-53


def draw(weights: Tensor, keys: Tensor) -> Tensor:
    """Draws a group of tokens, and then one of its members."""
    rows, vocab = weights.shape
    grouped = pad(weights, (0, -vocab % GROUP_TOKENS)).view(rows, -1, GROUP_TOKENS)
    groups, members = (torch.arange(size, device=weights.device) for size in grouped.shape[1:])
    first = _gumbel_max(grouped.sum(2), keys, vocab + groups) * GROUP_TOKENS
    ids = first[:, None] + members
    return first + _gumbel_max(grouped.flatten(1).gather(1, ids), keys, ids)


def _kept_weights(logits: Tensor, params: SamplingTensors) -> Tensor:
    """Probabilities after temperature, top-k and top-p, scaled so that the best token's is 1."""
    ranked, order = logits.float().sort(dim=1, descending=True, stable=True)
    temperatures = torch.where(params.temperatures == 0, 1, params.temperatures)[:, None]
    weights = ((ranked - ranked[:, :1]) / temperatures).clamp(min=HOPELESS_LOGIT).exp()
    top_k, top_p = params.top_ks[:, None], params.top_ps[:, None]
    ranks = torch.arange(logits.shape[1], device=logits.device)
    weights = torch.where((ranked > -torch.inf) & ((top_k <= 0) | (ranks < top_k)), weights, 0)
    totals = weights.cumsum(1, dtype=torch.float64)
    in_nucleus = (top_p >= 1) | (totals - weights < top_p * totals[:, -1:])
    return torch.zeros_like(weights).scatter_(1, order, torch.where(in_nucleus, weights, 0))


def _gumbel_max(weights: Tensor, keys: Tensor, counters: Tensor) -> Tensor:
    uniforms = (_shifted(_splitmix(keys[:, None], counters), 12).double() + 0.5) * 2.0**-52
    return (weights / -uniforms.log()).argmax(1)


def _splitmix(key: Tensor, counter: Tensor) -> Tensor:
    """SplitMix64 in int64, which wraps around as uint64 does."""
    bits = (counter + 1) * (0x9E3779B97F4A7C15 - (1 << 64)) + key
    bits = (bits ^ _shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - (1 << 64))
    bits = (bits ^ _shifted(bits, 27)) * (0x94D049BB133111EB - (1 << 64))
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Tensor, count: int) -> Tensor:
    """A logical shift to the right."""
    return (bits >> count) & ((1 << 64 - count) - 1)
