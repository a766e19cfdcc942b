"""Drafts by lookup: what followed a sequence's last tokens when they occurred before.

The index is a table of hash chains, as in a compressor. It takes in each token once and has a fixed
size, and a lookup follows a few links at most, so one that fails costs microseconds.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from disagg_worker.core.plan import Chunk, Outcome
from disagg_worker.speculation.drafter import drafts_wanted
from disagg_worker.speculation.rows import history, note, settled

if TYPE_CHECKING:
    from disagg_api.spec.speculation import Ngram

LOOKBACK_TOKENS = 1 << 15
MAX_CANDIDATES = 16
_BUCKETS = 1 << 15


@dataclass(frozen=True, slots=True)
class NgramDrafter:
    spec: Ngram

    def propose(self, chunks: Sequence[Chunk], outcomes: Sequence[Outcome]) -> list[list[int]]:
        return [self._propose(*pair) for pair in zip(chunks, outcomes, strict=True)]

    def _propose(self, chunk: Chunk, outcome: Outcome) -> list[int]:
        if not (count := drafts_wanted(chunk, outcome)):
            return []
        index = note(chunk, NgramIndex, lambda: NgramIndex(self.spec))
        index.extend(history(chunk, len(index), settled(chunk)))
        return index.continuation(outcome.tokens, count)


class NgramIndex:
    """A place is the position after an n-gram, so 0 can stand for none."""

    def __init__(self, spec: Ngram) -> None:
        self._shortest, self._longest = spec.min_match, spec.max_match
        self._tokens: list[int] = []
        self._latest = array("i", bytes(4 * _BUCKETS))
        # A ring: for each place, the one before it in its bucket.
        self._earlier = array("i", bytes(4 * LOOKBACK_TOKENS))

    def __len__(self) -> int:
        return len(self._tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        known = len(self)
        self._tokens += tokens
        first = max(known + 1, self._shortest, len(self) - LOOKBACK_TOKENS)
        for place in range(first, len(self) + 1):
            bucket = self._bucket(place)
            self._earlier[place % LOOKBACK_TOKENS] = self._latest[bucket]
            self._latest[bucket] = place

    def continuation(self, newest: Sequence[int], count: int) -> list[int]:
        """Of the indexed tokens followed by `newest`, which are not empty, and are not kept."""
        tokens, known = self._tokens, len(self)
        tokens += newest
        # The nearest place wins a tie.
        place = max(self._candidates(), key=self._matching, default=0)
        if (length := self._matching(place)) < self._longest:
            # A short match is often chance, so it starts with one draft. If that is right, the
            # next match is longer.
            count = min(count, max(0, length - self._shortest + 1))
        drafts = tokens[place : place + count]
        del tokens[known:]
        # A copy that reaches the end has found a loop, and goes round it again.
        return (drafts * count)[:count]

    def _candidates(self) -> Iterator[int]:
        end = len(self)
        place = self._latest[self._bucket(end)] if end > self._shortest else 0
        for _ in range(MAX_CANDIDATES):
            if place <= max(0, end - LOOKBACK_TOKENS):
                return
            yield place
            place = self._earlier[place % LOOKBACK_TOKENS]

    def _matching(self, place: int) -> int:
        """How many tokens before `place` equal the last ones."""
        tokens, length, most = self._tokens, 0, min(place, self._longest)
        while length < most and tokens[place - 1 - length] == tokens[-1 - length]:
            length += 1
        return length

    def _bucket(self, place: int) -> int:
        return hash(tuple(self._tokens[place - self._shortest : place])) % _BUCKETS
