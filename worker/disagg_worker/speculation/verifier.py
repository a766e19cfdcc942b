"""Turns the target's output rows into each chunk's tokens. A chunk without drafts is the shortest
case, and not another path."""

from collections.abc import Sequence
from dataclasses import dataclass

from disagg_api.errors import Code, RequestError
from disagg_worker.core.plan import Chunk, Outcome
from disagg_worker.runtime.sampler import Floats, pick, without
from disagg_worker.speculation.acceptance import Acceptance
from disagg_worker.speculation.rows import Outputs, Row, is_stop, settled


@dataclass(frozen=True, slots=True)
class Verifier:
    acceptance: Acceptance | None = None

    def outcomes(self, chunks: Sequence[Chunk], outputs: Outputs) -> list[Outcome]:
        outcomes, end = [], 0
        for chunk in chunks:
            end += chunk.outputs
            outcomes.append(self._verify(chunk, outputs, end - 1 - chunk.drafts))
        return outcomes

    def choose(self, logits: Floats, row: Row) -> int | None:
        """The one place on the host where logits become a token. None if they allow none."""
        allowed = without(logits, row.banned)
        if allowed is None:
            return None
        if (rule := self._rule_for(row)) and allowed.max() > float("-inf"):
            assert row.draft is not None
            if (token := rule.decide(allowed, row, row.draft)) is not None:
                return token
        return pick(allowed, row.sampling, row.position)

    def _verify(self, chunk: Chunk, outputs: Outputs, first_output: int) -> Outcome:
        if chunk.sampling is None:
            return Outcome()
        tokens: list[int] = []
        for index, position in enumerate(range(settled(chunk), chunk.end + 1), first_output):
            row = Row(chunk, chunk.sampling, position)
            if outputs.picks is not None and not self._needs_logits(row):
                token = outputs.picks[index]
            else:
                token = self.choose(outputs.logits[index], row)
            if token is None:
                break  # After accepted drafts, the next step meets this row again, as its first.
            tokens.append(token)
            if token != row.draft or is_stop(chunk, token):
                break
        if not tokens:
            message = "the model gave no finite logit to sample; try model.dtype float32"
            return Outcome(error=RequestError(Code.INTERNAL, message))
        return Outcome(tokens)

    def _needs_logits(self, row: Row) -> bool:
        """Whether `choose` may differ from a device's sampler, which knows only the chunk."""
        return bool(row.banned) != bool(row.chunk.banned_tokens) or self._rule_for(row) is not None

    def _rule_for(self, row: Row) -> Acceptance | None:
        rule = self.acceptance
        return rule if rule and row.draft is not None and rule.applies(row) else None
