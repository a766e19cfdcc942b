"""MTP, EAGLE3 and draft-model drafting on the host. The drafter's KV is in the target's blocks.

The first pass follows the target's over every token that turned out right, also where no draft is
wanted. So the KV of a position follows from the tokens alone, whatever was drafted on the way, and
can be cached and handed off. Each later pass adds one draft.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias

from disagg_worker.core.sequence import ForwardMode, ScheduledSeq, SeqOutput
from disagg_worker.sampling.gumbel import Floats, pick, probabilities, without
from disagg_worker.sampling.state import state_of
from disagg_worker.spec_decode.acceptance import DraftProbs
from disagg_worker.spec_decode.drafter import drafts_wanted


@dataclass(frozen=True, slots=True)
class _Sequence:
    """A request in the drafter's passes."""

    target: ScheduledSeq
    # Where its rows start in the target's pass.
    first_row: int
    output: SeqOutput
    drafts: list[int]

    @property
    def wants_draft(self) -> bool:
        return len(self.drafts) < drafts_wanted(self.target, self.output)

    @property
    def next_position(self) -> int:
        return self.target.settled + len(self.output.tokens) + len(self.drafts)

    @property
    def right_tokens(self) -> Sequence[int]:
        """Of the target's rows that are to stay."""
        seq = self.target
        return seq.tokens[: len(seq.tokens) - seq.drafts + len(self.output.tokens[1:])]

    @property
    def following_token(self) -> int:
        return self.output.tokens[-1] if self.output.tokens else self.target.next_token


_Work: TypeAlias = list[tuple[_Sequence, ScheduledSeq]]


@dataclass(frozen=True, slots=True, kw_only=True)
class NeuralDrafter:
    forward: Callable[[ForwardMode, Sequence[ScheduledSeq]], Floats]
    modes: Sequence[ForwardMode]
    # A head takes the target's hidden state at each position, and the token after it.
    looks_ahead: bool
    max_tokens: int
    keeps_probabilities: bool = False

    def propose(
        self, seqs: Sequence[ScheduledSeq], outputs: Sequence[SeqOutput]
    ) -> list[list[int]]:
        first_rows = accumulate((len(seq.tokens) for seq in seqs), initial=0)
        everyone = [_Sequence(*each, []) for each in zip(seqs, first_rows, outputs, strict=False)]
        if self.keeps_probabilities:
            for sequence in everyone:
                state_of(sequence.target, DraftProbs).restart(sequence.next_position)
        work = self._head_rows(everyone) if self.looks_ahead else self._model_rows(everyone)
        depth = 0
        while work:
            work = self._run(self.modes[min(depth, len(self.modes) - 1)], work)
            depth += 1
        return [sequence.drafts for sequence in everyone]

    def _head_rows(self, everyone: list[_Sequence]) -> _Work:
        return [
            self._rows(s, [*s.right_tokens[1:], s.following_token], s.target.start, s.first_row)
            for s in everyone
        ]

    def _model_rows(self, everyone: list[_Sequence]) -> _Work:
        """A model also runs the newest token, so a full step is too many rows for one pass."""
        work = []
        for s in everyone:
            newest = [s.following_token] if s.wants_draft else []
            work.append(self._rows(s, [*s.right_tokens, *newest], s.target.start))
        if sum(len(seq.tokens) for _, seq in work) <= self.max_tokens:
            return work
        older = [(s, replace(seq, tokens=s.right_tokens, sampling=None)) for s, seq in work]
        self._run(ForwardMode.DRAFT, older)
        return [self._rows(s, c.tokens[-1:], c.end - 1) for s, c in work if s.wants_draft]

    def _rows(
        self, sequence: _Sequence, tokens: Sequence[int], start: int, hidden_from: int = 0
    ) -> tuple[_Sequence, ScheduledSeq]:
        target = sequence.target
        sampling = target.sampling if sequence.wants_draft else None
        seq = ScheduledSeq(tokens, start, target.tables, sampling, target.slot)
        seq.dp_rank, seq.hidden_from = target.dp_rank, hidden_from
        return sequence, seq

    def _run(self, mode: ForwardMode, work: _Work) -> _Work:
        """Adds a draft where one is wanted, and returns the next pass's sequences."""
        logits, following, rows = iter(self.forward(mode, [seq for _, seq in work])), [], 0
        for sequence, seq in work:
            rows += len(seq.tokens)
            # Logits that are not finite cost the drafts, and nothing else.
            if seq.sampling is None or (draft := self._draw(sequence, next(logits))) is None:
                continue
            sequence.drafts.append(draft)
            if sequence.wants_draft:
                following.append(self._rows(sequence, [draft], seq.end, rows - 1))
        return following

    def _draw(self, sequence: _Sequence, logits: Floats) -> int | None:
        """It uses the noise that the target will have at that position, so the two agree about as
        often as their distributions do."""
        target, position = sequence.target, sequence.next_position
        assert target.sampling is not None
        allowed = without(logits, target.request.banned_at(position))
        if allowed is None or (draft := pick(allowed, target.sampling, position)) is None:
            return None
        if self.keeps_probabilities and target.sampling.temperature > 0:
            state_of(target, DraftProbs).drawn_from.append(probabilities(allowed, target.sampling))
        return draft
