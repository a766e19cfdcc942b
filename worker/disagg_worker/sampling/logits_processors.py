"""Logits processors on the host, in vLLM's order: bans, bias, penalties, grammar, then min-p."""

import math
from array import array
from collections import Counter
from dataclasses import replace

import numpy as np

from disagg_worker.core.sequence import LogitsParams, ScheduledSeq
from disagg_worker.sampling.grammar_matcher import matcher_of
from disagg_worker.sampling.gumbel import Floats
from disagg_worker.sampling.state import state_of


def process(logits: Floats, seq: ScheduledSeq, position: int) -> Floats:
    """Returns the logits to sample from. Raises RequestError if the grammar fails.

    A sequence's positions must come in order, each after its draft was accepted."""
    if (params := seq.request.logits_params) is None:
        return logits
    processors = state_of(seq, _Processors, lambda: _Processors(params, seq.request.prompt_length))
    return processors.apply(logits, seq, position)


class _Processors:
    def __init__(self, params: LogitsParams, prompt_length: int) -> None:
        self._params = params
        self._alters = replace(params, logprobs=None, prompt_logprobs=None) != LogitsParams()
        self._allowed = np.array(params.allowed_token_ids, np.int64)
        self._bad_words = BadWords(params, prompt_length) if params.bad_words else None
        self._biased = np.fromiter(params.logit_bias, np.int64)
        self._biases = np.fromiter(params.logit_bias.values(), np.float32)
        self._penalties = Penalties(params, prompt_length) if params.has_penalties else None

    def apply(self, logits: Floats, seq: ScheduledSeq, position: int) -> Floats:
        if not self._alters:
            return logits
        if len(self._allowed):
            kept, logits = logits[self._allowed], np.full_like(logits, -np.inf)
            logits[self._allowed] = kept
        else:
            logits = logits.copy()
        if self._bad_words is not None:
            self._bad_words.apply(logits, seq, position)
        logits[self._biased] += self._biases
        if self._penalties is not None:
            self._penalties.apply(logits, seq, position)
        if self._params.grammar is not None:
            np.putmask(logits, ~matcher_of(seq).allowed(seq, position, len(logits)), -np.inf)
        if self._params.min_p and seq.sampling and (temperature := seq.sampling.temperature):
            with np.errstate(over="ignore"):
                least = logits.max() + temperature * math.log(self._params.min_p)
            np.putmask(logits, logits < least, -np.inf)
        return logits


class BadWords:
    def __init__(self, params: LogitsParams, prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self._longest = max(map(len, params.bad_words))
        # The tokens that are banned after each run of tokens.
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for word in params.bad_words:
            self._endings.setdefault(word[:-1], []).append(word[-1])

    def apply(self, logits: Floats, seq: ScheduledSeq, position: int) -> None:
        recent = seq.history(max(self._prompt_length, position - self._longest + 1), position)
        for start in range(len(recent) + 1):
            if banned := self._endings.get(tuple(recent[start:])):
                logits[banned] = -np.inf


class Penalties:
    """Repetition, frequency and presence penalties. Only the logits of seen tokens are touched."""

    def __init__(self, params: LogitsParams, prompt_length: int) -> None:
        self._params, self._prompt_length = params, prompt_length
        self._restart()

    def apply(self, logits: Floats, seq: ScheduledSeq, position: int) -> None:
        self._count(seq, position)
        params = self._params
        tokens, counts = np.array(self._tokens), np.array(self._counts)
        values, factor = logits[tokens], params.repetition_penalty
        values = np.where(values > 0, values / factor, values * factor)
        values -= counts * params.frequency_penalty
        values -= np.sign(counts) * params.presence_penalty
        logits[tokens] = values

    def _restart(self) -> None:
        # Only the repetition penalty knows of the prompt.
        self._position = self._prompt_length if self._params.repetition_penalty == 1 else 0
        self._places: dict[int, int] = {}
        self._tokens = array("q")
        # How often each was generated.
        self._counts = array("f")

    def _count(self, seq: ScheduledSeq, position: int) -> None:
        if position < self._position:
            self._restart()  # A step was dropped, and the drafts that it accepted with it.
        for token in dict.fromkeys(seq.history(self._position, position)):
            if token not in self._places:
                self._places[token] = len(self._tokens)
                self._tokens.append(token)
                self._counts.append(0)
        generated = seq.history(max(self._position, self._prompt_length), position)
        for token, count in Counter(generated).items():
            self._counts[self._places[token]] += count
        self._position = position
