"""Drafts from passes of a head or of a small model, whose KV lies in the target's blocks.

The first pass follows the target's over every row that turned out right, also where no draft is
wanted. So the KV of a position follows from the tokens alone, whatever was drafted on the way, and
can be cached and handed off. Each later pass adds one draft.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, TypeAlias

from disagg_worker.core.sequence import PLACEHOLDER_TOKEN, ScheduledSeq, SeqOutput
from disagg_worker.executor.interface import ForwardMode, ModelRunner
from disagg_worker.sampling.gumbel import pick, probabilities, without
from disagg_worker.sampling.history import Outputs, banned_at, note, settled
from disagg_worker.spec_decode.acceptance import DraftProbs
from disagg_worker.spec_decode.drafter import drafts_wanted

if TYPE_CHECKING:
    from disagg_api.spec.speculation import Speculation


def draft_programs(spec: Speculation, layers: int) -> list[ForwardMode]:
    """The program for each draft in turn, where the drafter has that many layers."""
    if not spec.looks_ahead:
        return [ForwardMode.DRAFT]
    count = max(2, layers) if spec.method == "mtp" else 2
    return [ForwardMode(ForwardMode.DRAFT + depth) for depth in range(count)]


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
        return settled(self.target) + len(self.output.tokens) + len(self.drafts)

    @property
    def right_tokens(self) -> Sequence[int]:
        """Of the target's rows that are to stay."""
        seq = self.target
        return seq.tokens[: len(seq.tokens) - seq.drafts + len(self.output.tokens[1:])]

    @property
    def following_token(self) -> int:
        """Where none is known the request has failed, and nothing reads the row that takes it."""
        token = self.output.tokens[-1] if self.output.tokens else self.target.next_token
        return PLACEHOLDER_TOKEN if token is None else token


_Work: TypeAlias = list[tuple[_Sequence, ScheduledSeq]]


@dataclass(frozen=True, slots=True, kw_only=True)
class NeuralDrafter:
    passes: ModelRunner
    # The last is used for each further draft.
    programs: Sequence[ForwardMode]
    # A head's row takes the target's features of its position, and the token after it.
    looks_ahead: bool
    max_rows: int
    keeps_probabilities: bool = False

    def propose(
        self, seqs: Sequence[ScheduledSeq], seq_outputs: Sequence[SeqOutput]
    ) -> list[list[int]]:
        first_rows = accumulate((len(seq.tokens) for seq in seqs), initial=0)
        everyone = [
            _Sequence(*each, []) for each in zip(seqs, first_rows, seq_outputs, strict=False)
        ]
        if self.keeps_probabilities:
            for sequence in everyone:
                note(sequence.target, DraftProbs).restart(sequence.next_position)
        work = self._head_rows(everyone) if self.looks_ahead else self._model_rows(everyone)
        depth = 0
        while work:
            work = self._run(self.programs[min(depth, len(self.programs) - 1)], work)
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
        if sum(len(seq.tokens) for _, seq in work) <= self.max_rows:
            return work
        older = [(s, replace(seq, tokens=s.right_tokens, sampling=None)) for s, seq in work]
        self._run(ForwardMode.DRAFT, older)
        return [self._rows(s, c.tokens[-1:], c.end - 1) for s, c in work if s.wants_draft]

    def _rows(
        self, sequence: _Sequence, tokens: Sequence[int], start: int, hidden_from: int = 0
    ) -> tuple[_Sequence, ScheduledSeq]:
        """A draft is drawn with the noise that the target will have at its position, so the two
        agree about as often as their distributions do."""
        target = sequence.target
        sampling = target.sampling if sequence.wants_draft else None
        return sequence, ScheduledSeq(
            tokens,
            start,
            target.tables,
            sampling and replace(sampling, ahead=int(self.looks_ahead)),
            banned_at(target, sequence.next_position),
            dp_rank=target.dp_rank,
            hidden_from=hidden_from,
        )

    def _run(self, mode: ForwardMode, work: _Work) -> _Work:
        """Adds a draft where one is wanted, and gives the rows of the next pass."""
        launched = self.passes.launch(mode, [seq for _, seq in work])
        outputs = Outputs(launched, on_device=self.passes.asynchronous)
        following, rows, index = [], 0, 0
        for sequence, seq in work:
            rows += len(seq.tokens)
            if seq.sampling is None:
                continue
            draft = self._draw(sequence, outputs, index)
            index += 1
            if draft is None:
                continue  # Logits that are not finite cost the drafts, and nothing else.
            sequence.drafts.append(draft)
            if sequence.wants_draft:
                following.append(self._rows(sequence, [draft], seq.end, rows - 1))
        return following

    def _draw(self, sequence: _Sequence, outputs: Outputs, index: int) -> int | None:
        target, position = sequence.target, sequence.next_position
        assert target.sampling is not None
        keeps = self.keeps_probabilities and target.sampling.temperature > 0
        if outputs.picks is not None and not keeps:
            return outputs.picks[index]
        allowed = without(outputs.logits[index], banned_at(target, position))
        if allowed is None or (draft := pick(allowed, target.sampling, position)) is None:
            return None
        if keeps:
            note(target, DraftProbs).drawn_from.append(probabilities(allowed, target.sampling))
        return draft
