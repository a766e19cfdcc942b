"""QK-norm over all heads at once, in two launches, between which ranks add up their squares."""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.ops.interface import Norm

_COLUMNS = tl.constexpr(1024)


def squares(qkv: Tensor, query_width: int, key_width: int) -> Tensor:
    out = qkv.new_empty((len(qkv), 2), dtype=torch.float32)
    qk_squares_kernel[len(qkv), 2](qkv, out, qkv.shape[1], query_width, key_width)
    return out


def normalize(qkv: Tensor, sums: Tensor, query_norm: Norm, key_norm: Norm, ranks: int) -> Tensor:
    out = qkv.new_empty(qkv.shape)
    qk_norm_kernel[len(qkv), triton.cdiv(qkv.shape[1], _COLUMNS.value)](
        qkv,
        sums,
        out,
        query_norm.weight,
        key_norm.weight,
        float(query_norm.epsilon),
        float(key_norm.epsilon),
        float(ranks),
        WIDTH=qkv.shape[1],
        QUERIES=len(query_norm.weight),
        KEYS=len(key_norm.weight),
    )
    return out


@triton.jit
def qk_squares_kernel(
    qkv: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr
):
    """A program takes one token's queries, or its keys."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source, count = qkv + row * WIDTH + part * QUERIES, tl.where(part == 0, QUERIES, KEYS)
    total = tl.zeros([_COLUMNS], tl.float32)
    for start in range(0, count, _COLUMNS):
        columns = start + tl.arange(0, _COLUMNS)
        values = tl.load(source + columns, columns < count, other=0.0).to(tl.float32)
        total += values * values
    tl.store(out + 2 * row + part, tl.sum(total, 0) / count)


@triton.jit
def qk_norm_kernel(
    qkv: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    query_epsilon: tl.tensor,
    key_epsilon: tl.tensor,
    ranks: tl.tensor,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    is_query, is_key = columns < QUERIES, (columns >= QUERIES) & (columns < QUERIES + KEYS)
    query_gains = tl.load(query_weight + columns, is_query, other=0.0)
    query_gains *= tl.rsqrt(tl.load(sums + 2 * row) / ranks + query_epsilon)
    key_gains = tl.load(key_weight + columns - QUERIES, is_key, other=0.0)
    key_gains *= tl.rsqrt(tl.load(sums + 2 * row + 1) / ranks + key_epsilon)
    gains = tl.where(is_query, query_gains, tl.where(is_key, key_gains, 1.0))
    values = tl.load(qkv + row * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values * gains, columns < WIDTH)
