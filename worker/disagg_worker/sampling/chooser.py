"""Turns the target's output rows into each chunk's tokens and logprobs. A chunk without drafts is
the shortest case, and not another path."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from disagg_api.errors import Code, RequestError
from disagg_worker.core.sequence import Chunk, Logprobs, Outcome
from disagg_worker.sampling.controls import Steering, steering_of
from disagg_worker.sampling.logprobs import logprobs_of
from disagg_worker.sampling.rows import Outputs, Row, context_of, is_stop, settled
from disagg_worker.sampling.sampler import Floats, pick, without

_NOT_FINITE = "the model gave no finite logit to sample; try model.dtype float32"


class AcceptanceRule(Protocol):
    """May take a draft that is not the sampler's own pick."""

    def applies(self, row: Row) -> bool:
        """To a row that has a draft. Where it does not, the sampler picks."""

    def decide(self, logits: Floats, row: Row, draft: int) -> int | None:
        """The draft or its replacement, or None to let the sampler pick. Banned tokens have minus
        infinity, and at least one token has more."""


@dataclass(frozen=True, slots=True)
class Chooser:
    acceptance: AcceptanceRule | None = None

    def outcomes(self, chunks: Sequence[Chunk], outputs: Outputs) -> list[Outcome]:
        outcomes, end = [], 0
        for chunk in chunks:
            end += chunk.outputs
            try:
                outcome = self._outcome(chunk, outputs, end - 1 - chunk.drafts)
                if chunk.scored:
                    scores = _score(chunk, outputs, end - chunk.outputs)
                    outcome = outcome._replace(prompt_logprobs=scores)
            except RequestError as error:
                outcome = Outcome(error=error.with_traceback(None))
            outcomes.append(outcome)
        return outcomes

    def choose(self, logits: Floats, row: Row, steering: Steering | None = None) -> int | None:
        """The one place on the host where logits become a token. None if they allow none."""
        allowed = without(logits, row.banned)
        if allowed is None:
            return None
        if steering is not None:
            allowed = steering.steer(allowed, row)
        if (rule := self._rule_for(row)) and allowed.max() > float("-inf"):
            assert row.draft is not None
            if (token := rule.decide(allowed, row, row.draft)) is not None:
                return token
        return pick(allowed, row.sampling, row.position)

    def _outcome(self, chunk: Chunk, outputs: Outputs, first_output: int) -> Outcome:
        if chunk.sampling is None:
            return Outcome()
        tokens: list[int] = []
        logprobs: list[Logprobs] = []
        steering = steering_of(chunk)
        for index, position in enumerate(range(settled(chunk), chunk.end + 1), first_output):
            row = Row(chunk, chunk.sampling, position)
            if outputs.picks is not None and steering is None and not self._needs_logits(row):
                token = outputs.picks[index]
            else:
                logits = outputs.row(index)
                token = self.choose(logits, row, steering)
                if token is not None and steering is not None and steering.logprobs is not None:
                    logprobs.append(logprobs_of(logits, token, steering.logprobs))
            if token is None:
                break  # After accepted drafts, the next step meets this row again, as its first.
            tokens.append(token)
            if token != row.draft or is_stop(chunk, token):
                break
        if not tokens:
            raise RequestError(Code.INTERNAL, _NOT_FINITE)
        return Outcome(tokens, logprobs=logprobs or ())

    def _needs_logits(self, row: Row) -> bool:
        """Whether `choose` may differ from a device's sampler, which knows only the chunk."""
        return bool(row.banned) != bool(row.chunk.banned_tokens) or self._rule_for(row) is not None

    def _rule_for(self, row: Row) -> AcceptanceRule | None:
        rule = self.acceptance
        return rule if rule and row.draft is not None and rule.applies(row) else None


def _score(chunk: Chunk, outputs: Outputs, first_output: int) -> list[Logprobs]:
    """Of each prompt token that follows one of the chunk's rows."""
    context, scores = context_of(chunk), []
    assert context.controls is not None
    following = context.tokens[chunk.start + 1 : min(chunk.end + 1, context.prompt_length)]
    for index, token in enumerate(following, first_output):
        logits = outputs.row(index)
        if not np.isfinite(logits).all():
            raise RequestError(Code.INTERNAL, _NOT_FINITE)
        scores.append(logprobs_of(logits, token, context.controls.prompt_logprobs or 0))
    return scores
