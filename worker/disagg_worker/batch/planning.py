"""Attention's planning on the host, which happens outside any CUDA graph."""

from collections.abc import Mapping
from itertools import starmap
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from disagg_worker.batch.input_batch import Integers, LongPrompt, aligned_slices

# From about here, expanding MLA's cached latents costs less arithmetic than attending over them.
LONG_PROMPT_TOKENS = 192
# With fewer query-key pairs, a prompt's own launches cost more than a faster kernel saves.
LONG_PROMPT_PAIRS = 1 << 20


class AttentionShape(NamedTuple):
    """The padded local sizes of a batch."""

    tokens: int
    seqs: int
    # The most tokens that a decoding sequence has, with its drafts.
    decode_query_len: int
    # Whether a sequence may have more.
    prefill: bool


class AttentionPlanner(Protocol):
    """What an attention back end's `attention_planner(shape)` returns."""

    @property
    def words(self) -> int:
        """The size of a plan, in int32 values."""

    def write(self, plan: NDArray[np.int32], query_lens: Integers, seq_lens: Integers) -> None:
        """`seq_lens` may be too high by the drafts that a running step rejects."""

    def view(self, plan: Tensor) -> object:
        """Returns its entry of `attention_plans`, over the device's copy of what `write` fills."""


class AttentionPlanners:
    """Every back end's planner for one shape, with their plans end to end in one buffer."""

    def __init__(self, planners: Mapping[str, AttentionPlanner], shape: AttentionShape) -> None:
        self._planners = planners
        self._places, self._words = aligned_slices(each.words for each in planners.values())
        # A second set of plans leaves out the long prompts.
        self.words = self._words * (2 if shape.tokens >= LONG_PROMPT_TOKENS else 1)

    def write(
        self, buffer: NDArray[np.int32], query_lens: Integers, starts: Integers, slots: Integers
    ) -> tuple[LongPrompt, ...]:
        """Plans those sequences, and returns the long prompts among them."""
        self._write(buffer, query_lens, starts + query_lens)
        if (short := _count_short(query_lens, starts)) == len(query_lens):
            return ()
        self._write(buffer[self._words :], query_lens[:short], (starts + query_lens)[:short])
        columns = np.column_stack([query_lens.cumsum() - query_lens, query_lens, starts, slots])
        return tuple(starmap(LongPrompt, columns[short:].tolist()))

    def view(self, buffer: Tensor, *, short: bool = False) -> dict[str, object]:
        own = buffer[self._words :] if short else buffer
        places = zip(self._planners.items(), self._places, strict=True)
        return {name: planner.view(own[place]) for (name, planner), place in places}

    def _write(self, buffer: NDArray[np.int32], query_lens: Integers, seq_lens: Integers) -> None:
        for planner, place in zip(self._planners.values(), self._places, strict=True):
            planner.write(buffer[place], query_lens, seq_lens)


def is_long(query_lens: Integers, starts: Integers) -> NDArray[np.bool_]:
    pairs = query_lens * (starts + query_lens)
    return (query_lens >= LONG_PROMPT_TOKENS) & (pairs >= LONG_PROMPT_PAIRS)


def _count_short(query_lens: Integers, starts: Integers) -> int:
    """The scheduler puts the largest chunks last. They all count from the first long one on."""
    if not len(query_lens) or query_lens[-1] < LONG_PROMPT_TOKENS:
        return len(query_lens)
    in_last_run = np.minimum.accumulate(query_lens[::-1])[::-1] >= LONG_PROMPT_TOKENS
    return int(np.flatnonzero(in_last_run & is_long(query_lens, starts)).min(initial=len(starts)))
