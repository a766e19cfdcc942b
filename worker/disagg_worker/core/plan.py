"""What the scheduler asks of the model in one step. Plain data, so it can cross to other ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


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

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Runner(Protocol):
    def run(self, chunks: Sequence[Chunk]) -> list[int | None]:
        """One entry for each chunk: its token, or None if it asked for none or has none to give
        (its logits are not finite). Raises MemoryError when the step does not fit."""
