"""A pass's output rows, and what each knows of its request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar, cast

from disagg_worker.core.sequence import Chunk, Context, Sampling
from disagg_worker.executor.interface import Pass
from disagg_worker.sampling.sampler import Floats

Note = TypeVar("Note")


@dataclass(frozen=True, slots=True)
class Row:
    """The place of one token to be chosen. The chunk's drafts before it count as accepted."""

    chunk: Chunk
    sampling: Sampling
    position: int

    @property
    def draft(self) -> int | None:
        """The guess at this token, if there is one."""
        chunk = self.chunk
        return chunk.tokens[self.position - chunk.start] if self.position < chunk.end else None

    @property
    def banned(self) -> Sequence[int]:
        return banned_at(self.chunk, self.position)


class Outputs:
    """Fetches each of a pass's results once, and only if it is wanted."""

    def __init__(self, launched: Pass, *, on_device: bool) -> None:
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


def banned_at(chunk: Chunk, position: int) -> Sequence[int]:
    if (context := chunk.context) is None:
        return chunk.banned_tokens
    return context.stop_tokens if position < context.min_length else ()


def is_stop(chunk: Chunk, token: int) -> bool:
    return chunk.context is not None and token in chunk.context.stop_tokens


def settled(chunk: Chunk) -> int:
    """How much of a chunk's history can never change. A note on more must be ready to go back:
    drafts may be rejected, and a step's tokens are thrown away if the step before it has failed."""
    return chunk.end - chunk.drafts


def history(chunk: Chunk, start: int, end: int) -> list[int]:
    """The tokens at those positions, up to the end of the chunk's drafts."""
    before = context_of(chunk).tokens[start : min(end, chunk.start)]
    return [*before, *chunk.tokens[max(0, start - chunk.start) : max(0, end - chunk.start)]]


def note(chunk: Chunk, kind: type[Note], make: Callable[[], Note] | None = None) -> Note:
    """The request's note of that kind, which is made when it is first wanted."""
    notes = context_of(chunk).notes
    if kind not in notes:
        notes[kind] = (make or kind)()
    return cast(Note, notes[kind])


def context_of(chunk: Chunk) -> Context:
    assert chunk.context is not None, "the scheduler gives each chunk its context"
    return chunk.context
