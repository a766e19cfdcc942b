"""The repetition, frequency and presence penalties, in that order."""

from array import array
from collections import Counter

import numpy as np

from disagg_worker.core.sequence import LogitsParams, ScheduledSeq
from disagg_worker.sampling.gumbel import Floats
from disagg_worker.sampling.history import history


def has_penalties(controls: LogitsParams) -> bool:
    return controls.repetition_penalty != 1 or bool(
        controls.frequency_penalty or controls.presence_penalty
    )


class Penalties:
    """Counts each token once, and touches only the logits of those that it has met."""

    def __init__(self, controls: LogitsParams, prompt_length: int) -> None:
        self._controls, self._prompt_length = controls, prompt_length
        self._restart()

    def apply(self, logits: Floats, seq: ScheduledSeq, position: int) -> None:
        self._count(seq, position)
        controls = self._controls
        tokens, counts = np.array(self._tokens), np.array(self._counts)
        values, factor = logits[tokens], controls.repetition_penalty
        values = np.where(values > 0, values / factor, values * factor)
        values -= counts * controls.frequency_penalty
        values -= np.sign(counts) * controls.presence_penalty
        logits[tokens] = values

    def _restart(self) -> None:
        # Only the repetition penalty knows of the prompt.
        self._position = self._prompt_length if self._controls.repetition_penalty == 1 else 0
        self._places: dict[int, int] = {}
        self._tokens = array("q")
        # How often each was generated.
        self._counts = array("f")

    def _count(self, seq: ScheduledSeq, position: int) -> None:
        if position < self._position:
            self._restart()  # A step was thrown away, and the drafts that it accepted with it.
        for token in dict.fromkeys(history(seq, self._position, position)):
            if token not in self._places:
                self._places[token] = len(self._tokens)
                self._tokens.append(token)
                self._counts.append(0)
        generated = history(seq, max(self._position, self._prompt_length), position)
        for token, count in Counter(generated).items():
            self._counts[self._places[token]] += count
        self._position = position
