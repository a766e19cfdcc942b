"""A GPU step's inputs and results, in static buffers that CUDA graphs can hold.

Launches depend only on a `StepShape`. The host does not know a carried sequence's tokens, nor how
many drafts the step before it accepted. So it uploads, beside each token id and position, the
entry of `Slots.newest` that the device is to add to it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg_worker.batch.input_batch import (
    InputBatch,
    Integers,
    LongPrompt,
    aligned_slices,
    fill,
    spread,
)
from disagg_worker.batch.planning import AttentionPlanners, AttentionShape
from disagg_worker.batch.slots import Slots
from disagg_worker.batch.upload import Upload
from disagg_worker.core.scheduler_config import MAX_TOP_LOGPROBS
from disagg_worker.core.sequence import NONE, ScheduledSeq

_REMEMBERED_SHAPES = 512
_SCALARS = attrgetter("start", "slot", "carried", "dp_rank", "drafts", "propose", "next_token")

Array = TypeVar("Array", Tensor, NDArray[Any])


class StepShape(NamedTuple):
    """Padded sizes, each at least 1."""

    tokens: int
    seqs: int
    outputs: int
    local_tokens: int
    local_seqs: int
    # As in `AttentionShape`.
    decode_query_len: int = 1
    prefill: bool = False
    # Whether it replays graphs. An exact shape never does, though one rank's sizes may match.
    captured: bool = False

    @property
    def attention(self) -> AttentionShape:
        local = self.local_tokens, self.local_seqs
        return AttentionShape(*local, self.decode_query_len, self.prefill)


class Columns(NamedTuple):
    """A step's sequences, with an array for each of their fields."""

    starts: Integers
    slots: Integers
    carried: Integers
    dp_ranks: Integers
    drafts: Integers
    propose: Integers
    next_tokens: Integers
    lengths: Integers
    outputs: Integers
    samples: Integers

    @classmethod
    def of(cls, seqs: Sequence[ScheduledSeq]) -> Self:
        rows = [(*_SCALARS(s), len(s.tokens), s.outputs, s.sampling is not None) for s in seqs]
        return cls(*np.array(rows, np.int64).reshape(-1, len(cls._fields)).T)

    def single_tokens(self, kept: NDArray[np.bool_]) -> "Columns":
        """Those sequences in a drafter's later passes. `starts` are upper bounds, for planning."""
        some = Columns(*(column[kept] for column in self))
        ones = np.ones_like(some.starts)
        starts = some.starts + some.lengths + some.propose - 1
        return some._replace(starts=starts, lengths=ones, outputs=ones, drafts=0 * ones)


class Inputs(NamedTuple, Generic[Array]):
    # The device adds to each of the first four the entry of `Slots.newest` that `carry_indices`
    # names. For a sequence that is not carried, that entry is a zero.
    input_ids: Array
    positions: Array
    starts: Array
    sample_positions: Array  # of the token that an output samples, or NONE
    carry_indices: Array
    # As in `InputBatch`.
    logits_indices: Array
    hidden_indices: Array
    first_local: Array
    query_start_loc: Array
    local_slots: Array
    attention_plans: Array
    # For each sequence.
    slots: Array
    first_tokens: Array  # NONE for padding
    settled_tokens: Array  # its tokens that are not drafts
    first_samples: Array  # its first output that samples, or NONE
    drafts: Array
    propose: Array
    next_tokens: Array
    # For each output.
    output_slots: Array
    depths: Array  # how many drafts come before its token
    has_draft: Array
    scored_tokens: Array  # the prompt token whose logprob it gives, or NONE


class Results(NamedTuple, Generic[Array]):
    tokens: Array  # [sequence, 1 + drafts], ending at the first NONE
    newest: Array  # [sequence, 2 + drafts]: its row of `Slots.newest`
    # [output, 1 + top]: for its own token, and then for the likeliest ones.
    logprob_ids: Array
    logprobs: Array  # float32 bits


@dataclass(frozen=True, eq=False)
class Step:
    """Views of the static buffers at one shape."""

    shape: StepShape
    inputs: Inputs[Tensor]
    results: Results[Tensor]
    slots: Slots
    planners: AttentionPlanners
    carried_part: Tensor
    long_prompts: tuple[LongPrompt, ...] = ()
    max_seq_len: int | None = None

    def resolve_carried(self) -> None:
        self.carried_part.add_(self.slots.newest.view(-1)[self.inputs.carry_indices])

    def batch(self) -> InputBatch:
        inputs, view = self.inputs, self.planners.view
        return InputBatch(
            input_ids=inputs.input_ids,
            logits_indices=inputs.logits_indices,
            hidden_indices=inputs.hidden_indices,
            first_local=inputs.first_local,
            positions=inputs.positions,
            query_start_loc=inputs.query_start_loc,
            slots=inputs.local_slots,
            block_tables=self.slots.block_tables,
            attention_plans=view(inputs.attention_plans),
            long_prompts=self.long_prompts,
            short_plans=view(inputs.attention_plans, short=True) if self.long_prompts else {},
            max_seq_len=self.max_seq_len,
        )


class StepBuffers:
    """Steps of every shape share them."""

    def __init__(
        self,
        largest: StepShape,
        slots: Slots,
        planner_for: Callable[[AttentionShape], AttentionPlanners],
        dp_rank: int,
    ) -> None:
        self._slots, self._dp_rank, device = slots, dp_rank, slots.newest.device
        # Without drafts a context is split further, so that plan may be the larger.
        words = _input_places(largest, planner_for(largest.attention))[1]
        words += planner_for(largest.attention._replace(decode_query_len=1)).words
        self._host = np.zeros(words, np.int32)
        self._inputs = torch.zeros(words, dtype=torch.int32, device=device)
        self.results = self._inputs.new_zeros(
            result_words(largest, slots.max_drafts, logprobs=True)
        )
        # Not a method, whose cache would keep these buffers alive in a reference cycle.
        views = functools.partial(
            _views, self._host, self._inputs, self.results, slots, planner_for
        )
        self._views = functools.lru_cache(_REMEMBERED_SHAPES)(views)

    def write(
        self, shape: StepShape, columns: Columns, seqs: Sequence[ScheduledSeq], upload: Upload
    ) -> Step:
        """`seqs` give the token ids. Without them, the device must fill those in."""
        step, host, carry, words = self._views(shape)
        first_tokens = columns.lengths.cumsum() - columns.lengths
        spare, width = self._slots.spare, self._slots.newest.shape[1]
        zero = (spare + 1) * width
        # Where each sequence's position is in `newest`. Its tokens follow that.
        newest = np.where(columns.carried, columns.slots * width, zero)
        starts = np.where(columns.carried, 0, columns.starts)
        host.carry_indices[:] = zero

        seq, offset = spread(columns.lengths)
        fill(host.input_ids, list(chain.from_iterable(s.tokens for s in seqs)) or 0 * seq, NONE)
        fill(carry.input_ids, np.where(columns.carried[seq], newest[seq] + 1 + offset, zero), zero)
        fill(host.hidden_indices, np.arange(len(seq)), NONE)

        local = columns.dp_ranks == self._dp_rank
        lengths, is_local = columns.lengths[local], local[seq]
        fill(host.positions, (starts[seq] + offset)[is_local], 0)
        fill(carry.positions, newest[seq][is_local], zero)
        host.first_local[0] = columns.lengths[columns.dp_ranks < self._dp_rank].sum()
        fill(host.query_start_loc, lengths.cumsum() - lengths, int(lengths.sum()))
        fill(host.local_slots, columns.slots[local], 0)
        planned = (lengths, columns.starts[local], columns.slots[local])
        if long_prompts := step.planners.write(host.attention_plans, *planned):
            step = replace(step, long_prompts=long_prompts)
        if shape.prefill and not shape.captured:
            longest = (columns.starts[local] + lengths).max(initial=1)
            step = replace(step, max_seq_len=int(longest))

        end_outputs = columns.outputs.cumsum()
        fill(host.starts, starts, 0)
        fill(carry.starts, newest, zero)
        fill(host.slots, columns.slots, spare)
        fill(host.first_tokens, first_tokens, NONE)
        fill(host.settled_tokens, columns.lengths - columns.drafts, 0)
        fill(
            host.first_samples,
            np.where(columns.samples, end_outputs - 1 - columns.drafts, NONE),
            NONE,
        )
        fill(host.drafts, columns.drafts, 0)
        fill(host.propose, columns.propose, 0)
        fill(host.next_tokens, columns.next_tokens, 0)

        seq, offset = spread(columns.outputs)
        later = columns.outputs[seq] - 1 - offset
        token, depth = columns.lengths[seq] - 1 - later, columns.drafts[seq] - later
        samples = (columns.samples[seq] > 0) & (depth >= 0)
        fill(host.logits_indices, first_tokens[seq] + token, NONE)
        fill(host.sample_positions, np.where(samples, starts[seq] + token + 1, NONE), NONE)
        fill(carry.sample_positions, newest[seq], zero)
        fill(host.output_slots, np.where(samples, columns.slots[seq], spare), spare)
        fill(host.depths, depth.clip(0), 0)
        fill(host.has_draft, samples & (later > 0), 0)
        host.scored_tokens[:] = NONE
        for each, end in zip(seqs, end_outputs.tolist(), strict=False):
            if each.scored and each.context:
                following = each.scored_tokens()
                host.scored_tokens[end - each.outputs :][: len(following)] = following

        upload.put(self._inputs, self._host[:words])
        return step


def result_words(shape: StepShape, max_drafts: int, *, logprobs: bool) -> int:
    sizes = [rows * width for rows, width in _result_shapes(shape, max_drafts)]
    return sum(sizes if logprobs else sizes[:2])


def view_results(buffer: Array, shape: StepShape, max_drafts: int) -> Results[Array]:
    """A buffer that ends before the logprobs gives empty ones."""
    views, start = [], 0
    for rows, width in _result_shapes(shape, max_drafts):
        part, start = buffer[start : start + rows * width], start + rows * width
        views.append(part.reshape(rows, len(part) // rows))
    return Results(*views)


def _result_shapes(shape: StepShape, max_drafts: int) -> list[tuple[int, int]]:
    logprobs = (shape.outputs, 1 + MAX_TOP_LOGPROBS)
    return [(shape.seqs, 1 + max_drafts), (shape.seqs, 2 + max_drafts), logprobs, logprobs]


def _input_places(shape: StepShape, planner: AttentionPlanners) -> tuple[list[slice], int]:
    carried = (shape.tokens, shape.local_tokens, shape.seqs, shape.outputs)
    batch = (shape.outputs, shape.tokens, 1, shape.local_seqs + 1, shape.local_seqs, planner.words)
    carry = aligned_slices(carried)[1]
    return aligned_slices([*carried, carry, *batch, *[shape.seqs] * 7, *[shape.outputs] * 4])


def _views(
    host: NDArray[np.int32],
    inputs: Tensor,
    results: Tensor,
    slots: Slots,
    planner_for: Callable[[AttentionShape], AttentionPlanners],
    shape: StepShape,
) -> tuple[Step, Inputs[NDArray[Any]], Inputs[NDArray[Any]], int]:
    """The step, the host's copy of its inputs, their carry indices by name, and its size."""
    places, words = _input_places(shape, planner := planner_for(shape.attention))
    assert words <= len(host), "a shape is larger than the largest"
    on_device, on_host = (
        Inputs(*(inputs[at] for at in places)),
        Inputs(*(host[at] for at in places)),
    )
    carried_part = inputs[: len(on_host.carry_indices)]
    step = Step(
        shape,
        on_device,
        view_results(results, shape, slots.max_drafts),
        slots,
        planner,
        carried_part,
    )
    return step, on_host, Inputs(*(on_host.carry_indices[at] for at in places)), words
