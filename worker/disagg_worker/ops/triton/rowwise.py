"""Embedding, gather, RMSNorm, SwiGLU and sums. Each computes in float32 and rounds once."""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803

import math

import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.ops.interface import Norm

# Sixteen values for each thread of four warps. Narrow rows share a tile.
_TILE_VALUES = 2048


def embed(table: Tensor, tokens: Tensor, first: int) -> Tensor:
    out = table.new_empty((len(tokens), table.shape[1]))
    grid, tile = _tiles(out)
    embed_kernel[grid](table, out, tokens, first, len(table), len(out), **tile)
    return out


def select_rows(x: Tensor, rows: Tensor) -> Tensor:
    """An index outside `x` gives zeros."""
    out = x.new_empty((len(rows), x.shape[1]))
    grid, tile = _tiles(out)
    select_kernel[grid](x, out, rows, len(x), len(out), **tile)
    return out


def rms_norm(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    """With a residual, it adds `x` to that in place and normalizes the sum."""
    assert x.stride(1) == 1
    out = x.new_empty(x.shape)
    columns = triton.next_power_of_2(x.shape[1])
    grid, tile = _tiles(out, columns)
    warps = min(max(4 * columns // _TILE_VALUES, 4), 16)
    norm_kernel[grid](
        x,
        x.stride(0),
        residual,
        norm.weight,
        out,
        float(norm.epsilon),
        len(out),
        **tile,
        num_warps=warps,
    )
    return out


def gate(gate_up: Tensor, limit: float | None) -> Tensor:
    """SwiGLU, of rows of [gate | up]."""
    out = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
    grid, tile = _tiles(out)
    gate_kernel[grid](gate_up, out, as_limit(limit), len(out), **tile)
    return out


def gated_head_norm(x: Tensor, gates: Tensor, norm: Norm) -> Tensor:
    out, size = x.new_empty(x.shape), len(norm.weight)
    heads = out.view(-1, size)
    grid, tile = _tiles(heads)
    head_norm_kernel[grid](
        *(x, gates, gates.stride(0), norm.weight, out, float(norm.epsilon), len(heads)),
        HEADS=x.shape[1] // size,
        **tile,
    )
    return out


def sigmoid_gate(x: Tensor, gates: Tensor, add: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    grid, tile = _tiles(out)
    sigmoid_gate_kernel[grid](x, gates, add, out, len(out), GATES=gates.shape[1], **tile)
    return out


def as_limit(limit: float | None) -> float:
    return math.inf if limit is None else float(limit)


def add_up(
    terms: Tensor,
    out: Tensor,
    *,
    add: Tensor | None,
    weights: Tensor | None = None,
    ids: Tensor | None = None,
    kept_ids: range = range(0),
) -> None:
    """Sums [row, term, feature] over its terms in a fixed order, so it is deterministic.

    `weights` and `ids` are [row, term]. A term whose id is not kept is not even read."""
    grid, tile = _tiles(out)
    sum_kernel[grid](
        terms,
        weights,
        ids,
        add,
        out,
        kept_ids.start,
        kept_ids.stop,
        terms.shape[1],
        len(out),
        **tile,
    )


def _tiles(out: Tensor, most_columns: int = _TILE_VALUES) -> tuple[tuple[int, int], dict[str, int]]:
    row_count, width = out.shape
    columns = min(triton.next_power_of_2(width), most_columns)
    rows = max(_TILE_VALUES // columns, 1)
    grid = (triton.cdiv(row_count, rows), triton.cdiv(width, columns))
    return grid, {"WIDTH": width, "ROWS": rows, "COLUMNS": columns}


@triton.jit
def _tile(row_count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < row_count) & (columns < WIDTH)


@triton.jit
def gated(opening: tl.tensor, up: tl.tensor, limit: tl.tensor, alpha: tl.tensor = None):
    """With `alpha`, it is the SwiGLU of `BiasedExperts`."""
    # Unlike a minimum, these keep NaN.
    opening = tl.where(opening > limit, limit, opening)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if alpha is None:
        result = opening / (1 + tl.exp(-opening)) * up
    else:
        result = opening / (1 + tl.exp(-alpha * opening)) * (up + 1)
    return result


@triton.jit(do_not_specialize=["first", "vocab", "row_count"])
def embed_kernel(
    table: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    vocab: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, real = _tile(row_count, WIDTH, ROWS, COLUMNS)
    token = tl.load(tokens + rows, rows < row_count, other=-1).to(tl.int64) - first
    here = (token >= 0) & (token < vocab)
    values = tl.load(table + token * WIDTH + columns, real & here, other=0.0)
    tl.store(out + rows * WIDTH + columns, values, real)


@triton.jit(do_not_specialize=["source_count", "row_count"])
def select_kernel(
    x: tl.tensor,
    out: tl.tensor,
    sources: tl.tensor,
    source_count: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, real = _tile(row_count, WIDTH, ROWS, COLUMNS)
    source = tl.load(sources + rows, rows < row_count, other=-1)
    here = (source >= 0) & (source < source_count)
    values = tl.load(x + source.to(tl.int64) * WIDTH + columns, real & here, other=0.0)
    tl.store(out + rows * WIDTH + columns, values, real)


@triton.jit(do_not_specialize=["row_count"])
def norm_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, real = _tile(row_count, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + rows * x_stride + columns, real, other=0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + rows * WIDTH + columns, real, other=0.0).to(tl.float32)
        tl.store(residual + rows * WIDTH + columns, values, real)
    weights = tl.load(weight + columns, columns < WIDTH)
    factor = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
    tl.store(out + rows * WIDTH + columns, values * factor * weights, real)


@triton.jit(do_not_specialize=["row_count"])
def gate_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    limit: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, real = _tile(row_count, WIDTH, ROWS, COLUMNS)
    gates = gate_up + rows * (2 * WIDTH) + columns
    opening = tl.load(gates, real).to(tl.float32)
    up = tl.load(gates + WIDTH, real).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, gated(opening, up, limit), real)


@triton.jit(do_not_specialize=["row_count"])
def head_norm_kernel(
    x: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    row_count: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, real = _tile(row_count, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + rows * WIDTH + columns, real, other=0.0).to(tl.float32)
    gates += rows // HEADS * gates_stride + rows % HEADS * WIDTH
    opening = tl.load(gates + columns, real, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
    values *= tl.load(weight + columns, columns < WIDTH) * opening * tl.sigmoid(opening)
    tl.store(out + rows * WIDTH + columns, values, real)


@triton.jit(do_not_specialize=["row_count"])
def sigmoid_gate_kernel(
    x: tl.tensor,
    gates: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    GATES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, real = _tile(row_count, WIDTH, ROWS, COLUMNS)
    if GATES == 1:
        opening = tl.load(gates + rows, rows < row_count)
    else:
        opening = tl.load(gates + rows * WIDTH + columns, real)
    values = tl.load(x + rows * WIDTH + columns, real).to(tl.float32)
    values *= tl.sigmoid(opening.to(tl.float32))
    if add is not None:
        values += tl.load(add + rows * WIDTH + columns, real).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, values, real)


@triton.jit(do_not_specialize=["first_id", "end_id", "term_count", "row_count"])
def sum_kernel(
    terms: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    first_id: tl.tensor,
    end_id: tl.tensor,
    term_count: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, real = _tile(row_count, WIDTH, ROWS, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for index in range(term_count):
        term, kept = rows * term_count + index, rows < row_count
        if ids is not None:
            term_id = tl.load(ids + term, kept, other=-1)
            kept = (term_id >= first_id) & (term_id < end_id)
        values = tl.load(terms + term * WIDTH + columns, real & kept, other=0.0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + term, kept, other=0.0)
        total += values
    if add is not None:
        total += tl.load(add + rows * WIDTH + columns, real).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, total, real)
