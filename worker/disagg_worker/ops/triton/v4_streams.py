"""DeepSeek-V4's hyper-connections (mHC): float32 gates, and reading and writing the streams."""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803, N806

import triton
import triton.language as tl
from torch import Tensor, float32

from disagg_worker.ops.interface import HyperConnection
from disagg_worker.ops.triton.card import tile_side

# Split-K, so that even one token's projection uses the whole GPU.
_PART_COLUMNS = 512
_PROJECT_ROWS, _PROJECT_COLUMNS = 16, 64
_GATE_ROWS = 16
_TILE_VALUES = 1024


def gates(streams: Tensor, connection: HyperConnection) -> Tensor:
    (rows, width), count = streams.shape, len(connection.weight)
    parts, padded = triton.cdiv(width, _PART_COLUMNS), tile_side(count)
    products = streams.new_empty((rows, parts, padded), dtype=float32)
    squares = streams.new_empty((rows, parts), dtype=float32)
    out = streams.new_empty((rows, count), dtype=float32)
    sizes = {"WIDTH": width, "GATES": count, "PADDED": padded, "PARTS": parts}
    stream_projection_kernel[triton.cdiv(rows, _PROJECT_ROWS), parts](
        streams,
        connection.weight,
        products,
        squares,
        rows,
        **sizes,
        PART_COLUMNS=_PART_COLUMNS,
        ROWS=_PROJECT_ROWS,
        COLUMNS=_PROJECT_COLUMNS,
    )
    stream_gates_kernel[(triton.cdiv(rows, _GATE_ROWS),)](
        products,
        squares,
        connection.scales,
        connection.bias,
        out,
        float(connection.norm_epsilon),
        float(connection.epsilon),
        rows,
        **sizes,
        STREAMS=connection.streams,
        ROUNDS=connection.rounds,
        ROWS=_GATE_ROWS,
        num_warps=1,
    )
    return out


def read_streams(streams: Tensor, gates: Tensor, count: int) -> Tensor:
    out = streams.new_empty((len(streams), streams.shape[1] // count))
    grid, sizes = _tiles(out, gates, count)
    read_streams_kernel[grid](streams, gates, out, len(out), **sizes)
    return out


def write_streams(streams: Tensor, gates: Tensor, result: Tensor) -> Tensor:
    out = streams.new_empty(streams.shape)
    grid, sizes = _tiles(result, gates, streams.shape[1] // result.shape[1])
    write_streams_kernel[grid](streams, gates, result, out, len(out), **sizes)
    return out


def _tiles(stream: Tensor, gates: Tensor, count: int) -> tuple[tuple[int, int], dict[str, int]]:
    row_count, width = stream.shape
    columns = min(triton.next_power_of_2(width), _TILE_VALUES)
    rows = _TILE_VALUES // columns
    sizes = {"WIDTH": width, "STREAMS": count, "GATES": gates.shape[1]}
    grid = (triton.cdiv(row_count, rows), triton.cdiv(width, columns))
    return grid, sizes | {"ROWS": rows, "COLUMNS": columns}


@triton.jit(do_not_specialize=["row_count"])
def stream_projection_kernel(
    streams: tl.tensor,
    weight: tl.tensor,
    products: tl.tensor,
    squares: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    PADDED: tl.constexpr,
    PARTS: tl.constexpr,
    PART_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One split-K part of each token's projection, and of its sum of squares."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    part, gates = tl.program_id(1), tl.arange(0, PADDED)
    product = tl.zeros([ROWS, PADDED], tl.float32)
    square = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, PART_COLUMNS, COLUMNS):
        columns = part * PART_COLUMNS + start + tl.arange(0, COLUMNS)[None, :]
        real = columns < WIDTH
        x = tl.load(streams + rows * WIDTH + columns, real & (rows < row_count), other=0.0)
        w = tl.load(weight + gates[:, None] * WIDTH + columns, real & (gates < GATES)[:, None], 0.0)
        x = x.to(tl.float32)
        product = tl.dot(x, tl.trans(w), product, input_precision="ieee")
        square += x * x
    places = rows * PARTS + part
    tl.store(products + places * PADDED + gates[None, :], product, rows < row_count)
    tl.store(squares + places, tl.sum(square, 1)[:, None], rows < row_count)


@triton.jit(do_not_specialize=["row_count"])
def stream_gates_kernel(
    products: tl.tensor,
    squares: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    norm_epsilon: tl.tensor,
    epsilon: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    PADDED: tl.constexpr,
    PARTS: tl.constexpr,
    STREAMS: tl.constexpr,
    ROUNDS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Tiles are [row, from, to]. The reading and the writing gates make two lines of one."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    real = rows < row_count
    gates = tl.arange(0, 2)[None, :, None] * STREAMS + tl.arange(0, STREAMS)[None, None, :]
    cells = (2 + tl.arange(0, STREAMS)[None, :, None]) * STREAMS + tl.arange(0, STREAMS)[
        None, None, :
    ]
    square = tl.zeros([ROWS, 1, 1], tl.float32)
    sides = tl.zeros([ROWS, 2, STREAMS], tl.float32)
    mix = tl.zeros([ROWS, STREAMS, STREAMS], tl.float32)
    WRITES: tl.constexpr = GATES > STREAMS
    for part in tl.range(PARTS, loop_unroll_factor=4):
        places = rows * PARTS + part
        square += tl.load(squares + places, real, other=0.0)
        sides += tl.load(products + places * PADDED + gates, real, other=0.0)
        if WRITES:
            mix += tl.load(products + places * PADDED + cells, real, other=0.0)
    factor = tl.rsqrt(square / WIDTH + norm_epsilon)

    known = gates < GATES
    sides *= factor * tl.load(scales + gates // STREAMS, known, other=0.0)
    sides = tl.sigmoid(sides + tl.load(bias + gates, known, other=0.0))
    sides = tl.where(gates < STREAMS, sides + epsilon, 2 * sides)
    tl.store(out + rows * GATES + gates, sides, real & known)
    if WRITES:
        mix = mix * factor * tl.load(scales + 2) + tl.load(bias + cells)
        mix = tl.exp(mix - tl.max(mix, 2, keep_dims=True))
        mix = mix / tl.sum(mix, 2, keep_dims=True) + epsilon
        mix /= tl.sum(mix, 1, keep_dims=True) + epsilon
        for _ in range(ROUNDS - 1):
            mix /= tl.sum(mix, 2, keep_dims=True) + epsilon
            mix /= tl.sum(mix, 1, keep_dims=True) + epsilon
        tl.store(out + rows * GATES + cells, mix, real)


@triton.jit(do_not_specialize=["row_count"])
def read_streams_kernel(
    streams: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    GATES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = (rows < row_count) & (columns < WIDTH)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for stream in tl.static_range(STREAMS):
        values = tl.load(streams + (rows * STREAMS + stream) * WIDTH + columns, real, other=0.0)
        total += values * tl.load(gates + rows * GATES + stream, rows < row_count, other=0.0)
    tl.store(out + rows * WIDTH + columns, total, real)


@triton.jit(do_not_specialize=["row_count"])
def write_streams_kernel(
    streams: tl.tensor,
    gates: tl.tensor,
    result: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    GATES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Tiles are [row, new stream, column]."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    targets = tl.arange(0, STREAMS)[None, :, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    real = (rows < row_count) & (columns < WIDTH)
    shares = gates + rows * GATES + STREAMS + targets
    total = tl.load(shares, rows < row_count, 0.0) * tl.load(
        result + rows * WIDTH + columns, real, 0.0
    )
    for stream in tl.static_range(STREAMS):
        values = tl.load(streams + (rows * STREAMS + stream) * WIDTH + columns, real, other=0.0)
        total += values * tl.load(shares + (1 + stream) * STREAMS, rows < row_count, other=0.0)
    tl.store(out + (rows * STREAMS + targets) * WIDTH + columns, total, real)
