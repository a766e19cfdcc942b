"""Applies a request's controls to a row: bias, penalties, grammar, and last min-p.

Top-k and top-p come after all of these, in the sampler. That is vLLM's order.
"""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from disagg_worker.core.sequence import Chunk, Context, Controls
from disagg_worker.sampling.constraint import Constraint
from disagg_worker.sampling.penalties import Penalties, has_penalties
from disagg_worker.sampling.rows import Row, context_of, note
from disagg_worker.sampling.sampler import Floats


class Steering:
    """A request's note. Its rows must come in order, each after its draft was accepted."""

    def __init__(self, context: Context) -> None:
        assert context.controls is not None
        controls = context.controls
        self.logprobs = controls.logprobs
        self._alters = replace(controls, logprobs=None, prompt_logprobs=None) != Controls()
        self._min_p = controls.min_p
        self._biased = np.fromiter(controls.logit_bias, np.int64)
        self._biases = np.fromiter(controls.logit_bias.values(), np.float32)
        self._penalties = (
            Penalties(controls, context.prompt_length) if has_penalties(controls) else None
        )
        # `Grammars.prepare` has made it, before the request was admitted.
        self.constraint = cast(Constraint, context.notes[Constraint]) if controls.grammar else None

    @property
    def needs_logits(self) -> bool:
        return self._alters or self.logprobs is not None

    def steer(self, logits: Floats, row: Row) -> Floats:
        """Leaves `logits` as they are. Raises RequestError if the grammar fails."""
        if not self._alters:
            return logits
        logits = logits.copy()
        logits[self._biased] += self._biases
        if self._penalties is not None:
            self._penalties.apply(logits, row.chunk, row.position)
        if self.constraint is not None:
            self.constraint.apply(logits, row.chunk, row.position)
        if self._min_p and (temperature := row.sampling.temperature):
            with np.errstate(over="ignore"):
                least = logits.max() + temperature * math.log(self._min_p)
            np.putmask(logits, logits < least, -np.inf)
        return logits


def steering_of(chunk: Chunk) -> Steering | None:
    """None if a device's own sampler would do for this chunk's tokens."""
    if chunk.context is None or chunk.context.controls is None or chunk.sampling is None:
        return None
    steering = note(chunk, Steering, lambda: Steering(context_of(chunk)))
    return steering if steering.needs_logits else None
