"""A step as the device reads it: tensors of fixed shape, all in one buffer that one copy fills.

Launches depend only on the `Capacity`, so a step can be captured in a CUDA graph and replayed for
any chunks that fit. A padded row has no block table and is in no piece of attention, so it can
neither write nor read a block.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg_worker.core.plan import Chunk, Sampling
from disagg_worker.kernels.triton.work import PIECE_FIELDS, Division, Integers, spread
from disagg_worker.runtime.sampler import GREATEST_TEMPERATURE, LEAST_TEMPERATURE

# In a tensor of indexes: padding, or nothing to point at. Among sampled tokens: no token.
NONE = -1
PREFILL_RUN_ROWS = 128
# Triton compiles another kernel for a pointer that is not a multiple of this.
_ALIGNMENT_BYTES = 16
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    """The most that a batch holds. `TritonKernels.capacity` picks the shares for a card."""

    rows: int
    sequences: int
    # Block table entries and banned tokens, of all sequences together.
    list_entries: int
    # Sequences with at most this many rows go to the decode kernel, and others to the prefill one.
    decode_rows: int
    decode_shares: int
    # Zero if every sequence is one for the decode kernel.
    prefill_shares: int

    @property
    def decode(self) -> Division:
        return Division(self.decode_rows, self.sequences, self.decode_shares)

    @property
    def prefill(self) -> Division:
        if not self.prefill_shares:
            return Division(PREFILL_RUN_ROWS, runs=0, shares=1)
        sequences = min(self.sequences, self.rows // (self.decode_rows + 1))
        runs = (self.rows + sequences * (PREFILL_RUN_ROWS - 1)) // PREFILL_RUN_ROWS
        return Division(PREFILL_RUN_ROWS, runs, self.prefill_shares)

    @property
    def buffer_bytes(self) -> int:
        return int(max(place.stop for _, _, place in _fields(self)))


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceBatch:
    capacity: Capacity
    # [row]
    tokens: Tensor
    carried_from: Tensor  # an index in `sampled`, whose token replaces this row's
    positions: Tensor
    row_tables: Tensor  # where the row's block table starts in `lists`
    # [sequence]
    output_rows: Tensor
    temperatures: Tensor
    top_ps: Tensor
    top_ks: Tensor
    seeds: Tensor
    choices: Tensor
    banned_starts: Tensor  # [sequence + 1], in `lists`
    # What `Division.divide` gives.
    decode_pieces: Tensor
    decode_merges: Tensor
    prefill_pieces: Tensor
    prefill_merges: Tensor
    # Block tables and banned tokens, end to end. They come last, so a copy can stop where they do.
    lists: Tensor
    # Each chunk's token, or NONE. The embedding reads the last step's, and the sampler writes it.
    sampled: Tensor

    @classmethod
    def over(cls, capacity: Capacity, buffer: Tensor, sampled: Tensor) -> "DeviceBatch":
        """Views a uint8 buffer. Batches of several capacities may share it, and `sampled`."""
        if sampled.dtype != torch.int32 or len(sampled) < capacity.sequences:
            raise ValueError(f"`sampled` must hold {capacity.sequences} int32 tokens")
        return cls(capacity=capacity, sampled=sampled, **_views(capacity, buffer))


class BatchWriter:
    """Fills a uint8 buffer on the host with what a `DeviceBatch` of the same capacity reads."""

    def __init__(self, capacity: Capacity, buffer: Tensor) -> None:
        self._capacity = capacity
        views = _views(capacity, buffer)
        self._arrays: dict[str, NDArray[Any]] = {name: views[name].numpy() for name in views}
        self._fixed_bytes = capacity.buffer_bytes - self._arrays["lists"].nbytes

    def write(self, chunks: Sequence[Chunk], output_rows: Sequence[int] | None = None) -> int:
        """Gives how many leading bytes to copy to the device. No chunks make a batch of padding.

        Output i is the last row of chunk i if that samples, unless `output_rows` are given."""
        rows = _integers(len(chunk.tokens) for chunk in chunks)
        starts = _integers(chunk.start for chunk in chunks)
        lists = [chunk.blocks for chunk in chunks] + [chunk.banned_tokens for chunk in chunks]
        list_starts = np.cumsum([0, *map(len, lists)])
        self._check_fit(rows, int(list_starts[-1]))
        tables, first_rows = list_starts[: len(chunks)], rows.cumsum() - rows

        self._write_rows(chunks, rows, starts, tables)
        self._write_pieces(first_rows, rows, starts + rows, tables)
        self._write_sampling([chunk.sampling or Sampling() for chunk in chunks])
        samples = [chunk.sampling is not None for chunk in chunks]
        last_rows = np.where(samples, first_rows + rows - 1, NONE)
        self._put("output_rows", last_rows if output_rows is None else output_rows, NONE)
        self._put("banned_starts", list_starts[len(chunks) :], list_starts[-1])
        entries = np.fromiter(chain.from_iterable(lists), np.int64, list_starts[-1])
        # A banned id may be any number, and must not wrap around to a real one.
        self._arrays["lists"][: len(entries)] = entries.clip(NONE, _INT32_MAX)
        return self._fixed_bytes + len(entries) * self._arrays["lists"].itemsize

    def _check_fit(self, rows: Integers, list_entries: int) -> None:
        limits = self._capacity
        longest = limits.rows if limits.prefill_shares else limits.decode_rows
        for name, count, limit in (
            ("sequences", len(rows), limits.sequences),
            ("rows", rows.sum(), limits.rows),
            ("rows in one sequence", rows.max(initial=0), longest),
            ("block table entries and banned tokens", list_entries, limits.list_entries),
        ):
            if count > limit:
                raise ValueError(f"the step has {count} {name}, and the batch holds {limit}")

    def _write_rows(
        self, chunks: Sequence[Chunk], rows: Integers, starts: Integers, tables: Integers
    ) -> None:
        sequence, offset = spread(rows)
        carried = _integers(NONE if c.carried_from is None else c.carried_from for c in chunks)
        self._put("tokens", list(chain.from_iterable(chunk.tokens for chunk in chunks)), NONE)
        self._put("carried_from", carried[sequence], NONE)
        self._put("positions", starts[sequence] + offset, 0)
        self._put("row_tables", tables[sequence], NONE)

    def _write_pieces(
        self, first_rows: Integers, rows: Integers, ends: Integers, tables: Integers
    ) -> None:
        decodes = rows <= self._capacity.decode_rows
        for name, division, chosen in (
            ("decode", self._capacity.decode, decodes),
            ("prefill", self._capacity.prefill, ~decodes),
        ):
            if division.runs:
                pieces, merges = division.divide(
                    first_rows[chosen], rows[chosen], ends[chosen], tables[chosen]
                )
                self._put(f"{name}_pieces", pieces, 0)
                self._put(f"{name}_merges", merges, NONE)

    def _write_sampling(self, samplings: Sequence[Sampling]) -> None:
        wanted = np.array([sampling.temperature for sampling in samplings], np.float64)
        bounded = wanted.clip(LEAST_TEMPERATURE, GREATEST_TEMPERATURE)
        self._put("temperatures", np.where(wanted == 0, 0, bounded), 0)
        self._put("top_ps", [sampling.top_p for sampling in samplings], 1)
        self._put("top_ks", [min(sampling.top_k, _INT32_MAX) for sampling in samplings], 0)
        seeds = np.array([sampling.seed % 2**64 for sampling in samplings], np.uint64)
        self._put("seeds", seeds.view(np.int64), 0)
        self._put("choices", [sampling.choice for sampling in samplings], 0)

    def _put(self, name: str, values: Sequence[float] | NDArray[Any], padding: int) -> None:
        array = self._arrays[name]
        array[: len(values)] = values
        array[len(values) :] = padding


def _integers(values: Iterator[int]) -> Integers:
    return np.fromiter(values, np.int64)


def _fields(capacity: Capacity) -> Iterator[tuple[str, torch.dtype, slice]]:
    """Each tensor's name, type and bytes in the buffer."""
    rows, sequences = capacity.rows, capacity.sequences
    start = 0
    for name, dtype, count in (
        ("tokens", torch.int32, rows),
        ("carried_from", torch.int32, rows),
        ("positions", torch.int32, rows),
        ("row_tables", torch.int32, rows),
        ("output_rows", torch.int32, sequences),
        ("temperatures", torch.float32, sequences),
        ("top_ps", torch.float64, sequences),
        ("top_ks", torch.int32, sequences),
        ("seeds", torch.int64, sequences),
        ("choices", torch.int32, sequences),
        ("banned_starts", torch.int32, sequences + 1),
        ("decode_pieces", torch.int32, capacity.decode.pieces * PIECE_FIELDS),
        ("decode_merges", torch.int32, capacity.decode.split_runs),
        ("prefill_pieces", torch.int32, capacity.prefill.pieces * PIECE_FIELDS),
        ("prefill_merges", torch.int32, capacity.prefill.split_runs),
        ("lists", torch.int32, capacity.list_entries),
    ):
        size = count * dtype.itemsize
        yield name, dtype, slice(start, start + size)
        start += math.ceil(size / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def _views(capacity: Capacity, buffer: Tensor) -> dict[str, Tensor]:
    if buffer.dtype != torch.uint8 or len(buffer) < capacity.buffer_bytes:
        raise ValueError(f"the buffer must be {capacity.buffer_bytes} or more uint8 values")
    views = {name: buffer[place].view(dtype) for name, dtype, place in _fields(capacity)}
    for name in ("decode_pieces", "prefill_pieces"):
        views[name] = views[name].view(len(views[name]) // PIECE_FIELDS, PIECE_FIELDS)
    return views
