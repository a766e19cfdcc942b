"""Drafts by lookup: what followed a sequence's last tokens when they occurred before.

The index is a table of hash chains, as in a compressor. It takes in each token once and has a fixed
size, and a lookup follows a few links at most, so one that fails costs microseconds.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from disagg_worker.core.sequence import ScheduledSeq, SeqOutput
from disagg_worker.sampling.state import state_of
from disagg_worker.spec_decode.drafter import drafts_wanted

if TYPE_CHECKING:
    from disagg_api.spec.speculation import Ngram

LOOKBACK_TOKENS = 1 << 15
MAX_CANDIDATES = 16
# How far a copy may stray, in its source and in the answer, and still be taken up again.
EDIT_TOKENS = 8
_BUCKETS = 1 << 15


class _Match(NamedTuple):
    place: int
    length: int


_NO_MATCH = _Match(0, 0)
_LENGTH = attrgetter("length")


@dataclass(frozen=True, slots=True)
class NgramDrafter:
    spec: Ngram

    def propose(
        self, seqs: Sequence[ScheduledSeq], outputs: Sequence[SeqOutput]
    ) -> list[list[int]]:
        return [self._propose(*pair) for pair in zip(seqs, outputs, strict=True)]

    def _propose(self, seq: ScheduledSeq, output: SeqOutput) -> list[int]:
        if not (count := drafts_wanted(seq, output)):
            return []
        index = state_of(seq, NgramIndex, lambda: NgramIndex(self.spec))
        index.extend(seq.history(len(index), seq.settled))
        return index.continuation(output.tokens, count)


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
        match = self._match(len(tokens))
        if match.length < self._longest:
            match = max(match, self._resumed(), key=_LENGTH)
        if match.length < self._longest:
            # A short match is often chance, so it starts with one draft. If that is right, the
            # next match is longer.
            count = min(count, max(0, match.length - self._shortest + 1))
        drafts = tokens[match.place : match.place + count]
        del tokens[known:]
        # A copy that reaches the end has found a loop, and goes round it again.
        return (drafts * count)[:count]

    def _resumed(self) -> _Match:
        """A copy that broke off just now, for an edit, will likely go on near that place. One token
        that agrees there says more than the shortest match anywhere else."""
        end = len(self)
        for broke_off in range(end - 1, max(0, end - 1 - EDIT_TOKENS), -1):
            source = self._match(broke_off)
            if source.length == self._longest:
                near = range(source.place + 1, min(source.place + 1 + EDIT_TOKENS, end))
                place, length = self._best(near, end)
                return _Match(place, length and self._shortest + length)
        return _NO_MATCH

    def _match(self, end: int) -> _Match:
        """Of the tokens before `end`. The nearest place wins a tie."""
        place = self._latest[self._bucket(end)] if end > self._shortest else 0
        places, oldest = [], max(0, len(self) - LOOKBACK_TOKENS)
        for _ in range(MAX_CANDIDATES):
            if place <= oldest:
                break
            if place < end:
                places.append(place)
            place = self._earlier[place % LOOKBACK_TOKENS]
        return self._best(places, end)

    def _best(self, places: Iterable[int], end: int) -> _Match:
        tokens, best = self._tokens, _NO_MATCH
        for place in places:
            length, most = 0, min(place, self._longest)
            while length < most and tokens[place - 1 - length] == tokens[end - 1 - length]:
                length += 1
            if length > best.length:
                best = _Match(place, length)
        return best

    def _bucket(self, place: int) -> int:
        return hash(tuple(self._tokens[place - self._shortest : place])) % _BUCKETS
