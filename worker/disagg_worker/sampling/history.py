"""A pass's output rows, and what each knows of its request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar, cast

from disagg_worker.core.sequence import SamplingContext, SamplingParams, ScheduledSeq
from disagg_worker.executor.interface import ForwardOutput
from disagg_worker.sampling.gumbel import Floats

Note = TypeVar("Note")


@dataclass(frozen=True, slots=True)
class SamplePosition:
    """The place of one token to be chosen. The chunk's drafts before it count as accepted."""

    seq: ScheduledSeq
    sampling: SamplingParams
    position: int

    @property
    def draft(self) -> int | None:
        """The guess at this token, if there is one."""
        seq = self.seq
        return seq.tokens[self.position - seq.start] if self.position < seq.end else None

    @property
    def banned(self) -> Sequence[int]:
        return banned_at(self.seq, self.position)


class Outputs:
    """Fetches each of a pass's results once, and only if it is wanted."""

    def __init__(self, launched: ForwardOutput, *, on_device: bool) -> None:
        self._launched = launched
        # A device samples every row itself, and its logits are dear to fetch. On the host it is
        # cheaper to sample only the rows that count.
        self.picks = launched.tokens() if on_device else None
        if not on_device:
            _ = self.logits  # Either call waits for the pass, and raises what it raised.

    @cached_property
    def logits(self) -> Floats:
        return self._launched.logits()

    def row(self, index: int) -> Floats:
        """From a device it comes alone, so that the rest of the batch adds nothing to its cost."""
        if self.picks is None:
            return cast(Floats, self.logits[index])
        return cast(Floats, self._launched.logits(slice(index, index + 1))[0])


def banned_at(seq: ScheduledSeq, position: int) -> Sequence[int]:
    if (context := seq.context) is None:
        return seq.banned_tokens
    return context.stop_tokens if position < context.min_length else ()


def is_stop(seq: ScheduledSeq, token: int) -> bool:
    return seq.context is not None and token in seq.context.stop_tokens


def settled(seq: ScheduledSeq) -> int:
    """How much of a chunk's history can never change. A note on more must be ready to go back:
    drafts may be rejected, and a step's tokens are thrown away if the step before it has failed."""
    return seq.end - seq.drafts


def history(seq: ScheduledSeq, start: int, end: int) -> list[int]:
    """The tokens at those positions, up to the end of the chunk's drafts."""
    before = context_of(seq).tokens[start : min(end, seq.start)]
    return [*before, *seq.tokens[max(0, start - seq.start) : max(0, end - seq.start)]]


def note(seq: ScheduledSeq, kind: type[Note], make: Callable[[], Note] | None = None) -> Note:
    """The request's note of that kind, which is made when it is first wanted."""
    notes = context_of(seq).notes
    if kind not in notes:
        notes[kind] = (make or kind)()
    return cast(Note, notes[kind])


def context_of(seq: ScheduledSeq) -> SamplingContext:
    assert seq.context is not None, "the scheduler gives each chunk its context"
    return seq.context
