"""Turns the target's output rows into each chunk's tokens and logprobs. A chunk without drafts is
the shortest case, and not another path."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from disagg_api.errors import Code, RequestError
from disagg_worker.core.sequence import Logprobs, ScheduledSeq, SeqOutput
from disagg_worker.sampling.gumbel import Floats, pick, without
from disagg_worker.sampling.history import Outputs, SamplePosition, context_of, is_stop, settled
from disagg_worker.sampling.logits_processors import LogitsProcessors, processors_of
from disagg_worker.sampling.logprobs import logprobs_of

_NOT_FINITE = "the model gave no finite logit to sample; try model.dtype float32"


class AcceptanceRule(Protocol):
    """May take a draft that is not the sampler's own pick."""

    def applies(self, row: SamplePosition) -> bool:
        """To a row that has a draft. Where it does not, the sampler picks."""

    def decide(self, logits: Floats, row: SamplePosition, draft: int) -> int | None:
        """The draft or its replacement, or None to let the sampler pick. Banned tokens have minus
        infinity, and at least one token has more."""


@dataclass(frozen=True, slots=True)
class Sampler:
    acceptance: AcceptanceRule | None = None

    def seq_outputs(self, seqs: Sequence[ScheduledSeq], outputs: Outputs) -> list[SeqOutput]:
        seq_outputs, end = [], 0
        for seq in seqs:
            end += seq.outputs
            try:
                output = self._outcome(seq, outputs, end - 1 - seq.drafts)
                if seq.scored:
                    scores = _score(seq, outputs, end - seq.outputs)
                    output = output._replace(prompt_logprobs=scores)
            except RequestError as error:
                output = SeqOutput(error=error.with_traceback(None))
            seq_outputs.append(output)
        return seq_outputs

    def choose(
        self, logits: Floats, row: SamplePosition, processors: LogitsProcessors | None = None
    ) -> int | None:
        """The one place on the host where logits become a token. None if they allow none."""
        allowed = without(logits, row.banned)
        if allowed is None:
            return None
        if processors is not None:
            allowed = processors.steer(allowed, row)
        if (rule := self._rule_for(row)) and allowed.max() > float("-inf"):
            assert row.draft is not None
            if (token := rule.decide(allowed, row, row.draft)) is not None:
                return token
        return pick(allowed, row.sampling, row.position)

    def _outcome(self, seq: ScheduledSeq, outputs: Outputs, first_output: int) -> SeqOutput:
        if seq.sampling is None:
            return SeqOutput()
        tokens: list[int] = []
        logprobs: list[Logprobs] = []
        processors = processors_of(seq)
        for index, position in enumerate(range(settled(seq), seq.end + 1), first_output):
            row = SamplePosition(seq, seq.sampling, position)
            if outputs.picks is not None and processors is None and not self._needs_logits(row):
                token = outputs.picks[index]
            else:
                logits = outputs.row(index)
                token = self.choose(logits, row, processors)
                if token is not None and processors is not None and processors.logprobs is not None:
                    logprobs.append(logprobs_of(logits, token, processors.logprobs))
            if token is None:
                break  # After accepted drafts, the next step meets this row again, as its first.
            tokens.append(token)
            if token != row.draft or is_stop(seq, token):
                break
        if not tokens:
            raise RequestError(Code.INTERNAL, _NOT_FINITE)
        return SeqOutput(tokens, logprobs=logprobs or ())

    def _needs_logits(self, row: SamplePosition) -> bool:
        """Whether `choose` may differ from a device's sampler, which knows only the chunk."""
        return bool(row.banned) != bool(row.seq.banned_tokens) or self._rule_for(row) is not None

    def _rule_for(self, row: SamplePosition) -> AcceptanceRule | None:
        rule = self.acceptance
        return rule if rule and row.draft is not None and rule.applies(row) else None


def _score(seq: ScheduledSeq, outputs: Outputs, first_output: int) -> list[Logprobs]:
    """Of each prompt token that follows one of the chunk's rows."""
    context, scores = context_of(seq), []
    assert context.controls is not None
    following = context.tokens[seq.start + 1 : min(seq.end + 1, context.prompt_length)]
    for index, token in enumerate(following, first_output):
        logits = outputs.row(index)
        if not np.isfinite(logits).all():
            raise RequestError(Code.INTERNAL, _NOT_FINITE)
        scores.append(logprobs_of(logits, token, context.controls.prompt_logprobs or 0))
    return scores
