"""The rules of `acceptance.py`, as tensor code for a GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from disagg_worker.batch.slots import Slots
from disagg_worker.batch.upload import Upload
from disagg_worker.core.sequence import NONE, ScheduledSeq
from disagg_worker.ops.interface import SamplingTensors
from disagg_worker.ops.torch.sampling import draw, keys_of, probabilities, uniform
from disagg_worker.sampling.device.sampler import DeviceAcceptance
from disagg_worker.sampling.device.state import FollowsHistory, Rows
from disagg_worker.spec_decode.acceptance import Purpose, thinks_after

if TYPE_CHECKING:
    from disagg_api.spec.speculation import Relaxed, Speculation


def device_acceptance_for(
    spec: Speculation, slots: Slots, vocab_size: int
) -> DeviceAcceptance | None:
    if not slots.max_drafts or spec.acceptance == "exact":
        return None
    if spec.acceptance == "rejection":
        return DeviceRejectionSampler(slots, vocab_size)
    return DeviceRelaxedAcceptance(slots, vocab_size, spec.relaxed)


class DeviceRejectionSampler(DeviceAcceptance):
    def __init__(self, slots: Slots, vocab_size: int) -> None:
        super().__init__(slots, vocab_size)
        self._draft_probs = self._table(0, slots.max_drafts, vocab_size)
        # The position of the draft that each of those is for, or NONE.
        self._positions = self._table(NONE, slots.max_drafts, dtype=torch.int32)

    def is_wanted(self, seq: ScheduledSeq) -> bool:
        return bool(seq.sampling and seq.sampling.temperature)

    def load(self, seq: ScheduledSeq, upload: Upload) -> None:
        upload.put_at(self._positions, [seq.slot], [[NONE] * self._slots.max_drafts])

    def drafted(self, logits: Tensor, rows: Rows, params: SamplingTensors, depth: int) -> None:
        self._draft_probs[rows.slots, depth - 1] = probabilities(logits, params)
        is_drawn = (params.temperatures > 0) & logits.amax(1).isfinite()
        self._positions[rows.slots, depth - 1] = torch.where(is_drawn, rows.positions, NONE)

    def decide(self, logits: Tensor, rows: Rows, params: SamplingTensors, picks: Tensor) -> Tensor:
        drafts, depths = rows.drafts(), rows.depths.clamp(max=self._slots.max_drafts - 1)
        p, q = probabilities(logits, params), self._draft_probs[rows.slots, depths]
        index = drafts.clamp(min=0).long()[:, None]
        chance = uniform(keys_of(params, Purpose.TEST))
        passes = chance * q.gather(1, index)[:, 0] < p.gather(1, index)[:, 0]
        residual = (p - q).clamp(min=0)
        weights = torch.where(residual.amax(1, keepdim=True) > 0, residual, p)
        decided = torch.where(passes, drafts, draw(weights, keys_of(params, Purpose.REPLACEMENT)))
        applies = (drafts >= 0) & (self._positions[rows.slots, depths] == rows.positions)
        return torch.where(applies, decided, picks)


class DeviceRelaxedAcceptance(DeviceAcceptance, FollowsHistory):
    def __init__(self, slots: Slots, vocab_size: int, spec: Relaxed) -> None:
        super().__init__(slots, vocab_size)
        self._spec = spec
        self._thinking = self._table(False, dtype=torch.bool)

    def is_wanted(self, seq: ScheduledSeq) -> bool:
        return True

    def load(self, seq: ScheduledSeq, upload: Upload) -> None:
        thinking = thinks_after(seq.history(0, seq.settled), False, self._spec)
        upload.put_at(self._thinking, [seq.slot], [thinking])

    def advance(self, slots: Tensor, tokens: Tensor) -> None:
        self._thinking[slots] = self._after(tokens, self._thinking[slots])

    def decide(self, logits: Tensor, rows: Rows, params: SamplingTensors, picks: Tensor) -> Tensor:
        drafts = rows.drafts()
        index = drafts.clamp(min=0).long()[:, None]
        own, ids = logits.gather(1, index), torch.arange(logits.shape[1], device=logits.device)
        ahead = ((logits > own) | ((logits == own) & (ids < index))).sum(1)
        weights = (logits - logits.amax(1, keepdim=True)).exp()
        behind = (1 - weights.gather(1, index)[:, 0]) / weights.sum(1)
        is_near = (
            (own[:, 0] > -torch.inf) & (ahead < self._spec.top_k) & (behind <= self._spec.delta)
        )
        earlier = rows.earlier_drafts(self._slots.max_drafts)
        thinking = self._after(earlier, self._thinking[rows.slots])
        return torch.where((drafts >= 0) & thinking & is_near, drafts, picks)

    def _after(self, tokens: Tensor, thinking: Tensor) -> Tensor:
        begin, end = self._spec.begin_thinking_token, self._spec.end_thinking_token
        assert begin is not None
        assert end is not None
        for column in tokens.unbind(1):
            thinking = (column == begin) | (thinking & (column != end))
        return thinking
