"""Which workers have the start of a prompt cached, by their own reports and our pending requests.

All of it is a hint: a worker decides for itself what it reuses, so a wrong entry costs only time.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from disagg_api.blocks import MAX_KEYS
from disagg_api.spec import RoleName
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.prompt import Prompt, Scheme
from disagg_router.dispatch.worker import Worker

# How many places in a prompt are noted while a worker computes it.
PROMISED_KEYS = 16


@dataclass(eq=False, slots=True)
class _Shelf:
    scheme: Scheme
    # The worker's bit in a set of workers.
    bit: int
    # Not a set: the garbage collector passes over a dict that holds only numbers.
    reported: dict[int, None] = field(default_factory=dict)
    promised: dict[int, int] = field(default_factory=dict)


class PrefixIndex:
    def __init__(self) -> None:
        self._schemes: Counter[Scheme] = Counter()
        self._shelves: dict[Worker, _Shelf] = {}
        self._by_bit: dict[int, Worker] = {}
        # Sets of workers are bit masks, so a prefix that all of them have costs no more to find.
        self._holders: dict[int, int] = {}
        self._roles: dict[RoleName, int] = {"decode": 0, "prefill": 0}

    def __len__(self) -> int:
        return len(self._holders)

    @property
    def schemes(self) -> Collection[Scheme]:
        return self._schemes.keys()

    # ---- Workers' reports ----

    def apply(self, worker: Worker, changes: pb.CacheChanges) -> None:
        if changes.HasField("reset"):
            self.forget(worker)
            if changes.reset.block_tokens:
                self._add(worker, Scheme(changes.reset.block_tokens, changes.reset.looks_ahead))
        if (shelf := self._shelves.get(worker)) is None:
            return
        for key in changes.removed:
            shelf.reported.pop(key, None)
            self._drop_unless_held(shelf, key)
        for key in changes.stored[: MAX_KEYS - len(shelf.reported)]:
            shelf.reported[key] = None
            self._hold(shelf, key)

    def forget(self, worker: Worker) -> None:
        if (shelf := self._shelves.pop(worker, None)) is None:
            return
        keys = [*shelf.reported, *shelf.promised]
        shelf.reported.clear()
        shelf.promised.clear()
        for key in keys:
            self._drop_unless_held(shelf, key)
        del self._by_bit[shelf.bit]
        self._roles[worker.endpoint.role] ^= shelf.bit
        self._schemes -= Counter([shelf.scheme])

    def _add(self, worker: Worker, scheme: Scheme) -> None:
        taken = self._roles["decode"] | self._roles["prefill"]
        bit = ~taken & (taken + 1)
        self._shelves[worker], self._by_bit[bit] = _Shelf(scheme, bit), worker
        self._roles[worker.endpoint.role] |= bit
        self._schemes[scheme] += 1

    # ---- Our own requests ----

    def promise(self, worker: Worker, prompt: Prompt, cached_tokens: int) -> Callable[[], None]:
        """Counts the prompt as cached while it is computed, so that a burst can share it.
        Returns what takes that back."""
        if (shelf := self._shelves.get(worker)) is None:
            return lambda: None
        new = prompt.keys.get(shelf.scheme, [])[cached_tokens // shelf.scheme.block_tokens :]
        keys = new[:: -(len(new) // PROMISED_KEYS + 1)]
        for key in keys:
            shelf.promised[key] = shelf.promised.get(key, 0) + 1
            self._hold(shelf, key)
        return lambda: self._withdraw(shelf, keys)

    def _withdraw(self, shelf: _Shelf, keys: Sequence[int]) -> None:
        # With none left, the worker has been forgotten, and its bit may be another's.
        for key in keys if shelf.promised else ():
            if left := shelf.promised.pop(key) - 1:
                shelf.promised[key] = left
            self._drop_unless_held(shelf, key)

    def _hold(self, shelf: _Shelf, key: int) -> None:
        others = self._holders.get(key)
        # Most keys have one holder, and then share its number instead of each having a copy.
        self._holders[key] = others | shelf.bit if others else shelf.bit

    def _drop_unless_held(self, shelf: _Shelf, key: int) -> None:
        if key not in shelf.reported and key not in shelf.promised:
            holders = self._holders.pop(key, shelf.bit)
            if holders != shelf.bit:
                self._holders[key] = holders & ~shelf.bit

    # ---- Looking up ----

    def match(self, prompt: Prompt) -> "Match":
        """A worker's prefix ends at the last key that it has. Sampling and windows leave gaps."""
        levels = []
        for (size, _), keys in prompt.keys.items():
            seen = 0
            found = map(self._holders.get, reversed(keys))
            for tokens, holders in zip(count(len(keys) * size, -size), found):
                if holders and holders != seen and holders & ~seen:
                    levels.append((tokens, holders & ~seen))
                    seen |= holders
        return Match(self, sorted(levels, reverse=True))


class Match(NamedTuple):
    """What the workers have of one prompt. It holds until the index next changes."""

    source: PrefixIndex
    # Longest first: a number of tokens, and the workers that have just so many.
    levels: Sequence[tuple[int, int]]

    def tokens_on(self, worker: Worker) -> int:
        if shelf := self.source._shelves.get(worker):
            for tokens, holders in self.levels:
                if holders & shelf.bit:
                    return tokens
        return 0

    def best(self, role: RoleName, start: int) -> Iterator[Worker]:
        """Those that have the most come first. `start` picks where to begin among equals."""
        for _, holders in self.levels:
            if holders := holders & self.source._roles[role]:
                skipped = _lowest(holders, start % holders.bit_count())
                for part in (holders ^ skipped, skipped):
                    yield from map(self.source._by_bit.__getitem__, _bits(part))


def _lowest(mask: int, count: int) -> int:
    """So many of its bits."""

    def below(place: int) -> int:
        return mask & ((1 << place) - 1)

    return below(bisect_left(range(mask.bit_length()), count, key=lambda p: below(p).bit_count()))


def _bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest
        mask ^= lowest
