"""The host's sampler: turns a step's logits into each sequence's tokens and logprobs.

A sequence without drafts is the shortest case of verifying drafts, and not another path.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from disagg_api.errors import Code, RequestError
from disagg_worker.core.sequence import Logprobs, ScheduledSeq, SeqOutput
from disagg_worker.sampling.gumbel import Floats, pick, without
from disagg_worker.sampling.logits_processors import process
from disagg_worker.sampling.logprobs import logprobs_of


class AcceptanceRule(Protocol):
    def decide(self, logits: Floats, seq: ScheduledSeq, position: int, draft: int) -> int | None:
        """Returns the draft or its replacement, or None to let the sampler pick."""


def not_finite() -> RequestError:
    message = "the model gave no finite logit to sample; try model.dtype float32"
    return RequestError(Code.INTERNAL, message)


def no_token(seq: ScheduledSeq) -> RequestError:
    """Explains a row that gave no token. A GPU does not tell banned tokens from broken logits."""
    params = seq.request.logits_params
    if params is None or not (params.allowed_token_ids or params.bad_words):
        return not_finite()
    param = "allowed_token_ids" if params.allowed_token_ids else "bad_words"
    message = f"{param} leaves no token with a finite logit that the other fields allow; loosen it"
    return RequestError(Code.INVALID_REQUEST, message, param)


@dataclass(frozen=True, slots=True)
class Sampler:
    # Without one, a draft is accepted if it is the token that the sampler picks.
    acceptance: AcceptanceRule | None = None

    def outputs(self, seqs: Sequence[ScheduledSeq], logits: Floats) -> list[SeqOutput]:
        outputs, end = [], 0
        for seq in seqs:
            end += seq.outputs
            try:
                output = self._verify(seq, logits[end - 1 - seq.drafts :])
                if seq.scored:
                    output = output._replace(
                        prompt_logprobs=_score(seq, logits[end - seq.outputs :])
                    )
            except RequestError as error:
                output = SeqOutput(error=error.with_traceback(None))
            outputs.append(output)
        return outputs

    def _verify(self, seq: ScheduledSeq, rows: Floats) -> SeqOutput:
        if seq.sampling is None:
            return SeqOutput()
        tokens: list[int] = []
        logprobs: list[Logprobs] = []
        context, drafts = seq.request, seq.tokens[len(seq.tokens) - seq.drafts :]
        top = context.logits_params.logprobs if context.logits_params else None
        for position, (logits, draft) in enumerate(
            zip(rows, [*drafts, None], strict=False), seq.settled
        ):
            if (token := self._sample(logits, seq, position, draft)) is None:
                break  # After accepted drafts, the next step meets this position again.
            tokens.append(token)
            if top is not None:
                logprobs.append(logprobs_of(logits, token, top))
            if token != draft or token in context.stop_tokens:
                break
        if not tokens:
            raise no_token(seq)
        return SeqOutput(tokens, logprobs=logprobs or ())

    def _sample(
        self, logits: Floats, seq: ScheduledSeq, position: int, draft: int | None
    ) -> int | None:
        assert seq.sampling is not None
        if (allowed := without(logits, seq.request.banned_at(position))) is None:
            return None
        allowed = process(allowed, seq, position)
        if self.acceptance and draft is not None and allowed.max() > -np.inf:
            token = self.acceptance.decide(allowed, seq, position, draft)
            if token is not None:
                return token
        return pick(allowed, seq.sampling, position)


def _score(seq: ScheduledSeq, rows: Floats) -> list[Logprobs]:
    params, scores = seq.request.logits_params, []
    assert params is not None
    for token, logits in zip(seq.scored_tokens(), rows, strict=False):
        if not np.isfinite(logits).all():
            raise not_finite()
        scores.append(logprobs_of(logits, token, params.prompt_logprobs or 0))
    return scores
