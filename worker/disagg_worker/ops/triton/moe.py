"""Fused MoE in five launches, with no host sync: top-k routing, a sort by expert, two grouped
GEMMs, and a sum over each token's experts in a fixed order. Rounding or reordering activations
adds a launch before each GEMM, and split-K one after the first.

A pair is a token with one of its experts. The grid is sized for the worst routing, and spare
programs exit at once.
"""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.sequence import NONE
from disagg_worker.ops.interface import BiasedExperts, MoEGate, PackedExperts, PackedWeight
from disagg_worker.ops.quantized import QuantizedWeight, QuantScheme
from disagg_worker.ops.triton import rowwise
from disagg_worker.ops.triton.multiply import (
    DECODE,
    MIDDLE,
    PREFILL,
    operands,
    product,
    room_for_splits,
    tiling_for,
)
from disagg_worker.ops.triton.packing import weight_of
from disagg_worker.ops.triton.quantize import Inputs, inputs_for
from disagg_worker.ops.triton.rowwise import gated

_ROUTE_TILE_VALUES = 512
_SORT_TILE = tl.constexpr(2048)
# The most pairs, for the average expert, that the two smaller tilings take.
_DECODE_PAIRS, _MIDDLE_PAIRS = 12, 64
_GATE_COLUMNS = 512
# Three programs still share an SM. With no limit given, the assembler spills to stay within 96.
_BIASED_REGISTERS = 168
_NONE = tl.constexpr(NONE)
_INFINITY = tl.constexpr(float("inf"))
_NO_ID = tl.constexpr(2**30)


@dataclass(frozen=True, slots=True)
class DeviceRoutes:
    # [token, top_k]. Padding, and a token whose scores are NaN, has NONE for its experts.
    ids: Tensor
    weights: Tensor
    # Of all ranks.
    experts: int


def route(logits: Tensor, gate: MoEGate, batch: InputBatch) -> DeviceRoutes:
    row_count, count = logits.shape
    ids = logits.new_empty((row_count, gate.top_k), dtype=torch.int32)
    weights = logits.new_empty(ids.shape)
    groups, members = map(triton.next_power_of_2, (gate.groups, count // gate.groups))
    rows = max(_ROUTE_TILE_VALUES // (groups * members), 1)
    route_kernel[(triton.cdiv(row_count, rows),)](
        logits,
        gate.bias,
        gate.by_token,
        batch.input_ids,
        batch.logits_indices,
        ids,
        weights,
        float(gate.scale),
        0 if gate.by_token is None else len(gate.by_token),
        len(batch.logits_indices),
        row_count,
        SCORE=gate.score,
        NORMALIZE=gate.normalize,
        EXPERTS=count,
        GROUPS=gate.groups,
        KEPT_GROUPS=gate.kept_groups,
        TOP_K=gate.top_k,
        ROWS=rows,
        GROUP_SLOTS=groups,
        MEMBER_SLOTS=members,
        TOP_K_SLOTS=triton.next_power_of_2(gate.top_k),
        # One warp reduces with shuffles alone.
        num_warps=1,
    )
    return DeviceRoutes(ids, weights, count)


def mix(
    x: Tensor,
    routes: DeviceRoutes,
    experts: PackedExperts,
    *,
    weigh_input: bool,
    limit: float | None,
    add: Tensor | None,
    multiprocessors: int,
    biased: BiasedExperts | None = None,
) -> Tensor:
    pairs, top_k, count = routes.ids.numel(), routes.ids.shape[1], experts.down.count
    here, bound = range(experts.first, experts.first + count), rowwise.as_limit(limit)
    order, counts = routes.ids.new_empty(pairs), routes.ids.new_empty(count)
    sort_kernel[(count,)](routes.ids, order, counts, experts.first, pairs)
    each = pairs / routes.experts
    wanted = DECODE if each <= _DECODE_PAIRS else MIDDLE if each <= _MIDDLE_PAIRS else PREFILL
    # With even routing, about this many of the rank's experts have a pair.
    active = max(round(count * min(each, 1)), 1)

    def multiply(
        inputs: Inputs, sharing: int, matrix: PackedWeight, gains: Tensor | None
    ) -> Tensor:
        """`sharing` pairs in a row have one input."""
        tiling, width = tiling_for(inputs, wanted), matrix.rows
        if inputs.scales is not None and QuantScheme.of(weight_of(matrix)).group:
            # A second accumulator and the gathered scales would not fit in the registers.
            tiling = replace(tiling, rows=min(tiling.rows, MIDDLE.rows))
        tiles = min(pairs, pairs // tiling.rows + count)
        columns = triton.cdiv(width * (2 if matrix.gated else 1), tiling.columns)
        # `down` is wide and shallow, so it needs no split.
        splits = 1
        if matrix.gated and wanted is DECODE:
            splits = tiling.splits(columns * active, matrix.columns, multiprocessors)
        out, partials = x.new_empty((pairs, width)), room_for_splits(x, pairs, splits, 2 * width)
        bias = biased and (biased.gate_up if matrix.gated else biased.down)
        alpha = float(biased.alpha) if biased and matrix.gated else None
        experts_kernel[(columns * tiles, splits)](
            out,
            partials,
            order,
            counts,
            gains,
            bias,
            bound,
            alpha,
            width,
            **operands(inputs, weight_of(matrix), tiling),
            EXPERTS=count,
            EXPERT_SLOTS=triton.next_power_of_2(count),
            PAIRS_PER_INPUT=sharing,
            GATED=matrix.gated,
            maxnreg=_BIASED_REGISTERS if biased and tiling is DECODE else None,
        )
        if splits > 1:
            gate_splits_kernel[(pairs, triton.cdiv(width, _GATE_COLUMNS))](
                partials,
                out,
                routes.ids,
                bound,
                alpha,
                here.start,
                here.stop,
                splits,
                width,
                _GATE_COLUMNS,
            )
        return out

    inward, gains = weight_of(experts.gate_up), routes.weights if weigh_input else None
    if gains is not None and isinstance(inward, QuantizedWeight) and inward.has_8_bit_inputs:
        # The checkpoint's scale is for the weighted input.
        weighted = (x[:, None] * gains[:, :, None]).to(x.dtype).flatten(0, 1)
        inner = multiply(inputs_for(weighted, inward, routes.ids, here), 1, experts.gate_up, None)
    elif QuantScheme.of(inward).reordered:
        inner = multiply(inputs_for(x, inward, routes.ids, here), 1, experts.gate_up, gains)
    else:
        inner = multiply(inputs_for(x, inward), top_k, experts.gate_up, gains)
    outward = inputs_for(inner, weight_of(experts.down), routes.ids, here)
    terms = multiply(outward, 1, experts.down, None).view(len(x), top_k, -1)
    out = x.new_empty((len(x), experts.down.rows)) if add is None else add
    weights = None if weigh_input else routes.weights
    rowwise.add_up(terms, out, add=add, weights=weights, ids=routes.ids, kept_ids=here)
    return out


@triton.jit(do_not_specialize=["vocab", "output_count", "row_count"])
def route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    by_token: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    vocab: tl.tensor,
    output_count: tl.tensor,
    row_count: tl.tensor,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP_SLOTS: tl.constexpr,
    MEMBER_SLOTS: tl.constexpr,
    TOP_K_SLOTS: tl.constexpr,
):
    """Each group of experts is padded to a power of two."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token = tl.load(tokens + rows, rows < row_count, other=_NONE).to(tl.int64)
    real = token >= 0
    if by_token is None:
        # In the last layer the rows are the outputs, and a failed token says nothing of them.
        listed = rows < tl.minimum(output_count, row_count)
        real |= tl.load(outputs + rows, listed, other=_NONE) >= 0
    slots = tl.arange(0, GROUP_SLOTS * MEMBER_SLOTS)[None, :]
    group, member = slots // MEMBER_SLOTS, slots % MEMBER_SLOTS
    expert = group * (EXPERTS // GROUPS) + member
    exists = (group < GROUPS) & (member < EXPERTS // GROUPS)
    values = tl.load(logits + rows * EXPERTS + expert, real & exists, other=0.0)
    scores = _scores(tl.where(exists, values, -_INFINITY), SCORE)
    merits = scores if bias is None else scores + tl.load(bias + expert, exists, other=0.0)
    merits = tl.where(exists & (merits == merits), merits, -_INFINITY)
    if KEPT_GROUPS < GROUPS:
        merits = _in_best_groups(merits, KEPT_GROUPS, GROUP_SLOTS, MEMBER_SLOTS)
    if by_token is not None:
        real &= token < vocab

    places = tl.arange(0, TOP_K_SLOTS)[None, :]
    picks = tl.full([ROWS, TOP_K_SLOTS], _NONE, tl.int32)
    shares = tl.zeros([ROWS, TOP_K_SLOTS], tl.float32)
    for place in range(TOP_K):
        if by_token is None:
            pick = _first_best(merits, expert, 1)
        else:
            pick = tl.load(by_token + token * TOP_K + place, real, other=_NONE)
        picked = exists & (expert == pick)
        merits = tl.where(picked, -_INFINITY, merits)
        share = tl.sum(tl.where(picked, scores, 0.0), 1, keep_dims=True)
        picks = tl.where((places == place) & real & (pick < EXPERTS), pick, picks)
        shares = tl.where(places == place, share, shares)
    if NORMALIZE:
        shares /= tl.sum(shares, 1, keep_dims=True) + 1e-20
    wanted = (rows < row_count) & (places < TOP_K)
    tl.store(ids + rows * TOP_K + places, picks, wanted)
    tl.store(weights + rows * TOP_K + places, shares * scale, wanted)


@triton.jit
def _scores(logits: tl.tensor, SCORE: tl.constexpr):
    if SCORE == "softmax":
        weights = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores = weights / tl.sum(weights, 1, keep_dims=True)
    elif SCORE == "sigmoid":
        scores = 1 / (1 + tl.exp(-logits))
    else:
        # log(1 + small) would lose most of its digits.
        small = tl.exp(-tl.abs(logits))
        rest = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        scores = tl.sqrt(tl.where(logits < 0, 0.0, logits) + rest)
    return scores


@triton.jit
def _in_best_groups(
    merits: tl.tensor, KEPT: tl.constexpr, GROUP_SLOTS: tl.constexpr, MEMBER_SLOTS: tl.constexpr
):
    grouped = tl.reshape(merits, [merits.shape[0], GROUP_SLOTS, MEMBER_SLOTS])
    members = tl.arange(0, MEMBER_SLOTS)[None, None, :]
    others = tl.where(members == _first_best(grouped, members, 2), -_INFINITY, grouped)
    worth = tl.max(grouped, 2)
    if MEMBER_SLOTS > 1:
        worth += tl.max(others, 2)
    groups = tl.arange(0, GROUP_SLOTS)
    ours, theirs = worth[:, :, None], worth[:, None, :]
    ahead = (theirs > ours) | ((theirs == ours) & (groups[None, None, :] < groups[None, :, None]))
    kept = tl.sum(ahead.to(tl.int32), 2, keep_dims=True) < KEPT
    return tl.reshape(tl.where(kept, grouped, -_INFINITY), merits.shape)


@triton.jit
def _first_best(merits: tl.tensor, ids: tl.tensor, AXIS: tl.constexpr):
    best = (merits == tl.max(merits, AXIS, keep_dims=True)) & (merits > -_INFINITY)
    return tl.min(tl.where(best, ids, _NO_ID), AXIS, keep_dims=True)


@triton.jit(do_not_specialize=["first", "pair_count"])
def sort_kernel(
    ids: tl.tensor, order: tl.tensor, counts: tl.tensor, first: tl.tensor, pair_count: tl.tensor
):
    """One program lists one expert's pairs, after those of this rank's earlier experts."""
    expert = first + tl.program_id(0)
    earlier = tl.zeros([_SORT_TILE], tl.int32)
    for start in range(0, pair_count, _SORT_TILE):
        pairs = start + tl.arange(0, _SORT_TILE)
        theirs = tl.load(ids + pairs, pairs < pair_count, other=_NONE)
        earlier += ((theirs >= first) & (theirs < expert)).to(tl.int32)
    listed, count = order + tl.sum(earlier, 0), tl.full([], 0, tl.int32)
    for start in range(0, pair_count, _SORT_TILE):
        pairs = start + tl.arange(0, _SORT_TILE)
        ours = tl.load(ids + pairs, pairs < pair_count, other=_NONE) == expert
        tl.store(listed + count + tl.cumsum(ours.to(tl.int32), 0) - 1, pairs, ours)
        count += tl.sum(ours.to(tl.int32), 0)
    tl.store(counts + tl.program_id(0), count)


@triton.jit
def experts_kernel(
    out: tl.tensor,
    partials: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    width: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    x_scale_stride: tl.tensor,
    weight: tl.tuple,
    depth: tl.tensor,
    code_stride: tl.tensor,
    scale_stride: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_SLOTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    GATED: tl.constexpr,
):
    """Grouped GEMM: a tile of one expert's pairs by a tile of its weight. `out` is [pair, column].

    A gated tile interleaves the gate's and `up`'s columns, so that SwiGLU can be fused. With
    split-K it goes to `partials` instead, which is [pair, split, column, gate or up]."""
    PARTS: tl.constexpr = 2 if GATED else 1  # noqa: N806
    column_tiles = tl.cdiv(width * PARTS, COLUMNS)
    tile, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    slots = tl.arange(0, EXPERT_SLOTS)
    sizes = tl.load(counts + slots, slots < EXPERTS, other=0)
    tiles = tl.cdiv(sizes, ROWS)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    size = tl.load(counts + expert)
    places = (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    listed = order + tl.sum(tl.where(passed, sizes, 0), 0)
    pairs = tl.load(listed + tl.minimum(places, size - 1)).to(tl.int64)

    turns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    part = expert.to(tl.int64) * PARTS + turns % PARTS
    result = product(
        x,
        x_scales,
        x_scale_stride,
        pairs // PAIRS_PER_INPUT,
        weight,
        part * width + tl.minimum(turns // PARTS, width - 1),
        tl.program_id(1),
        tl.num_programs(1),
        depth,
        code_stride,
        scale_stride,
        ELEMENT,
        GROUP,
        SPAN,
        DEPTH,
    )
    if gains is not None:
        result *= tl.load(gains + pairs)[:, None]
    if bias is not None:
        once = (turns < PARTS * width) & (tl.program_id(1) == 0)
        result += tl.load(bias + expert * (PARTS * width) + turns, once, other=0.0)[None, :]
    if GATED:
        if tl.num_programs(1) > 1:
            lines = partials + (pairs * tl.num_programs(1) + tl.program_id(1)) * (2 * width)
            wanted = (places < size)[:, None] & (turns < 2 * width)[None, :]
            tl.store(lines[:, None] + turns[None, :], result, wanted)
            return
        opening, up = tl.split(tl.reshape(result, [ROWS, COLUMNS // 2, 2]))
        result = gated(opening, up, limit, alpha)
    columns = column_tile * (COLUMNS // PARTS) + tl.arange(0, COLUMNS // PARTS)[None, :]
    real = (places < size)[:, None] & (columns < width)
    tl.store(out + pairs[:, None] * width + columns, result, real)


@triton.jit(do_not_specialize=["first_id", "end_id", "splits"])
def gate_splits_kernel(
    partials: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    first_id: tl.tensor,
    end_id: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Adds one pair's splits in a fixed order, and applies SwiGLU."""
    pair = tl.program_id(0).to(tl.int64)
    expert = tl.load(ids + pair)
    if (expert < first_id) | (expert >= end_id):
        return
    turns = tl.program_id(1) * (2 * COLUMNS) + tl.arange(0, 2 * COLUMNS)
    total = tl.zeros([2 * COLUMNS], tl.float32)
    for split in range(splits):
        line = partials + (pair * splits + split) * (2 * WIDTH)
        total += tl.load(line + turns, turns < 2 * WIDTH, other=0.0)
    opening, up = tl.split(tl.reshape(total, [COLUMNS, 2]))
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(out + pair * WIDTH + columns, gated(opening, up, limit, alpha), columns < WIDTH)
