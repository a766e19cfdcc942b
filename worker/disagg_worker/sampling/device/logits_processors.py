"""Logits processors on a GPU. To add one, write its class and list it in `DeviceSampler`."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from disagg_api.errors import RequestError
from disagg_api.sizes import ceil_div
from disagg_worker.batch.slots import Slots
from disagg_worker.batch.upload import Upload
from disagg_worker.core.scheduler_config import (
    MAX_BAD_WORD_TOKENS,
    MAX_BAD_WORDS,
    MAX_LOGIT_BIASES,
    MAX_STOP_TOKENS,
)
from disagg_worker.core.sequence import NONE, LogitsParams, ScheduledSeq
from disagg_worker.sampling.device.state import FollowsHistory, Rows, SlotState
from disagg_worker.sampling.grammar_matcher import matcher_of

_DEFAULTS = LogitsParams()
_INT32_MAX = 2**31 - 1


def params_of(seq: ScheduledSeq) -> LogitsParams:
    return seq.request.logits_params or _DEFAULTS


class LogitsProcessor(SlotState):
    @abstractmethod
    def apply(self, logits: Tensor, rows: Rows) -> None:
        """Changes float32 logits in place. It masks with minus infinity, and keeps any NaN."""


class MinTokens(LogitsProcessor):
    def __init__(self, slots: Slots, vocab_size: int) -> None:
        super().__init__(slots, vocab_size)
        self._lengths = self._table(0, dtype=torch.int32)
        self._stops = self._table(NONE, MAX_STOP_TOKENS, dtype=torch.int64)

    def is_wanted(self, seq: ScheduledSeq) -> bool:
        return bool(seq.request.banned_at(seq.settled))

    def load(self, seq: ScheduledSeq, upload: Upload) -> None:
        upload.put_at(self._lengths, [seq.slot], [min(seq.request.min_length, _INT32_MAX)])
        upload.put_at(self._stops, [seq.slot], _row(seq.request.stop_tokens, MAX_STOP_TOKENS, NONE))

    def apply(self, logits: Tensor, rows: Rows) -> None:
        stops = self._stops[rows.slots]
        banned = (stops >= 0) & (rows.positions < self._lengths[rows.slots])[:, None]
        logits.scatter_add_(1, stops.clamp(min=0), _mask_of(banned))


class AllowedTokens(LogitsProcessor):
    def __init__(self, slots: Slots, vocab_size: int) -> None:
        super().__init__(slots, vocab_size)
        self._banned = self._table(0, ceil_div(vocab_size, 8), dtype=torch.uint8)

    def is_wanted(self, seq: ScheduledSeq) -> bool:
        return bool(params_of(seq).allowed_token_ids)

    def load(self, seq: ScheduledSeq, upload: Upload) -> None:
        banned = np.full(self._vocab_size, self.is_wanted(seq))
        banned[list(params_of(seq).allowed_token_ids)] = False
        upload.put_at(self._banned, [seq.slot], np.packbits(banned, bitorder="little")[None])

    def apply(self, logits: Tensor, rows: Rows) -> None:
        logits.add_(_mask_of(_unpacked(self._banned[rows.slots], self._vocab_size)))


class BadWords(LogitsProcessor, FollowsHistory):
    def __init__(self, slots: Slots, vocab_size: int) -> None:
        super().__init__(slots, vocab_size)
        # Each word, and the latest generated tokens, with NONEs before them.
        self._words = self._table(NONE, MAX_BAD_WORDS, MAX_BAD_WORD_TOKENS, dtype=torch.int32)
        self._recent = self._table(NONE, MAX_BAD_WORD_TOKENS - 1, dtype=torch.int32)

    def is_wanted(self, seq: ScheduledSeq) -> bool:
        return bool(params_of(seq).bad_words)

    def load(self, seq: ScheduledSeq, upload: Upload) -> None:
        words, width = np.full(self._words.shape[1:], NONE), self._recent.shape[1]
        for row, word in zip(words, params_of(seq).bad_words, strict=False):
            row[-len(word) :] = word
        recent = seq.history(max(seq.request.prompt_length, seq.settled - width), seq.settled)
        upload.put_at(self._words, [seq.slot], words[None])
        upload.put_at(self._recent, [seq.slot], [[*[NONE] * (width - len(recent)), *recent]])

    def apply(self, logits: Tensor, rows: Rows) -> None:
        recent = _shifted(self._recent[rows.slots], rows.earlier_drafts(self._slots.max_drafts))
        words = self._words[rows.slots]
        starts, lasts = words[..., :-1], words[..., -1]
        banned = ((starts == recent[:, None]) | (starts == NONE)).all(2) & (lasts >= 0)
        logits.scatter_add_(1, lasts.clamp(min=0).long(), _mask_of(banned))

    def advance(self, slots: Tensor, tokens: Tensor) -> None:
        self._recent[slots] = _shifted(self._recent[slots], tokens)


def _shifted(recent: Tensor, new: Tensor) -> Tensor:
    """Appends each row's new tokens, wherever the NONEs among them are, and keeps its width."""
    joined = torch.cat([recent, new.to(recent.dtype)], dim=1)
    order = (joined != NONE).int().argsort(dim=1, stable=True)
    return joined.gather(1, order[:, new.shape[1] :])


class LogitBias(LogitsProcessor):
    def __init__(self, slots: Slots, vocab_size: int) -> None:
        super().__init__(slots, vocab_size)
        self._tokens = self._table(0, MAX_LOGIT_BIASES, dtype=torch.int64)
        self._biases = self._table(0, MAX_LOGIT_BIASES)

    def is_wanted(self, seq: ScheduledSeq) -> bool:
        return bool(params_of(seq).logit_bias)

    def load(self, seq: ScheduledSeq, upload: Upload) -> None:
        biases = params_of(seq).logit_bias
        upload.put_at(self._tokens, [seq.slot], _row(list(biases), MAX_LOGIT_BIASES, 0))
        upload.put_at(self._biases, [seq.slot], _row(list(biases.values()), MAX_LOGIT_BIASES, 0))

    def apply(self, logits: Tensor, rows: Rows) -> None:
        logits.scatter_add_(1, self._tokens[rows.slots], self._biases[rows.slots])


class Penalties(LogitsProcessor, FollowsHistory):
    """Repetition, frequency and presence penalties."""

    def __init__(self, slots: Slots, vocab_size: int) -> None:
        super().__init__(slots, vocab_size)
        # Twice the times that each token was generated, plus 1 if it is in the prompt.
        self._counts = self._table(0, vocab_size, dtype=torch.int32)
        self._factors = self._table(0, 3)
        self._factors[:, 0] = 1

    def is_wanted(self, seq: ScheduledSeq) -> bool:
        return params_of(seq).has_penalties

    def load(self, seq: ScheduledSeq, upload: Upload) -> None:
        params = params_of(seq)
        factors = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        upload.put_at(self._factors, [seq.slot], [factors])
        if params.has_penalties:
            prompt, answer = np.split(seq.history(0, seq.settled), [seq.request.prompt_length])
            counts = 2 * np.bincount(answer, minlength=self._vocab_size)
            counts[prompt] += 1
            upload.put_at(self._counts, [seq.slot], counts[None])

    def apply(self, logits: Tensor, rows: Rows) -> None:
        counts, drafts = self._counts[rows.slots], rows.earlier_drafts(self._slots.max_drafts)
        counts.scatter_add_(1, drafts.clamp(min=0).long(), 2 * (drafts >= 0).int())
        repetition, frequency, presence = self._factors[rows.slots, :, None].unbind(1)
        factors = torch.where(counts > 0, repetition, 1)
        logits.copy_(torch.where(logits > 0, logits / factors, logits * factors))
        logits.sub_((counts >> 1) * frequency).sub_((counts > 1) * presence)

    def advance(self, slots: Tensor, tokens: Tensor) -> None:
        places = slots[:, None].long() * self._vocab_size + tokens.clamp(min=0)
        self._counts.view(-1).index_add_(0, places.flatten(), 2 * (tokens >= 0).int().flatten())


class GrammarMask(LogitsProcessor):
    def __init__(self, slots: Slots, vocab_size: int, max_outputs: int) -> None:
        super().__init__(slots, vocab_size)
        self._constrained = self._table(False, dtype=torch.bool)
        self._masks = slots.newest.new_zeros(
            max_outputs, ceil_div(vocab_size, 8), dtype=torch.uint8
        )

    def is_wanted(self, seq: ScheduledSeq) -> bool:
        return params_of(seq).grammar is not None

    def load(self, seq: ScheduledSeq, upload: Upload) -> None:
        upload.put_at(self._constrained, [seq.slot], [self.is_wanted(seq)])

    def write(self, seq: ScheduledSeq, first_row: int, upload: Upload) -> RequestError | None:
        """Computes a resolved sequence's bitmasks. Where the grammar fails, no token is allowed."""
        masks, failure = np.zeros((1 + seq.drafts, self._masks.shape[1]), np.uint8), None
        try:
            for index, allowed in enumerate(matcher_of(seq).masks(seq, self._vocab_size)):
                masks[index] = np.packbits(allowed, bitorder="little")
        except RequestError as error:
            failure = error.with_traceback(None)
        upload.put_at(self._masks, range(first_row, first_row + len(masks)), masks)
        return failure

    def apply(self, logits: Tensor, rows: Rows) -> None:
        allowed = _unpacked(self._masks[rows.part], self._vocab_size)
        logits.add_(_mask_of(~allowed & self._constrained[rows.slots, None]))


class MinP(LogitsProcessor):
    def __init__(self, slots: Slots, vocab_size: int) -> None:
        super().__init__(slots, vocab_size)
        # How far behind the best logit another may be.
        self._gaps = self._table(-math.inf)

    def is_wanted(self, seq: ScheduledSeq) -> bool:
        return bool(params_of(seq).min_p and seq.sampling and seq.sampling.temperature)

    def load(self, seq: ScheduledSeq, upload: Upload) -> None:
        gap = -math.inf
        if seq.sampling and self.is_wanted(seq):
            gap = max(seq.sampling.temperature * math.log(params_of(seq).min_p), -1e38)
        upload.put_at(self._gaps, [seq.slot], [gap])

    def apply(self, logits: Tensor, rows: Rows) -> None:
        least = logits.amax(1) + self._gaps[rows.slots]
        logits.masked_fill_(logits < least[:, None], -math.inf)


def _unpacked(bitmasks: Tensor, width: int) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=bitmasks.device)
    return (bitmasks[:, :, None] >> shifts).flatten(1)[:, :width] & 1 == 1


def _mask_of(banned: Tensor) -> Tensor:
    return torch.zeros_like(banned, dtype=torch.float32).masked_fill_(banned, -math.inf)


def _row(values: Sequence[float], width: int, padding: int) -> list[list[float]]:
    return [[*values, *[padding] * (width - len(values))]]
