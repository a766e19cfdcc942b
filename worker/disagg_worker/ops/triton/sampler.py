"""Keyed Gumbel-max sampling with top-k and top-p, with no sort.

The first kernel reduces each group of tokens to its maximum and its sum. The second has a program
for each row. A greedy or unfiltered draw needs only those summaries and the winning group. Top-k
and top-p list the few tokens that could be kept, and bisect that list for the last one that is.

A rank is a sort key: a value's bits, then its token's inverted id. So lower ids win ties,
and a filter keeps exactly the ranks at or above some cut.
"""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.core.sequence import GROUP_TOKENS, HOPELESS_LOGIT, NONE
from disagg_worker.ops.interface import SamplingTensors

_GROUP = tl.constexpr(GROUP_TOKENS)
_TILE_GROUPS = tl.constexpr(16)
_TILE = tl.constexpr(_TILE_GROUPS.value * GROUP_TOKENS)
_LIST_TILE = tl.constexpr(2048)
_NONE = tl.constexpr(NONE)
_HOPELESS_LOGIT = tl.constexpr(float(HOPELESS_LOGIT))
_INFINITY = tl.constexpr(float("inf"))
_ID_BITS = tl.constexpr(24)
_LAST_ID = tl.constexpr(2**24 - 1)
_ABOVE_ALL_RANKS = tl.constexpr(2**56)
MAX_VOCAB = 2**20


def sample(logits: Tensor, params: SamplingTensors) -> Tensor:
    rows, vocab = logits.shape
    groups = triton.next_power_of_2(triton.cdiv(vocab, GROUP_TOKENS))
    peaks, sums = (logits.new_empty((rows, groups), dtype=torch.float32) for _ in range(2))
    shortlists = logits.new_empty((rows, 2, vocab), dtype=torch.int32)
    sampled = logits.new_empty(rows, dtype=torch.int32)
    summary_kernel[triton.cdiv(vocab, _TILE.value), rows](
        logits, peaks, sums, params.positions, params.temperatures, VOCAB=vocab, GROUPS=groups
    )
    draw_kernel[(rows,)](
        logits, peaks, sums, *params, shortlists, sampled, VOCAB=vocab, GROUPS=groups, num_warps=16
    )
    return sampled


@triton.jit
def summary_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    positions: tl.tensor,
    temperatures: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """Writes each group's maximum, or infinity if it has a NaN, and its sum of exp(logit - max)."""
    row = tl.program_id(1)
    if tl.load(positions + row) < 0:
        return
    groups = tl.program_id(0) * _TILE_GROUPS + tl.arange(0, _TILE_GROUPS)
    ids = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    logits += row.to(tl.int64) * VOCAB
    values = _logits(logits, ids, VOCAB)
    broken = tl.max(tl.where(values < _INFINITY, 0, 1), 1) > 0
    peak = tl.max(values, 1)
    temperature = tl.load(temperatures + row)
    base = tl.where(peak == -_INFINITY, 0.0, peak)[:, None]
    weights = _weights(values, base, tl.where(temperature == 0, 1.0, temperature))
    real = groups * _GROUP < VOCAB
    tl.store(peaks + row * GROUPS + groups, tl.where(broken, _INFINITY, peak), real)
    tl.store(sums + row * GROUPS + groups, tl.sum(weights, 1), real)


@triton.jit
def draw_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    positions: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    seeds: tl.tensor,
    choices: tl.tensor,
    shortlists: tl.tensor,
    sampled: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    position, temperature = tl.load(positions + row), tl.load(temperatures + row)
    groups, members = tl.arange(0, GROUPS), tl.arange(0, _GROUP)
    real = (groups * _GROUP < VOCAB) & (position >= 0)
    peak = tl.load(peaks + row * GROUPS + groups, real, other=-_INFINITY)
    best = tl.max(peak, 0)

    if tl.abs(best) == _INFINITY:
        token = tl.full([], _NONE, tl.int32)
    elif temperature == 0:
        first = _first_best(peak, groups) * _GROUP
        token = _first_best(_logits(logits, first + members, VOCAB), first + members)
    else:
        key = _splitmix(tl.full([], 0, tl.uint64), tl.load(seeds + row))
        key = _splitmix(key, tl.load(choices + row))
        key = _splitmix(key, position)
        masses = sums + row * GROUPS
        mass = tl.load(masses + groups, real, other=0.0) * _weights(peak, best, temperature)

        top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
        top_k = tl.where((top_k > 0) & (top_k < VOCAB), top_k, 0)
        k_cut, p_cut = tl.full([], 0, tl.int64), tl.full([], 0, tl.int64)
        if (top_k > 0) | (top_p < 1):
            shortlist = shortlists + row.to(tl.int64) * 2 * VOCAB
            k_cut, p_cut = _cuts(
                logits, shortlist, peak, tl.sum(mass, 0), temperature, top_k, top_p, VOCAB
            )
            _weigh_kept(logits, masses, best, temperature, k_cut, p_cut, VOCAB)
            mass = tl.load(masses + groups, real, other=0.0)

        ids = (_gumbel_max(mass, key, VOCAB + groups) - VOCAB) * _GROUP + members
        weights = _kept(_logits(logits, ids, VOCAB), ids, best, temperature, k_cut, p_cut)
        token = _gumbel_max(weights, key, ids)
    tl.store(sampled + row, token)


@triton.jit
def _cuts(
    logits: tl.tensor,
    shortlist: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    VOCAB: tl.constexpr,
):
    """The least rank of logit that top-k keeps, and the least rank of weight that top-p keeps."""
    best = tl.max(peak, 0)
    least_logit, least_weight = tl.full([], -_INFINITY, tl.float32), tl.full([], 0, tl.float32)
    if top_k > 0:
        least_logit = _floor_of_top(peak, top_k)
    else:
        # Even a whole vocabulary of tokens below this would fit in the share that is cut off.
        least_weight = tl.minimum((1 - top_p).to(tl.float32) * mass / VOCAB, 1.0)

    count = tl.full([], 0, tl.int32)
    for start in range(0, VOCAB, _TILE):
        ids = start + tl.arange(0, _TILE)
        values = _logits(logits, ids, VOCAB)
        heavy = _weights(values, best, temperature) >= least_weight
        count = _append(shortlist, count, ids, (ids < VOCAB) & (values >= least_logit) & heavy)
    tl.debug_barrier()  # Threads go on to read what others listed.

    k_cut, p_cut = tl.full([], 0, tl.int64), tl.full([], 0, tl.int64)
    row, total = (logits, shortlist + VOCAB, best, temperature), mass.to(tl.float64)
    if top_k > 0:
        wanted = top_k.to(tl.float64)
        k_cut = _bisect(row, shortlist, count, k_cut, least_logit, best, wanted, BY_WEIGHT=False)
        if top_p < 1:
            total = _survey(row, shortlist, count, k_cut, 0, 0, _ABOVE_ALL_RANKS, BY_WEIGHT=True)[0]
    if top_p < 1:
        one, wanted = tl.full([], 1, tl.float32), top_p * total
        p_cut = _bisect(row, shortlist, count, k_cut, least_weight, one, wanted, BY_WEIGHT=True)
    return k_cut, p_cut


@triton.jit
def _floor_of_top(peak: tl.tensor, count: tl.tensor):
    """A lower bound on the `count`-th largest logit, from the top 16 bits of group maxima."""
    bits = _ordered_bits(peak)
    floor = tl.full([], 0, tl.int64)
    for bit in range(31, 15, -1):
        raised = floor | (tl.full([], 1, tl.int64) << bit)
        floor = tl.where(tl.sum((bits >= raised).to(tl.int32), 0) >= count, raised, floor)
    return tl.where(floor == 0, -_INFINITY, tl.min(tl.where(bits >= floor, peak, _INFINITY), 0))


@triton.jit
def _bisect(
    row: tl.tuple,
    listed: tl.tensor,
    count: tl.tensor,
    k_cut: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
    wanted: tl.tensor,
    BY_WEIGHT: tl.constexpr,
):
    """The greatest rank such that the listed tokens from it upward measure `wanted` or more.

    A bound moves on to a rank that a token has, so empty ranges cost no rounds. And the list
    shrinks to the tokens between the bounds, so a long one is not read many times."""
    low, high = _ranks(least, _LAST_ID), _ranks(most, 0)
    while low < high:
        pivot = (low + high + 1) >> 1
        measure, above, below, count = _survey(
            row, listed, count, k_cut, low, pivot, high, BY_WEIGHT
        )
        listed = row[1]
        if (measure >= wanted) & (above < _ABOVE_ALL_RANKS):
            low = above
        else:
            high, wanted = below, wanted - measure
    return low


@triton.jit
def _survey(
    row: tl.tuple,
    listed: tl.tensor,
    count: tl.tensor,
    k_cut: tl.tensor,
    low: tl.tensor,
    pivot: tl.tensor,
    high: tl.tensor,
    BY_WEIGHT: tl.constexpr,
):
    """Copies the listed tokens that pass `k_cut` and rank in [low, high] to the row's second list.

    Gives the weight or number of those at or above `pivot`, their least rank, the greatest rank
    of the others, and how many were copied."""
    logits, narrowed, best, temperature = row
    measure = tl.zeros([_LIST_TILE], tl.float64)
    above = tl.full([_LIST_TILE], _ABOVE_ALL_RANKS, tl.int64)
    below = tl.zeros([_LIST_TILE], tl.int64)
    copied = tl.full([], 0, tl.int32)
    for start in range(0, count, _LIST_TILE):
        places = start + tl.arange(0, _LIST_TILE)
        ids = tl.load(listed + places, places < count, other=0)
        values = tl.load(logits + ids).to(tl.float32)
        ranks, amounts = _ranks(values, ids), tl.full([_LIST_TILE], 1, tl.float32)
        inside = (places < count) & (ranks >= k_cut)
        if BY_WEIGHT:
            amounts = _weights(values, best, temperature)
            ranks = _ranks(amounts, ids)
        inside &= (ranks >= low) & (ranks <= high)
        measure += tl.where(inside & (ranks >= pivot), amounts, 0.0).to(tl.float64)
        above = tl.where(inside & (ranks >= pivot), tl.minimum(above, ranks), above)
        below = tl.where(inside & (ranks < pivot), tl.maximum(below, ranks), below)
        tl.debug_barrier()  # The two lists may be one, so every thread reads before any writes.
        copied = _append(narrowed, copied, ids, inside)
    tl.debug_barrier()
    return tl.sum(measure, 0), tl.min(above, 0), tl.max(below, 0), copied


@triton.jit
def _append(listed: tl.tensor, count: tl.tensor, ids: tl.tensor, selected: tl.tensor):
    ones = selected.to(tl.int32)
    tl.store(listed + count + tl.cumsum(ones, 0) - 1, ids, selected)
    return count + tl.sum(ones, 0)


@triton.jit
def _weigh_kept(
    logits: tl.tensor,
    masses: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    k_cut: tl.tensor,
    p_cut: tl.tensor,
    VOCAB: tl.constexpr,
):
    """Writes each group's weight after the filters."""
    for start in range(0, VOCAB, _TILE):
        groups = start // _GROUP + tl.arange(0, _TILE_GROUPS)
        ids = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
        weights = _kept(_logits(logits, ids, VOCAB), ids, best, temperature, k_cut, p_cut)
        tl.store(masses + groups, tl.sum(weights, 1), groups * _GROUP < VOCAB)
    tl.debug_barrier()  # Threads go on to read what others wrote.


@triton.jit
def _kept(
    values: tl.tensor,
    ids: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    k_cut: tl.tensor,
    p_cut: tl.tensor,
):
    weights = _weights(values, best, temperature)
    return tl.where((_ranks(values, ids) >= k_cut) & (_ranks(weights, ids) >= p_cut), weights, 0.0)


@triton.jit
def _logits(logits: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr):
    return tl.load(logits + ids, ids < VOCAB, other=-_INFINITY).to(tl.float32)


@triton.jit
def _weights(values: tl.tensor, best: tl.tensor, temperature: tl.tensor):
    """Unnormalized probabilities. A masked token, or one past the vocabulary, gets 0."""
    scaled = tl.maximum((values - best) / temperature, _HOPELESS_LOGIT)
    return tl.where(values == -_INFINITY, 0.0, tl.exp(scaled))


@triton.jit
def _ordered_bits(values: tl.tensor):
    """Integers below 2**32 in the order of the floats. Both zeros give the same one."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) + 2147483648


@triton.jit
def _ranks(values: tl.tensor, ids: tl.tensor):
    return (_ordered_bits(values) << _ID_BITS) | (_LAST_ID - ids)


@triton.jit
def _first_best(values: tl.tensor, ids: tl.tensor):
    return tl.min(tl.where(values == tl.max(values, 0), ids, _LAST_ID), 0)


@triton.jit
def _gumbel_max(weights: tl.tensor, key: tl.tensor, counters: tl.tensor):
    """The winner's counter."""
    uniform = ((_splitmix(key, counters) >> 12).to(tl.float64) + 0.5) / 4503599627370496
    return _first_best(weights.to(tl.float64) / -tl.log(uniform), counters)


@triton.jit
def _splitmix(key: tl.tensor, counter: tl.tensor):
    bits = (counter.to(tl.int64).to(tl.uint64, bitcast=True) + 1) * 0x9E3779B97F4A7C15 + key
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)
