"""Moves many spans of the pool to or from one packed buffer, in a single launch."""

# Triton has no type hints, and its custom is capitals for compile-time constants.
# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
# ruff: noqa: N803

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_api.sizes import ceil_div
from disagg_worker.batch.input_batch import spread

# What one thread moves at once. Eight tokens of any plane of the pool are a multiple of it.
_UNIT_BYTES = 16
_PART_UNITS = 1024

Spans: TypeAlias = Sequence[tuple[int, int]] | NDArray[np.int64]


def copy_spans(pool: Tensor, spans: Spans, packed: Tensor, *, to_pool: bool) -> None:
    """Spans are (offset, size) in bytes, and lie end to end in `packed`."""
    table = np.array(spans, np.int64).reshape(-1, 2)
    if (
        (table % _UNIT_BYTES).any()
        or pool.data_ptr() % _UNIT_BYTES
        or packed.data_ptr() % _UNIT_BYTES
    ):
        raise ValueError(f"spans and buffers must be aligned to {_UNIT_BYTES} bytes")
    if (table < 0).any() or (table[:, 1] > pool.nbytes - table[:, 0]).any():
        raise ValueError(f"a span lies outside the pool of {pool.nbytes} bytes")
    if (total := table[:, 1].sum()) > packed.nbytes:
        raise ValueError(f"spans of {total} bytes do not fit in a buffer of {packed.nbytes}")
    if not total:
        return

    offsets, sizes = (table // _UNIT_BYTES).T
    span, index = spread(ceil_div(sizes, _PART_UNITS))
    done = index * _PART_UNITS
    ends = [offsets[span] + done, (sizes.cumsum() - sizes)[span] + done]
    buffers = [pool, packed]
    if to_pool:
        ends, buffers = ends[::-1], buffers[::-1]
    parts = torch.from_numpy(np.column_stack([*ends, np.minimum(sizes[span] - done, _PART_UNITS)]))
    if pool.is_cuda:
        # From pinned memory the upload does not wait for the stream.
        parts = parts.pin_memory()
    copy_kernel[(len(parts),)](
        *buffers, parts.to(pool.device, non_blocking=True), UNITS=_PART_UNITS, num_warps=8
    )


@triton.jit
def copy_kernel(source: tl.tensor, destination: tl.tensor, parts: tl.tensor, UNITS: tl.constexpr):
    """A part is (source, destination, size), in units of four 32-bit words."""
    part = parts + tl.program_id(0).to(tl.int64) * 3
    words = tl.arange(0, 4 * UNITS)
    real = words < tl.load(part + 2).to(tl.int32) * 4
    values = tl.load(source.to(tl.pointer_type(tl.int32)) + tl.load(part) * 4 + words, real)
    tl.store(
        destination.to(tl.pointer_type(tl.int32)) + tl.load(part + 1) * 4 + words, values, real
    )


def check_copies(device: torch.device) -> None:
    """No torch version can stand in for this kernel, so a worker does not start if it is wrong."""
    pool = torch.randint(256, (40_000,), dtype=torch.uint8, generator=torch.Generator())
    spans, expected = [(20_000, 20_000), (16, 48)], torch.zeros_like(pool)
    for offset, size in spans:
        expected[offset : offset + size] = pool[offset : offset + size]
    packed, copy = (torch.zeros_like(pool, device=device) for _ in range(2))
    copy_spans(pool.to(device), spans, packed, to_pool=False)
    copy_spans(copy, spans, packed, to_pool=True)
    if not torch.equal(copy.cpu(), expected):
        raise ConfigError(
            "engine.device: KV blocks change on their way through a transfer's buffer on this GPU; "
            "set it to cpu, and report this with the model of the GPU"
        )
