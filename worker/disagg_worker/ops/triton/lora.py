"""LoRA's term in two launches: one multiplies by each row's A, and one adds the product with B.

Rows stay in the batch's order. A tile of them finds its own adapters on the device, and masks the
other rows in each one's product. So a launch depends on the number of rows alone, a CUDA graph
serves any mix of adapters, and a tile that has none reads no weights.
"""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def, no-untyped-call"
# ruff: noqa: N803

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.ops.lora import LoraWeights

_ROWS = tl.constexpr(16)
_RANKS = tl.constexpr(16)
_COLUMNS = tl.constexpr(256)
# A few rows would leave most of a GPU idle, so their inputs are split among programs.
_MAX_SPLITS = 8
_SPLIT_UP_TO_ROWS = 256


def add_lora(x: Tensor, out: Tensor, weights: LoraWeights, adapters: Tensor) -> None:
    slots, parts, max_rank, columns = weights.a.shape
    rows, steps = len(x), triton.cdiv(columns, _COLUMNS.value)
    steps_each = triton.cdiv(steps, _MAX_SPLITS) if rows <= _SPLIT_UP_TO_ROWS else steps
    splits, tiles = triton.cdiv(steps, steps_each), triton.cdiv(rows, _ROWS.value)
    room = triton.cdiv(max_rank, _RANKS.value) * _RANKS.value
    low = x.new_empty((splits, rows, parts, room), dtype=torch.float32)
    sizes = {"PARTS": parts, "MAX_RANK": max_rank, "ROOM": room}
    lora_shrink_kernel[tiles, min(slots, rows, _ROWS.value), parts * splits](
        *(x, weights.a, weights.ranks, weights.scales, adapters, low, rows, steps_each),
        WIDTH=columns,
        **sizes,
    )
    lora_expand_kernel[tiles, triton.cdiv(max(weights.widths), _COLUMNS.value), parts](
        *(low, weights.b, weights.ranks, weights.starts, adapters, out, rows, splits),
        WIDTH=out.shape[1],
        ALIGNMENT=math.gcd(16, *weights.widths),
        **sizes,
    )


@triton.jit
def _slot_below(slots, limit):
    """The highest of the slots under `limit`, or a negative number."""
    return tl.max(tl.where(slots < limit, slots, -1), 0)


@triton.jit(do_not_specialize=["count", "steps"])
def lora_shrink_kernel(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,
    adapters: tl.tensor,
    low: tl.tensor,
    count: tl.tensor,
    steps: tl.tensor,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    ROOM: tl.constexpr,
):
    """A program takes a tile's n-th adapter, one part, and `steps` steps of the columns."""
    rows = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    part, split = tl.program_id(2) % PARTS, tl.program_id(2) // PARTS
    slots = tl.load(adapters + rows, rows < count, other=-1)
    slot = tl.max(slots, 0)
    for _ in range(tl.program_id(1)):
        slot = _slot_below(slots, slot)
    if slot >= 0:
        own, index = (slots == slot)[:, None], slot.to(tl.int64) * PARTS + part
        rank, scale = tl.load(ranks + index), tl.load(scales + index)
        for first in range(0, rank, _RANKS):
            lines = first + tl.arange(0, _RANKS)
            total = tl.zeros([_ROWS, _RANKS], tl.float32)
            for step in range(split * steps, (split + 1) * steps):
                columns = tl.arange(0, _COLUMNS)[None, :] + step * _COLUMNS
                inputs = tl.load(x + rows[:, None] * WIDTH + columns, own & (columns < WIDTH), 0.0)
                places = a + (index * MAX_RANK + lines[:, None]) * WIDTH + columns
                down = tl.load(places, (lines < rank)[:, None] & (columns < WIDTH), 0.0)
                total = tl.dot(inputs.to(down.dtype), down.T, total, input_precision="ieee")
            results = low + ((split * count + rows[:, None]) * PARTS + part) * ROOM + lines[None, :]
            tl.store(results, total * scale, own)


@triton.jit(do_not_specialize=["count", "splits"])
def lora_expand_kernel(
    low: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    starts: tl.tensor,
    adapters: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    ROOM: tl.constexpr,
):
    """A program takes a tile's adapters in turn, for some of one part's outputs."""
    rows, part = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS), tl.program_id(2)
    slots = tl.load(adapters + rows, rows < count, other=-1)
    # The rounding changes nothing, and tells the compiler that it may load whole vectors.
    start = tl.load(starts + part) // ALIGNMENT * ALIGNMENT
    width = tl.load(starts + part + 1) // ALIGNMENT * ALIGNMENT - start
    columns = (tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    own_ranks = tl.load(ranks + slots * PARTS + part, slots >= 0, other=0)
    most = tl.max(own_ranks, 0)
    if (most > 0) & (tl.program_id(1) * _COLUMNS < width):
        total = tl.zeros([_ROWS, _COLUMNS], tl.float32)
        for first in range(0, most, _RANKS):
            lines, reaches = first + tl.arange(0, _RANKS), first < own_ranks
            inputs = tl.zeros([_ROWS, _RANKS], tl.float32)
            for split in range(splits):
                line = ((split * count + rows[:, None]) * PARTS + part) * ROOM
                inputs += tl.load(low + line + lines[None, :], reaches[:, None], 0.0)
            left = tl.where(reaches, slots, -1)
            slot = tl.max(left, 0)
            while slot >= 0:
                rank = tl.load(ranks + slot * PARTS + part)
                places = b + (slot.to(tl.int64) * WIDTH + start) * MAX_RANK + lines[:, None] * width
                up = tl.load(places + columns, (lines < rank)[:, None] & (columns < width), 0.0)
                term = tl.dot(inputs.to(up.dtype), up, input_precision="ieee")
                total += tl.where((left == slot)[:, None], term, 0.0)
                slot = _slot_below(left, slot)
        results = out + rows[:, None] * WIDTH + start + columns
        changes = (own_ranks > 0)[:, None] & (columns < width)
        tl.store(results, tl.load(results, changes).to(tl.float32) + total, changes)
