"""MTP, EAGLE3 and draft-model drafting on a GPU, which never tells the host what it accepted.

The first pass runs over all the target's tokens, rejected drafts too. What it caches for those
lies beyond the newest token, and is written again before anything reads it. Each later pass has
one token for each sequence that wants more drafts.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from disagg_worker.batch.input_batch import InputBatch
from disagg_worker.batch.slots import Slots
from disagg_worker.batch.step import Step
from disagg_worker.core.sequence import NONE, ForwardMode
from disagg_worker.sampling.device.sampler import Stage


class DeviceDrafter:
    def __init__(
        self,
        forward: Callable[[ForwardMode, InputBatch], Tensor],
        sample: Callable[[Tensor, Step, int], None],
        modes: Sequence[ForwardMode],
        slots: Slots,
        *,
        looks_ahead: bool,
    ) -> None:
        """`sample` leaves the drafts of one depth in the slots of every rank."""
        self._forward, self._sample, self._modes, self._slots = forward, sample, modes, slots
        # A head takes each position's hidden state and the token after it, so its first pass
        # already makes a draft. A draft model's first pass only fills its KV cache.
        self.drafts_in_first_pass = int(looks_ahead)
        # For each slot, the row of the first pass that made its draft.
        self._last_rows = torch.zeros_like(slots.positions)

    def first_pass(self, step: Step) -> None:
        batch, inputs, slots = step.batch(), step.inputs, self._slots
        if not self.drafts_in_first_pass:
            self._forward(
                ForwardMode.DRAFT, replace(batch, logits_indices=batch.logits_indices[:1])
            )
            return
        last = inputs.first_tokens + slots.positions[inputs.slots] - 1 - inputs.starts
        last = torch.where(inputs.first_tokens >= 0, last, NONE)
        # One entry more, for the padding to write to.
        following = torch.cat([batch.input_ids[1:].clamp(min=0), batch.input_ids.new_zeros(2)])
        following[last] = slots.tokens[inputs.slots, 0]
        shifted = torch.where(batch.input_ids >= 0, following[:-1], NONE)
        self._last_rows[inputs.slots] = last
        batch = replace(batch, input_ids=shifted, logits_indices=last)
        self._sample(self._forward(ForwardMode.DRAFT, batch), step, 1)

    def later_passes(self, drafts: int) -> Iterator[tuple[object, Stage]]:
        """Yields the stages that make the rest of so many drafts, with their graphs' keys."""
        for depth in range(1 + self.drafts_in_first_pass, 1 + drafts):
            yield ("draft", depth), partial(self._later_pass, depth=depth)

    def _later_pass(self, step: Step, depth: int) -> None:
        batch, inputs, slots = step.batch(), step.inputs, self._slots
        real = inputs.first_tokens >= 0
        # A sequence that has all its drafts has no block for more, so it stays at its position.
        ahead = inputs.propose.clamp(max=depth) - 1 - self.drafts_in_first_pass
        positions, local = slots.positions[inputs.slots] + ahead, batch.local_to_token
        batch = replace(
            batch,
            input_ids=torch.where(real, slots.tokens[inputs.slots, depth - 1], NONE),
            positions=torch.where(local >= 0, positions[local], 0),
        )
        if depth == 2:
            batch = replace(
                batch, hidden_indices=torch.where(real, self._last_rows[inputs.slots], NONE)
            )
        mode = self._modes[min(depth, len(self._modes)) - 1]
        self._sample(self._forward(mode, batch), step, depth)
