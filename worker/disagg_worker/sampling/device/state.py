"""The base of every part of the GPU's sampler that keeps something for each slot."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from disagg_worker.batch.slots import Slots
from disagg_worker.batch.step import Inputs
from disagg_worker.batch.upload import Upload
from disagg_worker.core.sequence import NONE, ScheduledSeq


class Rows(NamedTuple):
    """For each of some rows of logits. One that samples nothing is in the spare slot."""

    # Their place among the step's rows.
    part: slice
    slots: Tensor
    # Of the token to sample.
    positions: Tensor
    inputs: Inputs[Tensor]

    @property
    def depths(self) -> Tensor:
        return self.inputs.depths[self.part]

    def drafts(self) -> Tensor:
        """Returns the draft of each row's token, or NONE."""
        ids = self.inputs.input_ids
        following = (self.inputs.logits_indices[self.part] + 1).clamp(max=len(ids) - 1)
        return torch.where(self.inputs.has_draft[self.part] > 0, ids[following], NONE)

    def earlier_drafts(self, most: int) -> Tensor:
        """Returns the [row, most] drafts that come before each row's token, after any NONEs."""
        back = torch.arange(most - 1, -1, -1, device=self.slots.device)
        tokens = (self.inputs.logits_indices[self.part, None] - back).clamp(min=0)
        return torch.where(back < self.depths[:, None], self.inputs.input_ids[tokens], NONE)


class SlotState(ABC):
    """Its work runs only in steps that have an `active` slot, so most steps pay nothing for it."""

    def __init__(self, slots: Slots, vocab_size: int) -> None:
        self.active: set[int] = set()
        self._slots, self._vocab_size = slots, vocab_size

    @abstractmethod
    def is_wanted(self, seq: ScheduledSeq) -> bool: ...

    @abstractmethod
    def load(self, seq: ScheduledSeq, upload: Upload) -> None:
        """Writes the request's slot. For one that does not want it, that must change no token."""

    def _table(self, fill: float, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocates a row for each slot and the spare one."""
        size = (self._slots.count + 1, *shape)
        return torch.full(size, fill, dtype=dtype, device=self._slots.newest.device)


class FollowsHistory(SlotState):
    @abstractmethod
    def advance(self, slots: Tensor, tokens: Tensor) -> None:
        """Takes in each sequence's new tokens, which end at the first NONE."""
