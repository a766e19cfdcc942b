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

from disagg_worker.core.sequence import PLACEHOLDER_TOKEN, Chunk, Outcome
from disagg_worker.executor.interface import Passes, Program
from disagg_worker.sampling.rows import Outputs, banned_at, note, settled
from disagg_worker.sampling.sampler import pick, probabilities, without
from disagg_worker.spec_decode.acceptance import Proposal
from disagg_worker.spec_decode.drafter import drafts_wanted

if TYPE_CHECKING:
    from disagg_api.spec.speculation import Speculation


def draft_programs(spec: Speculation, layers: int) -> list[Program]:
    """The program for each draft in turn, where the drafter has that many layers."""
    if not spec.looks_ahead:
        return [Program.DRAFT]
    count = max(2, layers) if spec.method == "mtp" else 2
    return [Program(Program.DRAFT + depth) for depth in range(count)]


@dataclass(frozen=True, slots=True)
class _Sequence:
    """A request in the drafter's passes."""

    target: Chunk
    # Where its rows start in the target's pass.
    first_row: int
    outcome: Outcome
    drafts: list[int]

    @property
    def wants_draft(self) -> bool:
        return len(self.drafts) < drafts_wanted(self.target, self.outcome)

    @property
    def next_position(self) -> int:
        return settled(self.target) + len(self.outcome.tokens) + len(self.drafts)

    @property
    def right_tokens(self) -> Sequence[int]:
        """Of the target's rows that are to stay."""
        chunk = self.target
        return chunk.tokens[: len(chunk.tokens) - chunk.drafts + len(self.outcome.tokens[1:])]

    @property
    def following_token(self) -> int:
        """Where none is known the request has failed, and nothing reads the row that takes it."""
        token = self.outcome.tokens[-1] if self.outcome.tokens else self.target.next_token
        return PLACEHOLDER_TOKEN if token is None else token


_Work: TypeAlias = list[tuple[_Sequence, Chunk]]


@dataclass(frozen=True, slots=True, kw_only=True)
class NeuralDrafter:
    passes: Passes
    # The last is used for each further draft.
    programs: Sequence[Program]
    # A head's row takes the target's features of its position, and the token after it.
    looks_ahead: bool
    max_rows: int
    keeps_probabilities: bool = False

    def propose(self, chunks: Sequence[Chunk], outcomes: Sequence[Outcome]) -> list[list[int]]:
        first_rows = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        everyone = [
            _Sequence(*each, []) for each in zip(chunks, first_rows, outcomes, strict=False)
        ]
        if self.keeps_probabilities:
            for sequence in everyone:
                note(sequence.target, Proposal).restart(sequence.next_position)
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
        if sum(len(chunk.tokens) for _, chunk in work) <= self.max_rows:
            return work
        older = [(s, replace(chunk, tokens=s.right_tokens, sampling=None)) for s, chunk in work]
        self._run(Program.DRAFT, older)
        return [self._rows(s, c.tokens[-1:], c.end - 1) for s, c in work if s.wants_draft]

    def _rows(
        self, sequence: _Sequence, tokens: Sequence[int], start: int, features_from: int = 0
    ) -> tuple[_Sequence, Chunk]:
        """A draft is drawn with the noise that the target will have at its position, so the two
        agree about as often as their distributions do."""
        target = sequence.target
        sampling = target.sampling if sequence.wants_draft else None
        return sequence, Chunk(
            tokens,
            start,
            target.tables,
            sampling and replace(sampling, ahead=int(self.looks_ahead)),
            banned_at(target, sequence.next_position),
            owner=target.owner,
            features_from=features_from,
        )

    def _run(self, program: Program, work: _Work) -> _Work:
        """Adds a draft where one is wanted, and gives the rows of the next pass."""
        launched = self.passes.launch(program, [chunk for _, chunk in work])
        outputs = Outputs(launched, on_device=self.passes.asynchronous)
        following, rows, index = [], 0, 0
        for sequence, chunk in work:
            rows += len(chunk.tokens)
            if chunk.sampling is None:
                continue
            draft = self._draw(sequence, outputs, index)
            index += 1
            if draft is None:
                continue  # Logits that are not finite cost the drafts, and nothing else.
            sequence.drafts.append(draft)
            if sequence.wants_draft:
                following.append(self._rows(sequence, [draft], chunk.end, rows - 1))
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
            note(target, Proposal).drawn_from.append(probabilities(allowed, target.sampling))
        return draft
