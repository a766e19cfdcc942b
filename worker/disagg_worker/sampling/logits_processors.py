"""Applies a request's controls to a row: bias, penalties, grammar, and last min-p.

Top-k and top-p come after all of these, in the sampler. That is vLLM's order.
"""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from disagg_worker.core.sequence import LogitsParams, SamplingContext, ScheduledSeq
from disagg_worker.sampling.grammar_matcher import GrammarMatcher
from disagg_worker.sampling.gumbel import Floats
from disagg_worker.sampling.history import SamplePosition, context_of, note
from disagg_worker.sampling.penalties import Penalties, has_penalties


class LogitsProcessors:
    """A request's note. Its rows must come in order, each after its draft was accepted."""

    def __init__(self, context: SamplingContext) -> None:
        assert context.controls is not None
        controls = context.controls
        self.logprobs = controls.logprobs
        self._alters = replace(controls, logprobs=None, prompt_logprobs=None) != LogitsParams()
        self._min_p = controls.min_p
        self._biased = np.fromiter(controls.logit_bias, np.int64)
        self._biases = np.fromiter(controls.logit_bias.values(), np.float32)
        self._penalties = (
            Penalties(controls, context.prompt_length) if has_penalties(controls) else None
        )
        # `Grammars.prepare` has made it, before the request was admitted.
        self.constraint = (
            cast(GrammarMatcher, context.notes[GrammarMatcher]) if controls.grammar else None
        )

    @property
    def needs_logits(self) -> bool:
        return self._alters or self.logprobs is not None

    def steer(self, logits: Floats, row: SamplePosition) -> Floats:
        """Leaves `logits` as they are. Raises RequestError if the grammar fails."""
        if not self._alters:
            return logits
        logits = logits.copy()
        logits[self._biased] += self._biases
        if self._penalties is not None:
            self._penalties.apply(logits, row.seq, row.position)
        if self.constraint is not None:
            self.constraint.apply(logits, row.seq, row.position)
        if self._min_p and (temperature := row.sampling.temperature):
            with np.errstate(over="ignore"):
                least = logits.max() + temperature * math.log(self._min_p)
            np.putmask(logits, logits < least, -np.inf)
        return logits


def processors_of(seq: ScheduledSeq) -> LogitsProcessors | None:
    """None if a device's own sampler would do for this chunk's tokens."""
    if seq.context is None or seq.context.controls is None or seq.sampling is None:
        return None
    processors = note(seq, LogitsProcessors, lambda: LogitsProcessors(context_of(seq)))
    return processors if processors.needs_logits else None
