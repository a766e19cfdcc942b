"""The kernels that treat each row alone. Each computes in float32 and rounds once."""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803

import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.core.plan import PLACEHOLDER_TOKEN
from disagg_worker.kernels.interface import Norm
from disagg_worker.kernels.triton.batch import DeviceBatch

# Sixteen values for each thread of four warps. Narrow rows share a tile.
_TILE_VALUES = 2048
_PLACEHOLDER_TOKEN = tl.constexpr(PLACEHOLDER_TOKEN)


def embed(table: Tensor, batch: DeviceBatch) -> Tensor:
    out = table.new_empty((len(batch.tokens), table.shape[1]))
    grid, tile = _tiles(out)
    embed_kernel[grid](
        table,
        out,
        batch.tokens,
        batch.carried_from,
        batch.sampled,
        len(batch.sampled),
        len(table),
        len(out),
        **tile,
    )
    return out


def select_rows(x: Tensor, rows: Tensor) -> Tensor:
    """A negative index gives zeros."""
    out = x.new_empty((len(rows), x.shape[1]))
    grid, tile = _tiles(out)
    select_kernel[grid](x, out, rows, len(out), **tile)
    return out


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    out = x.new_empty(x.shape)
    columns = triton.next_power_of_2(x.shape[1])
    grid, tile = _tiles(out, columns)
    warps = min(max(4 * columns // _TILE_VALUES, 4), 16)
    norm_kernel[grid](x, norm.weight, out, float(norm.epsilon), len(out), **tile, num_warps=warps)
    return out


def gate(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up`, of rows of [gate | up]."""
    out = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
    grid, tile = _tiles(out)
    gate_kernel[grid](gate_up, out, len(out), **tile)
    return out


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


@triton.jit(do_not_specialize=["sampled_count", "row_count"])
def embed_kernel(
    table: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    carried_from: tl.tensor,
    sampled: tl.tensor,
    sampled_count: tl.tensor,
    vocab: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, real = _tile(row_count, WIDTH, ROWS, COLUMNS)
    source = tl.load(carried_from + rows, rows < row_count, other=-1)
    given = tl.load(tokens + rows, rows < row_count, other=-1)
    token = tl.load(sampled + source, (source >= 0) & (source < sampled_count), other=given)
    token = tl.where((token >= 0) & (token < vocab), token, _PLACEHOLDER_TOKEN)
    values = tl.load(table + token.to(tl.int64) * WIDTH + columns, real)
    tl.store(out + rows * WIDTH + columns, values, real)


@triton.jit(do_not_specialize=["row_count"])
def select_kernel(
    x: tl.tensor,
    out: tl.tensor,
    sources: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, real = _tile(row_count, WIDTH, ROWS, COLUMNS)
    source = tl.load(sources + rows, rows < row_count, other=-1)
    values = tl.load(x + source.to(tl.int64) * WIDTH + columns, real & (source >= 0), other=0.0)
    tl.store(out + rows * WIDTH + columns, values, real)


@triton.jit(do_not_specialize=["row_count"])
def norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, real = _tile(row_count, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + rows * WIDTH + columns, real, other=0.0).to(tl.float32)
    weights = tl.load(weight + columns, columns < WIDTH)
    factor = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
    tl.store(out + rows * WIDTH + columns, values * factor * weights, real)


@triton.jit(do_not_specialize=["row_count"])
def gate_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, real = _tile(row_count, WIDTH, ROWS, COLUMNS)
    gates = gate_up + rows * (2 * WIDTH) + columns
    opening = tl.load(gates, real).to(tl.float32)
    up = tl.load(gates + WIDTH, real).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, opening / (1 + tl.exp(-opening)) * up, real)
