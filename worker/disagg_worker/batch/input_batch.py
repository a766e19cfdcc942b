"""The batch of one forward pass, on the device that runs it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg_worker.core.kv_layout import NO_BLOCK, STATE_TOKENS, table_of
from disagg_worker.core.sequence import NONE, ScheduledSeq

Integers: TypeAlias = NDArray[np.int64]


class LongPrompt(NamedTuple):
    """A chunk of `tokens` from position `start`, which begins at the local token `first`."""

    first: int
    tokens: int
    start: int
    slot: int
    # It goes unpaged even where that is slower.
    is_warm_up: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class InputBatch:
    """Int32 tensors, with the sequences end to end. A sequence is local if its KV is on this rank.

    On a GPU, each tensor is padded at its end to a CUDA graph's size. A padded token has the id
    NONE and position 0, belongs to no sequence, and must write nothing. What is derived below is
    computed on the device, once in each pass, and so is captured with it."""

    input_ids: Tensor  # [token]
    logits_indices: Tensor  # [output]: the tokens whose logits are wanted
    hidden_indices: Tensor  # [token]: for a draft head, each token's row of the kept hidden states
    first_local: Tensor  # [1]: where the local tokens start
    positions: Tensor  # [local token]
    query_start_loc: Tensor  # [local sequence + 1], among the local tokens
    slots: Tensor  # [local sequence]: its row in `block_tables`
    block_tables: Tensor  # [cache group, slot, block]
    # [token]: its LoRA adapter's slot, or NONE. None if no token can have one.
    adapters: Tensor | None = None
    # What each attention back end's planner made, by the back end's name.
    attention_plans: Mapping[str, object] = field(default_factory=dict)
    # The last local sequences, if they are worth unpaged attention, and the plans for the others.
    long_prompts: tuple[LongPrompt, ...] = ()
    short_plans: Mapping[str, object] = field(default_factory=dict)
    # No local sequence is longer. A CUDA graph serves every length, and so has None.
    max_seq_len: int | None = None

    @classmethod
    def from_seqs(cls, seqs: Sequence[ScheduledSeq], dp_rank: int = 0) -> Self:
        """On the host, with no padding."""
        tokens: list[int] = []
        logits_indices: list[int] = []
        hidden_indices: list[int] = []
        positions: list[int] = []
        local, starts, first_local = [], [0], 0
        for seq in seqs:
            length = len(seq.tokens)
            tokens += seq.tokens
            _count(logits_indices, len(tokens) - (outputs := seq.outputs), outputs)
            _count(hidden_indices, seq.hidden_from, length)
            if seq.dp_rank == dp_rank:
                local.append(seq)
                _count(positions, seq.start, length)
                starts.append(len(positions))
            elif seq.dp_rank < dp_rank:
                first_local += length
        return cls(
            input_ids=_tensor(tokens),
            logits_indices=_tensor(logits_indices),
            hidden_indices=_tensor(hidden_indices),
            first_local=_tensor([first_local]),
            positions=_tensor(positions),
            query_start_loc=_tensor(starts),
            slots=_tensor(range(len(local))),
            block_tables=_padded_tables(local, groups=len(seqs[0].tables)),
            adapters=_tensor(token_adapters(seqs)) if any(s.adapter >= 0 for s in seqs) else None,
        )

    def to(self, device: torch.device) -> Self:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        moved: dict[str, Any] = {k: v.to(device) for k, v in values.items() if torch.is_tensor(v)}
        return replace(self, **moved)

    @cached_property
    def before_long_prompts(self) -> Self:
        """The other local sequences, as a batch for paged attention."""
        tokens = self.long_prompts[0].first
        return replace(
            self,
            positions=self.positions[:tokens],
            query_start_loc=self.query_start_loc.clamp(max=tokens),
            attention_plans=self.short_plans,
            long_prompts=(),
        )

    @cached_property
    def seq_lens(self) -> Tensor:
        """[local sequence]: the context, with this pass's tokens. It is 0 for padding."""
        starts, ends = self.query_start_loc[:-1], self.query_start_loc[1:]
        return torch.where(ends > starts, self.positions[ends - 1] + 1, 0)

    @cached_property
    def local_to_token(self) -> Tensor:
        local = _arange_like(self.positions)
        return torch.where(local < self.query_start_loc[-1:], local + self.first_local, NONE)

    @cached_property
    def token_to_local(self) -> Tensor:
        local = _arange_like(self.input_ids) - self.first_local
        return torch.where((local >= 0) & (local < self.query_start_loc[-1:]), local, NONE)

    @cached_property
    def local_adapters(self) -> Tensor:
        return self._adapters_at(self.local_to_token)

    @cached_property
    def output_adapters(self) -> Tensor:
        return self._adapters_at(self.logits_indices)

    def _adapters_at(self, tokens: Tensor) -> Tensor:
        assert self.adapters is not None
        return torch.where(tokens >= 0, self.adapters[tokens], NONE)

    @cached_property
    def table_offsets(self) -> list[Tensor]:
        """For each group: where each local token's table starts in `block_tables`, or NONE."""
        groups, slots, width = self.block_tables.shape
        local = _arange_like(self.positions)
        seqs = torch.searchsorted(self.query_start_loc[1:], local, right=True)
        real = local < self.query_start_loc[-1:]
        rows = self.slots[seqs.clamp(max=len(self.slots) - 1)]
        return [torch.where(real, (group * slots + rows) * width, NONE) for group in range(groups)]

    @cached_property
    def state_chunks(self) -> tuple[Tensor, Tensor]:
        """Numbers the blocks that recurrent layers compute, which include a replayed part.

        Returns each local sequence's first number, and each number's sequence. Some go unused."""
        spare, count = 2 * (STATE_TOKENS - 1), len(self.slots)
        firsts = (self.query_start_loc[:-1] + spare * _arange_like(self.slots)) // STATE_TOKENS
        total = (len(self.positions) + spare * count) // STATE_TOKENS
        numbers = torch.arange(total, dtype=torch.int32, device=firsts.device)
        return firsts, torch.searchsorted(firsts[1:], numbers, right=True, out_int32=True)

    def slot_mapping(self, group: int, block_size: int) -> Tensor:
        """[local token]: `block * block_size + offset` of its KV, or NONE."""
        tables = self.table_offsets[group]
        blocks = self.block_tables.flatten()[tables + self.positions // block_size]
        return torch.where(tables >= 0, blocks * block_size + self.positions % block_size, NONE)

    def sequences(self) -> Iterator[tuple[range, Tensor]]:
        """Each local sequence's tokens, and its [group, block] tables. It waits for the device."""
        starts = self.query_start_loc.tolist()
        for index, slot in enumerate(self.slots.tolist()):
            if tokens := range(starts[index], starts[index + 1]):
                yield tokens, self.block_tables[:, slot].long()


Forward: TypeAlias = Callable[[InputBatch], Tensor]


def token_adapters(seqs: Sequence[ScheduledSeq]) -> Integers:
    slots = np.array([seq.adapter for seq in seqs], np.int64)
    return slots.repeat([len(seq.tokens) for seq in seqs])


def aligned_slices(sizes: Iterable[int]) -> tuple[list[slice], int]:
    """Lays int32 arrays end to end, and returns their places and the total size.

    Each starts on 16 bytes, since Triton compiles another kernel for a pointer that does not."""
    places, start = [], 0
    for size in sizes:
        places.append(slice(start, start + size))
        start += size + -size % 4
    return places, start


def fill(array: NDArray[np.int32], values: Sequence[int] | NDArray[Any], padding: int) -> None:
    array[: len(values)] = values
    array[len(values) :] = padding


def spread(counts: Integers) -> tuple[Integers, Integers]:
    """For `counts[i]` parts of each i, returns every part's i and its index among those parts."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (counts.cumsum() - counts)[groups]


def _arange_like(tensor: Tensor) -> Tensor:
    return torch.arange(len(tensor), dtype=torch.int32, device=tensor.device)


def _tensor(values: Sequence[int] | Integers) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32))


def _count(numbers: list[int], first: int, count: int) -> None:
    # The count is nearly always 1, for which a range would take three times as long.
    if count == 1:
        numbers.append(first)
    else:
        numbers += range(first, first + count)


def _padded_tables(seqs: Sequence[ScheduledSeq], groups: int) -> Tensor:
    tables = [seq.tables[group] for group in range(groups) for seq in seqs]
    width = max(map(len, tables), default=1)
    blocks, padding = table_of([]), table_of([NO_BLOCK]) * width
    for table in tables:
        blocks.extend(table)
        blocks += padding[len(table) :]
    return torch.from_numpy(np.frombuffer(blocks, np.int32).reshape(groups, len(seqs), width))
