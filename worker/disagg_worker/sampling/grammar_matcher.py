"""Holds one request to its grammar.

The matcher takes a draft only once it has been accepted, and looks further ahead on a copy. So it
never rolls back, which llguidance cannot do for every grammar.
 The request's stop tokens, the model's and the client's alike, are
allowed just where the grammar is satisfied. So an answer that one of them ends is complete.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from disagg_api.errors import Code, RequestError
from disagg_worker.core.sequence import SamplingContext, ScheduledSeq

if TYPE_CHECKING:
    from llguidance import LLMatcher

# The whole batch waits for a mask. Each earns this much CPU time, and may save up to the second.
MASK_ALLOWANCE_S = 0.02
MASK_SAVINGS_S = 0.5
# llguidance keeps other threads out of Python while it takes tokens.
TOKENS_AT_ONCE = 16
MAX_PROBLEM_CHARS = 300


class GrammarMatcher:
    def __init__(
        self, start: Callable[[], LLMatcher], end_token: int, context: SamplingContext
    ) -> None:
        """`end_token` is the last in llguidance's vocabulary, and none of the model's."""
        self._start, self._end_token = start, end_token
        self._stop_tokens, self._prompt_length = list(context.stop_tokens), context.prompt_length
        self._savings_s = MASK_SAVINGS_S
        self._problem = ""

    def begin(self, generated: Sequence[int]) -> None:
        """Compiles the grammar, and follows the answer so far. That may take seconds."""
        self._matcher, self._position = self._start(), self._prompt_length
        self._take(generated)

    def follow(self, seq: ScheduledSeq, position: int) -> None:
        """Makes the mask for that position, unless it is there."""
        if position < self._position:
            # A step was thrown away, and the drafts that it accepted with it.
            self.begin(seq.history(self._prompt_length, position))
        elif position > self._position and not self._problem:
            began = time.thread_time()
            self._take(seq.history(self._position, position))
            self._charge(time.thread_time() - began)

    def allowed(self, seq: ScheduledSeq, position: int, vocab_size: int) -> NDArray[np.bool_]:
        """Returns the mask for that position. Raises RequestError if the grammar fails there."""
        self.follow(seq, position)
        self.check()
        bits = np.unpackbits(np.frombuffer(self._mask, np.uint8), bitorder="little").view(np.bool_)
        # A model's vocabulary may be padded, or lack some of the tokenizer's tokens.
        allowed, shared = np.zeros(vocab_size, np.bool_), min(vocab_size, self._end_token)
        allowed[:shared] = bits[:shared]
        allowed[self._stop_tokens] = bits[self._end_token]
        if not allowed.any():
            message = (
                "the grammar cannot go on without a token that ends the answer, or cannot end "
                "without one; change stop_token_ids"
            )
            raise RequestError(Code.INVALID_REQUEST, message, "stop_token_ids")
        return allowed

    def masks(self, seq: ScheduledSeq, vocab_size: int) -> Iterator[NDArray[np.bool_]]:
        """Yields the mask for the next token, and one after each draft that could be accepted."""
        yield (allowed := self.allowed(seq, seq.settled, vocab_size))
        ahead = None
        for position, draft in enumerate(seq.history(seq.settled, seq.end), seq.settled + 1):
            if not allowed[draft] or draft in self._stop_tokens:
                return
            if ahead is None:
                ahead = copy.copy(self)
                ahead._matcher = self._matcher.deep_copy()
            yield (allowed := ahead.allowed(seq, position, vocab_size))
            self._savings_s = ahead._savings_s

    def check(self) -> None:
        if self._problem:
            message = f"the answer cannot be held to its grammar: {self._problem}; simplify it"
            raise RequestError(Code.INVALID_REQUEST, message)

    def _take(self, tokens: Sequence[int]) -> None:
        for start in range(0, len(tokens), TOKENS_AT_ONCE):
            self._matcher.consume_tokens(list(tokens[start : start + TOKENS_AT_ONCE]))
        self._position += len(tokens)
        self._mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self._problem = self._matcher.get_error().partition("\n")[0][:MAX_PROBLEM_CHARS]

    def _charge(self, took_s: float) -> None:
        self._savings_s = min(self._savings_s + MASK_ALLOWANCE_S, MASK_SAVINGS_S) - took_s
        if self._savings_s < 0:
            self._problem = f"it takes over {MASK_ALLOWANCE_S * 1000:g} ms of CPU for each token"


def matcher_of(seq: ScheduledSeq) -> GrammarMatcher:
    """`Grammars.prepare` has made it, before the request was admitted."""
    return cast(GrammarMatcher, seq.request.state[GrammarMatcher])
