"""What the scheduler asks of the model in one step. Plain data, so it can cross to other ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

# A real id in every vocabulary, so that even a wasted step reads inside the embedding.
PLACEHOLDER_TOKEN = 0


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    choice: int = 0


@dataclass(frozen=True, slots=True)
class Chunk:
    """Computes the KV of `tokens` at positions `start` onward, over the KV before them."""

    tokens: Sequence[int]
    start: int
    # The sequence's block table. It covers at least `end` tokens.
    blocks: Sequence[int]
    # Set when the token at position `end` is wanted.
    sampling: Sampling | None = None
    banned_tokens: Sequence[int] = ()
    # Set when this step was planned before the last one ended. The chunk's one token is then
    # whatever that step's chunk of this index samples, and `tokens` holds a placeholder.
    carried_from: int | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def with_carried(chunks: Sequence[Chunk], previous: Sequence[int | None]) -> list[Chunk]:
    """Fills placeholders from the last step's result. One stays where that step gave no token,
    and then nothing comes of its chunk."""

    def filled(chunk: Chunk) -> Chunk:
        index = chunk.carried_from
        token = previous[index] if index is not None and index < len(previous) else None
        return chunk if token is None else replace(chunk, tokens=[token], carried_from=None)

    return [filled(chunk) for chunk in chunks]


class Runner(Protocol):
    def run(self, chunks: Sequence[Chunk]) -> list[int | None]:
        """One entry for each chunk: its token, or None if it asked for none or has none to give
        (its logits are not finite). Raises MemoryError when the step does not fit."""
