"""A pass as the device reads it: tensors of fixed shape, all in one buffer that one copy fills.

Launches depend only on a `BatchCapacity`, so a pass can be captured in a CUDA graph and replayed
for any chunks that fit. Padding comes last. A padded row has no token, block table or expert,
and is in no piece of attention, so whatever bits its activations hold, they index nothing.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg_api.sizes import ceil_div
from disagg_worker.core.sequence import SamplingParams, ScheduledSeq
from disagg_worker.ops.batch import InputBatch
from disagg_worker.ops.triton.split_kv import PIECE_FIELDS, Integers, SplitKVPlan, spread
from disagg_worker.sampling.gumbel import GREATEST_TEMPERATURE, LEAST_TEMPERATURE

# In a tensor of indexes: padding, or nothing to point at. Among sampled tokens: no token.
NONE = -1
PREFILL_RUN_ROWS = 128
# Triton compiles another kernel for a pointer that is not a multiple of this.
_ALIGNMENT_BYTES = 16
_INT32_MAX = 2**31 - 1
_GREEDY = SamplingParams()


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchCapacity:
    """The most that a batch holds. `TritonKernels.shares` picks the shares for a card.

    Activations have `rows`, `own_rows` or `outputs` rows, and each of those is at least 1."""

    rows: int
    own_rows: int
    outputs: int
    # This rank's own.
    sequences: int
    groups: int
    # Block table entries and banned tokens, of all sequences together.
    list_entries: int
    # Sequences with at most this many rows go to the decode kernel, and others to the prefill one.
    decode_rows: int
    decode_shares: int
    # Zero if every sequence is one for the decode kernel.
    prefill_shares: int

    @property
    def decode(self) -> SplitKVPlan:
        return SplitKVPlan(self.decode_rows, self.sequences, self.decode_shares)

    @property
    def prefill(self) -> SplitKVPlan:
        if not self.prefill_shares:
            return SplitKVPlan(PREFILL_RUN_ROWS, runs=0, shares=1)
        sequences = min(self.sequences, self.own_rows // (self.decode_rows + 1))
        runs = (self.own_rows + sequences * (PREFILL_RUN_ROWS - 1)) // PREFILL_RUN_ROWS
        return SplitKVPlan(PREFILL_RUN_ROWS, runs, self.prefill_shares)

    @property
    def buffer_bytes(self) -> int:
        return int(max(place.stop for _, _, place in _fields(self)))


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceBatch:
    capacity: BatchCapacity
    real_rows: Tensor  # [1]: how many are not padding
    # [row]
    tokens: Tensor
    carried_from: Tensor  # an index in `sampled`, whose token replaces this row's
    hidden_indices: Tensor
    row_to_own: Tensor
    # [own row]
    own_to_row: Tensor
    positions: Tensor
    row_tables: tuple[Tensor, ...]  # for each group, where the row's block table starts in `lists`
    # [output]
    logits_indices: Tensor
    sampled_positions: Tensor  # that of the token to be sampled, if one is
    temperatures: Tensor
    top_ps: Tensor
    top_ks: Tensor
    seeds: Tensor
    choices: Tensor
    banned_starts: Tensor  # in `lists`
    banned_ends: Tensor
    # What `SplitKVPlan.divide` gives.
    decode_pieces: Tensor
    decode_merges: Tensor
    prefill_pieces: Tensor
    prefill_merges: Tensor
    # Block tables and banned tokens, end to end. They come last, so a copy can stop where they do.
    lists: Tensor
    # Each output's token, or NONE. The embedding reads the last pass's, and the sampler writes it.
    sampled: Tensor

    @classmethod
    def over(cls, capacity: BatchCapacity, buffer: Tensor, sampled: Tensor) -> "DeviceBatch":
        """Views a uint8 buffer. Batches of several capacities may share it, and `sampled`."""
        if sampled.dtype != torch.int32 or len(sampled) < capacity.outputs:
            raise ValueError(f"`sampled` must hold {capacity.outputs} int32 tokens")
        views = _views(capacity, buffer)
        tables = tuple(views.pop(_row_tables(group)) for group in range(capacity.groups))
        return cls(capacity=capacity, sampled=sampled, row_tables=tables, **views)


# A model is written for a `InputBatch`, and never looks inside.
AnyBatch: TypeAlias = InputBatch | DeviceBatch


def on_device(batch: AnyBatch) -> DeviceBatch:
    if not isinstance(batch, DeviceBatch):
        raise TypeError("the triton kernels take a DeviceBatch, or run through `compile`")
    return batch


def last_outputs(seqs: Sequence[ScheduledSeq]) -> list[int]:
    """Where in `sampled` each chunk's last token will be, for the next pass to carry."""
    ends = np.cumsum([seq.outputs for seq in seqs]).tolist()
    return [end - 1 if seq.sampling else NONE for seq, end in zip(seqs, ends, strict=True)]


class BatchWriter:
    """Fills a uint8 buffer on the host with what a `DeviceBatch` of the same capacity reads."""

    def __init__(self, capacity: BatchCapacity, buffer: Tensor, dp_rank: int = 0) -> None:
        self._capacity, self._dp_rank = capacity, dp_rank
        views = _views(capacity, buffer)
        self._arrays: dict[str, NDArray[Any]] = {name: views[name].numpy() for name in views}
        self._fixed_bytes = capacity.buffer_bytes - self._arrays["lists"].nbytes

    def write(self, seqs: Sequence[ScheduledSeq], carriable: Sequence[int] = ()) -> int:
        """Gives how many leading bytes to copy to the device. No chunks make a batch of padding.

        `carriable` are the `last_outputs` of the pass before."""
        rows = _integers(len(seq.tokens) for seq in seqs)
        outputs = _integers(seq.outputs for seq in seqs)
        owned = _integers(seq.dp_rank for seq in seqs) == self._dp_rank
        own = [seq for seq in seqs if seq.dp_rank == self._dp_rank]
        tables = [seq.tables[group] for group in range(self._capacity.groups) for seq in own]
        lists = tables + [seq.banned_tokens for seq in seqs]
        list_starts = np.cumsum([0, *map(len, lists)])
        self._check_fit(rows, rows[owned], int(outputs.sum()), int(list_starts[-1]))

        self._write_rows(seqs, rows, owned, carriable)
        self._write_own_rows(own, rows[owned], list_starts[: len(tables)])
        self._write_outputs(seqs, rows, outputs, list_starts[len(tables) :])
        entries = np.concatenate([_integers(()), *(np.asarray(each) for each in lists if each)])
        # A banned id may be any number, and must not wrap around to a real one.
        self._arrays["lists"][: len(entries)] = entries.clip(NONE, _INT32_MAX)
        return self._fixed_bytes + len(entries) * self._arrays["lists"].itemsize

    def _check_fit(self, rows: Integers, own: Integers, outputs: int, list_entries: int) -> None:
        limits = self._capacity
        longest = limits.own_rows if limits.prefill_shares else limits.decode_rows
        for name, count, limit in (
            ("sequences", len(own), limits.sequences),
            ("rows", rows.sum(), limits.rows),
            ("rows of this rank's own", own.sum(), limits.own_rows),
            ("rows in one sequence", own.max(initial=0), longest),
            ("outputs", outputs, limits.outputs),
            ("block table entries and banned tokens", list_entries, limits.list_entries),
        ):
            if count > limit:
                raise ValueError(f"the step has {count} {name}, and the batch holds {limit}")

    def _write_rows(
        self,
        seqs: Sequence[ScheduledSeq],
        rows: Integers,
        owned: NDArray[np.bool_],
        carriable: Sequence[int],
    ) -> None:
        sequence, offset = spread(rows)
        sources = (seq.carried_from for seq in seqs)
        carried = _integers(
            NONE if index is None or index >= len(carriable) else carriable[index]
            for index in sources
        )
        features = _integers(seq.hidden_from for seq in seqs)
        is_own = owned[sequence]
        self._put("real_rows", [len(sequence)], 0)
        self._put("tokens", list(chain.from_iterable(seq.tokens for seq in seqs)), NONE)
        self._put("carried_from", carried[sequence], NONE)
        self._put("hidden_indices", features[sequence] + offset, NONE)
        self._put("row_to_own", np.where(is_own, is_own.cumsum() - 1, NONE), NONE)
        self._put("own_to_row", np.flatnonzero(is_own), NONE)

    def _write_own_rows(
        self, own: Sequence[ScheduledSeq], rows: Integers, tables: Integers
    ) -> None:
        sequence, offset = spread(rows)
        starts, first_rows = _integers(seq.start for seq in own), rows.cumsum() - rows
        self._put("positions", starts[sequence] + offset, 0)
        for group, table_starts in enumerate(tables.reshape(self._capacity.groups, len(own))):
            self._put(_row_tables(group), table_starts[sequence], NONE)
        decodes = rows <= self._capacity.decode_rows
        for name, division, top_k in (
            ("decode", self._capacity.decode, decodes),
            ("prefill", self._capacity.prefill, ~decodes),
        ):
            if division.runs:
                ends = (starts + rows)[top_k]
                pieces, merges = division.divide(first_rows[top_k], rows[top_k], ends)
                self._put(f"{name}_pieces", pieces, 0)
                self._put(f"{name}_merges", merges, NONE)

    def _write_outputs(
        self, seqs: Sequence[ScheduledSeq], rows: Integers, outputs: Integers, bans: Integers
    ) -> None:
        sequence, offset = spread(outputs)
        later = outputs[sequence] - 1 - offset
        ends = _integers(c.end + c.sampling.ahead if c.sampling else NONE for c in seqs)
        self._put("logits_indices", rows.cumsum()[sequence] - 1 - later, NONE)
        self._put("sampled_positions", np.maximum(ends[sequence] - later, NONE), NONE)
        self._put("banned_starts", bans[sequence], 0)
        self._put("banned_ends", bans[sequence + 1], 0)
        self._write_sampling([seqs[index].sampling or _GREEDY for index in sequence.tolist()])

    def _write_sampling(self, samplings: Sequence[SamplingParams]) -> None:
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


def _integers(values: Iterable[int]) -> Integers:
    return np.fromiter(values, np.int64)


def _row_tables(group: int) -> str:
    return f"row_tables_{group}"


def _fields(capacity: BatchCapacity) -> Iterator[tuple[str, torch.dtype, slice]]:
    """Each tensor's name, type and bytes in the buffer."""
    rows, own_rows, outputs = capacity.rows, capacity.own_rows, capacity.outputs
    start = 0
    for name, dtype, count in (
        ("real_rows", torch.int32, 1),
        ("tokens", torch.int32, rows),
        ("carried_from", torch.int32, rows),
        ("hidden_indices", torch.int32, rows),
        ("row_to_own", torch.int32, rows),
        ("own_to_row", torch.int32, own_rows),
        ("positions", torch.int32, own_rows),
        *((_row_tables(group), torch.int32, own_rows) for group in range(capacity.groups)),
        ("logits_indices", torch.int32, outputs),
        ("sampled_positions", torch.int32, outputs),
        ("temperatures", torch.float32, outputs),
        ("top_ps", torch.float64, outputs),
        ("top_ks", torch.int32, outputs),
        ("seeds", torch.int64, outputs),
        ("choices", torch.int32, outputs),
        ("banned_starts", torch.int32, outputs),
        ("banned_ends", torch.int32, outputs),
        ("decode_pieces", torch.int32, capacity.decode.pieces * PIECE_FIELDS),
        ("decode_merges", torch.int32, capacity.decode.split_runs),
        ("prefill_pieces", torch.int32, capacity.prefill.pieces * PIECE_FIELDS),
        ("prefill_merges", torch.int32, capacity.prefill.split_runs),
        ("lists", torch.int32, capacity.list_entries),
    ):
        size = count * dtype.itemsize
        yield name, dtype, slice(start, start + size)
        start += ceil_div(size, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def _views(capacity: BatchCapacity, buffer: Tensor) -> dict[str, Tensor]:
    if buffer.dtype != torch.uint8 or len(buffer) < capacity.buffer_bytes:
        raise ValueError(f"the buffer must be {capacity.buffer_bytes} or more uint8 values")
    views = {name: buffer[place].view(dtype) for name, dtype, place in _fields(capacity)}
    for name in ("decode_pieces", "prefill_pieces"):
        views[name] = views[name].view(len(views[name]) // PIECE_FIELDS, PIECE_FIELDS)
    return views
