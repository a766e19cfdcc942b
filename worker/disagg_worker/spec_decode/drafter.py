"""What the step asks of any drafter."""

from collections.abc import Sequence
from typing import Protocol

from disagg_worker.core.sequence import Chunk, Outcome
from disagg_worker.sampling.rows import is_stop


class Drafter(Protocol):
    def propose(self, chunks: Sequence[Chunk], outcomes: Sequence[Outcome]) -> list[list[int]]:
        """For each chunk, at most `drafts_wanted` ids of the target's vocabulary. It is called
        right after the target's pass over these chunks."""


def drafts_wanted(chunk: Chunk, outcome: Outcome) -> int:
    goes_on = outcome.tokens and not is_stop(chunk, outcome.tokens[-1])
    return chunk.propose if goes_on else 0
