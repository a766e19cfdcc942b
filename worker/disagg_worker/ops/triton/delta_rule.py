"""The gated delta rule in chunked form, for prefill and decode alike. A chunk is a cache block.

Within a chunk, let G be the decay since its start, and A[t, s] = strength[t] * (k[t] . k[s]) *
G[t] / G[s] for s < t. From the state S before it, the rule's corrections and outputs are

    U = inverse(I + A) @ (strength * (V - G * K @ S))
    O = G * Q @ S + lower(Q @ K.T * G[t] / G[s]) @ U

The first kernel does, for all chunks at once, all that does not depend on S. The second carries S
through a sequence's chunks. A decode step has one chunk, most of it replayed, and so reads the
state once and writes it only when its block is full.
"""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.core.kv_layout import STATE_TOKENS
from disagg_worker.ops.recurrent import L2_EPSILON, DeltaRule

_STATE_COLUMNS = 32
_LEAST_DOT = 16


def gated_delta_rule(
    qkv: Tensor, gates: Tensor, rule: DeltaRule, batch: InputBatch, multiprocessors: int
) -> Tensor:
    shape, (first_chunks, chunk_seqs) = rule.shape, batch.state_chunks
    chunks, tables = len(chunk_seqs), batch.block_tables[rule.states.group]
    # By chunk and head.
    keys = qkv.new_empty((chunks, shape.key_heads, 2, STATE_TOKENS, shape.key_dim))
    values = qkv.new_empty((chunks, shape.heads, STATE_TOKENS, shape.value_dim))
    # The two matrices that give U and O, then G, then each token's decay until the chunk's end.
    mixers = qkv.new_empty(
        (chunks, shape.heads, 2 * STATE_TOKENS + 2, STATE_TOKENS), dtype=torch.float32
    )
    out = qkv.new_zeros((len(qkv), shape.widths[2]))
    sequences = (batch.positions, batch.query_start_loc, batch.slots, tables, tables.stride(0))
    common = (keys, values, mixers, first_chunks, *sequences)
    key_tile, value_tile = (
        max(_LEAST_DOT, triton.next_power_of_2(size)) for size in (shape.key_dim, shape.value_dim)
    )
    constants = {
        "KEY_HEADS": shape.key_heads,
        "GROUP": shape.group,
        "KEY_DIM": shape.key_dim,
        "VALUE_DIM": shape.value_dim,
        "KEY_TILE": key_tile,
        "CHUNK": STATE_TOKENS,
        "PRECISION": "ieee" if qkv.dtype == torch.float32 else "tf32",
    }
    delta_chunks_kernel[chunks, shape.key_heads](
        *common,
        chunk_seqs,
        *(qkv, qkv.stride(0), gates, gates.stride(0)),
        *(*rule.filters, rule.log_rates, rule.step_biases),
        *(rule.inputs.data, rule.inputs.data.stride(0), L2_EPSILON),
        **constants,
        VALUE_TILE=value_tile,
        TAPS=shape.taps,
        num_warps=8 if max(key_tile, value_tile) > 128 else 4,
    )
    # A prompt's chunks follow one another, so only narrower tiles give a few prompts more programs.
    programs = len(batch.slots) * shape.widths[2] // _STATE_COLUMNS
    columns = _STATE_COLUMNS if programs >= multiprocessors else _LEAST_DOT
    delta_scan_kernel[len(batch.slots), shape.heads, triton.cdiv(shape.value_dim, columns)](
        *common, rule.states.data, rule.states.data.stride(0), out, **constants, COLUMNS=columns
    )
    return out


@triton.jit
def _sequence(positions: tl.tensor, query_start_loc: tl.tensor, seq: tl.tensor):
    """Returns the row of position 0, and the new tokens' start and end. Padding has none."""
    first_row = tl.load(query_start_loc + seq)
    count = tl.load(query_start_loc + seq + 1) - first_row
    start = tl.load(positions + first_row, count > 0, other=0)
    return first_row - start, start, start + count


@triton.jit
def _cached_rows(table, at, wanted, block_stride, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    blocks = tl.load(table + at // CHUNK, wanted, other=-1).to(tl.int64)
    return blocks * block_stride + at % CHUNK * WIDTH, blocks >= 0


@triton.jit
def _inputs(new, stride, cached, where, real, BACK, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """Loads [token, column] from `BACK` tokens earlier: the step's own, or else the cache's."""
    table, block_stride, tokens, start, end = where
    at = tokens - BACK
    is_new = (at >= start) & (tokens < end) & real
    rows, is_held = _cached_rows(table, at, (at >= 0) & (at < start), block_stride, WIDTH, CHUNK)
    fresh = tl.load(new + at.to(tl.int64) * stride, is_new, other=0.0).to(tl.float32)
    return fresh + tl.load(cached + rows, is_held & (tokens < end) & real, other=0.0)


@triton.jit
def _keep(new, stride, cached, where, real, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """Loads the chunk's own inputs, and caches those that are new."""
    table, block_stride, tokens, start, end = where
    own = _inputs(new, stride, cached, where, real, 0, WIDTH, CHUNK)
    is_new = (tokens >= start) & (tokens < end)
    rows, is_held = _cached_rows(table, tokens, is_new, block_stride, WIDTH, CHUNK)
    tl.store(cached + rows, own, is_held & real)
    return own


@triton.jit
def _convolved(
    new,
    stride,
    cached,
    filters,
    where,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
):
    columns = tl.arange(0, TILE)[None, :]
    real, taps = columns < DIM, filters + columns * TAPS + TAPS - 1
    total = _keep(new + columns, stride, cached + columns, where, real, WIDTH, CHUNK)
    total *= tl.load(taps, real, other=0.0)
    for back in range(1, TAPS):
        earlier = _inputs(new + columns, stride, cached + columns, where, real, back, WIDTH, CHUNK)
        total += earlier * tl.load(taps - back, real, other=0.0)
    return total / (1 + tl.exp(-total))


@triton.jit
def _stash(to, x, DIM: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr):
    """Stores a chunk for the second kernel, and returns it as that one will find it."""
    columns = tl.arange(0, TILE)[None, :]
    rounded = x.to(to.dtype.element_ty)
    tl.store(to + tl.arange(0, CHUNK)[:, None] * DIM + columns, rounded, columns < DIM)
    return rounded.to(tl.float32)


@triton.jit
def _unit(x, epsilon):
    return x * tl.rsqrt(tl.sum(x * x, 1) + epsilon)[:, None]


@triton.jit
def _inverse(lower, CHUNK: tl.constexpr):
    """Inverts I + lower by doubling the diagonal blocks. A power series would cancel badly."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(rows // 2 == columns // 2, -lower, 0.0))
    for level in tl.static_range(1, CHUNK.bit_length() - 1):
        corner = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
        product = tl.dot(corner, inverse, input_precision="ieee")
        inverse -= tl.dot(inverse, product, input_precision="ieee")
    return inverse


@triton.jit(do_not_specialize=["table_stride"])
def delta_chunks_kernel(
    keys: tl.tensor,
    values: tl.tensor,
    mixers: tl.tensor,
    first_chunks: tl.tensor,
    positions: tl.tensor,
    query_start_loc: tl.tensor,
    slots: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    chunk_seqs: tl.tensor,
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    query_filters: tl.tensor,
    key_filters: tl.tensor,
    value_filters: tl.tensor,
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    cache: tl.tensor,
    block_stride: tl.tensor,
    epsilon: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    TAPS: tl.constexpr,
):
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM  # noqa: N806
    WIDTH: tl.constexpr = CHANNELS + 2 * GROUP  # noqa: N806
    chunk, key_head = tl.program_id(0), tl.program_id(1)
    seq = tl.load(chunk_seqs + chunk)
    row_of_zero, start, end = _sequence(positions, query_start_loc, seq)
    first = (start // CHUNK + chunk - tl.load(first_chunks + seq)) * CHUNK
    if first >= end:
        return
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    table = block_tables + tl.load(slots + seq).to(tl.int64) * table_stride
    where = (table, block_stride, first + rows, start, end)
    qkv += row_of_zero.to(tl.int64) * qkv_stride
    gates += row_of_zero.to(tl.int64) * gates_stride
    cache += key_head * CHUNK * WIDTH

    at = key_head * KEY_DIM
    keys += (chunk.to(tl.int64) * KEY_HEADS + key_head) * (2 * CHUNK * KEY_DIM)
    q = _convolved(
        qkv + at,
        qkv_stride,
        cache,
        query_filters + at * TAPS,
        where,
        KEY_DIM,
        KEY_TILE,
        TAPS,
        WIDTH,
        CHUNK,
    )
    q = _stash(keys, _unit(q, epsilon) * KEY_DIM**-0.5, KEY_DIM, KEY_TILE, CHUNK)
    k = _convolved(
        qkv + KEY_HEADS * KEY_DIM + at,
        qkv_stride,
        cache + KEY_DIM,
        key_filters + at * TAPS,
        where,
        KEY_DIM,
        KEY_TILE,
        TAPS,
        WIDTH,
        CHUNK,
    )
    k = _stash(keys + CHUNK * KEY_DIM, _unit(k, epsilon), KEY_DIM, KEY_TILE, CHUNK)
    key_scores = tl.dot(k, tl.trans(k), input_precision=PRECISION)
    query_scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)

    for member in range(GROUP):
        head = key_head * GROUP + member
        number = chunk.to(tl.int64) * (KEY_HEADS * GROUP) + head
        v = _convolved(
            qkv + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM,
            qkv_stride,
            cache + 2 * KEY_DIM + member * VALUE_DIM,
            value_filters + head * VALUE_DIM * TAPS,
            where,
            VALUE_DIM,
            VALUE_TILE,
            TAPS,
            WIDTH,
            CHUNK,
        )
        _stash(values + number * (CHUNK * VALUE_DIM), v, VALUE_DIM, VALUE_TILE, CHUNK)
        own, cached, real = gates + head, cache + CHANNELS + member, first + rows < end
        strength = tl.sigmoid(_keep(own, gates_stride, cached, where, real, WIDTH, CHUNK))
        step = _keep(
            own + KEY_HEADS * GROUP, gates_stride, cached + GROUP, where, real, WIDTH, CHUNK
        )
        rate = tl.exp(tl.load(log_rates + head)) * _softplus(step + tl.load(step_biases + head))
        # Each span is summed by itself. A difference of two long sums would lose the small ones.
        spans = tl.cumsum(tl.where(real & (rows > columns), -rate, 0.0), 0)
        decays = tl.where(rows >= columns, tl.exp(spans), 0.0)
        inverse = _inverse(tl.where(rows > columns, strength * key_scores * decays, 0.0), CHUNK)
        mixer = mixers + number * ((2 * CHUNK + 2) * CHUNK)
        tl.store(mixer + rows * CHUNK + columns, inverse * tl.trans(strength))
        tl.store(mixer + (CHUNK + rows) * CHUNK + columns, query_scores * decays)
        since_start = tl.sum(tl.where(real & (rows <= columns), -rate, 0.0), 0)
        tl.store(mixer + 2 * CHUNK * CHUNK + tl.arange(0, CHUNK), tl.exp(since_start))
        until_end = tl.sum(tl.where(rows == CHUNK - 1, decays, 0.0), 0)
        tl.store(mixer + (2 * CHUNK + 1) * CHUNK + tl.arange(0, CHUNK), until_end)


@triton.jit
def _softplus(x):
    # The series keeps the precision that 1 + small would lose, and that long memories need.
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["table_stride"])
def delta_scan_kernel(
    keys: tl.tensor,
    values: tl.tensor,
    mixers: tl.tensor,
    first_chunks: tl.tensor,
    positions: tl.tensor,
    query_start_loc: tl.tensor,
    slots: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    cache: tl.tensor,
    block_stride: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    seq, head = tl.program_id(0), tl.program_id(1)
    row_of_zero, start, end = _sequence(positions, query_start_loc, seq)
    if start == end:
        return
    table = block_tables + tl.load(slots + seq).to(tl.int64) * table_stride
    rows, across = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    features = tl.arange(0, KEY_TILE)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_feature, is_column = features[None, :] < KEY_DIM, columns < VALUE_DIM
    in_state = (features[:, None] < KEY_DIM) & is_column
    cache += (head * KEY_DIM + features[:, None]) * VALUE_DIM + columns
    full = start // CHUNK
    block = tl.load(table + full - 1, full > 0, other=0).to(tl.int64)
    state = tl.load(cache + block * block_stride, in_state & (full > 0), other=0.0)
    first_chunk = tl.load(first_chunks + seq).to(tl.int64) - full
    for index in range(full, tl.cdiv(end, CHUNK)):
        chunk = first_chunk + index
        pair = keys + (chunk * KEY_HEADS + head // GROUP) * (2 * CHUNK * KEY_DIM)
        pair += rows * KEY_DIM + features[None, :]
        q = tl.load(pair, is_feature, other=0.0).to(tl.float32)
        k = tl.load(pair + CHUNK * KEY_DIM, is_feature, other=0.0).to(tl.float32)
        number = chunk * (KEY_HEADS * GROUP) + head
        v = tl.load(values + (number * CHUNK + rows) * VALUE_DIM + columns, is_column, other=0.0)
        mixer = mixers + number * ((2 * CHUNK + 2) * CHUNK)
        solver = tl.load(mixer + rows * CHUNK + across)
        scores = tl.load(mixer + (CHUNK + rows) * CHUNK + across)
        since_start = tl.load(mixer + 2 * CHUNK * CHUNK + rows)

        errors = v.to(tl.float32) - since_start * tl.dot(k, state, input_precision=PRECISION)
        corrections = tl.dot(solver, errors, input_precision=PRECISION)
        result = since_start * tl.dot(q, state, input_precision=PRECISION)
        result = tl.dot(scores, corrections, result, input_precision=PRECISION)
        tokens = index * CHUNK + rows
        to = ((row_of_zero + tokens).to(tl.int64) * (KEY_HEADS * GROUP) + head) * VALUE_DIM
        tl.store(out + to + columns, result, (tokens >= start) & (tokens < end) & is_column)

        corrections *= tl.load(mixer + (2 * CHUNK + 1) * CHUNK + rows)
        state *= tl.load(mixer + 2 * CHUNK * CHUNK + CHUNK - 1)
        state = tl.dot(tl.trans(k), corrections, state, input_precision=PRECISION)
        kept = tl.load(table + index, (index + 1) * CHUNK <= end, other=-1).to(tl.int64)
        if kept >= 0:
            tl.store(cache + kept * block_stride, state, in_state)
