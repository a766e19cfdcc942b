"""The index of workers' prefix caches, built from their KV events and our pending requests.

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
from disagg_router.dispatch.generation import HashScheme, PromptHashes
from disagg_router.dispatch.worker import Worker

# How many of a prompt's keys are indexed while a worker computes it.
PENDING_KEYS = 16


@dataclass(eq=False, slots=True)
class _WorkerCache:
    scheme: HashScheme
    # The worker's bit in a set of workers.
    bit: int
    # Not a set: the garbage collector passes over a dict that holds only numbers.
    reported: dict[int, None] = field(default_factory=dict)
    pending: dict[int, int] = field(default_factory=dict)


class PrefixIndex:
    def __init__(self) -> None:
        self._schemes: Counter[HashScheme] = Counter()
        self._caches: dict[Worker, _WorkerCache] = {}
        self._by_bit: dict[int, Worker] = {}
        # Sets of workers are bit masks, so a prefix that all of them have costs no more to find.
        self._holders: dict[int, int] = {}
        self._roles: dict[RoleName, int] = {"decode": 0, "prefill": 0}

    def __len__(self) -> int:
        return len(self._holders)

    @property
    def schemes(self) -> Collection[HashScheme]:
        return self._schemes.keys()

    # ---- Workers' reports ----

    def apply(self, worker: Worker, changes: pb.CacheChanges) -> None:
        if changes.HasField("reset"):
            self.forget(worker)
            if changes.reset.block_tokens:
                self._add(worker, HashScheme(changes.reset.block_tokens, changes.reset.looks_ahead))
        if (cache := self._caches.get(worker)) is None:
            return
        for key in changes.removed:
            cache.reported.pop(key, None)
            self._drop_unless_held(cache, key)
        for key in changes.stored[: MAX_KEYS - len(cache.reported)]:
            cache.reported[key] = None
            self._hold(cache, key)

    def forget(self, worker: Worker) -> None:
        if (cache := self._caches.pop(worker, None)) is None:
            return
        keys = [*cache.reported, *cache.pending]
        cache.reported.clear()
        cache.pending.clear()
        for key in keys:
            self._drop_unless_held(cache, key)
        del self._by_bit[cache.bit]
        self._roles[worker.endpoint.role] ^= cache.bit
        self._schemes -= Counter([cache.scheme])

    def _add(self, worker: Worker, scheme: HashScheme) -> None:
        taken = self._roles["decode"] | self._roles["prefill"]
        bit = ~taken & (taken + 1)
        self._caches[worker], self._by_bit[bit] = _WorkerCache(scheme, bit), worker
        self._roles[worker.endpoint.role] |= bit
        self._schemes[scheme] += 1

    # ---- Our own requests ----

    def add_pending(
        self, worker: Worker, prompt: PromptHashes, cached_tokens: int
    ) -> Callable[[], None]:
        """Indexes a prompt that is being computed, so a burst can share it. Returns the undo."""
        if (cache := self._caches.get(worker)) is None:
            return lambda: None
        new = prompt.keys.get(cache.scheme, [])[cached_tokens // cache.scheme.block_tokens :]
        keys = new[:: -(len(new) // PENDING_KEYS + 1)]
        for key in keys:
            cache.pending[key] = cache.pending.get(key, 0) + 1
            self._hold(cache, key)
        return lambda: self._withdraw(cache, keys)

    def _withdraw(self, cache: _WorkerCache, keys: Sequence[int]) -> None:
        # With none left, the worker has been forgotten, and its bit may be another's.
        for key in keys if cache.pending else ():
            if left := cache.pending.pop(key) - 1:
                cache.pending[key] = left
            self._drop_unless_held(cache, key)

    def _hold(self, cache: _WorkerCache, key: int) -> None:
        others = self._holders.get(key)
        # Most keys have one holder, and then share its number instead of each having a copy.
        self._holders[key] = others | cache.bit if others else cache.bit

    def _drop_unless_held(self, cache: _WorkerCache, key: int) -> None:
        if key not in cache.reported and key not in cache.pending:
            holders = self._holders.pop(key, cache.bit)
            if holders != cache.bit:
                self._holders[key] = holders & ~cache.bit

    # ---- Looking up ----

    def is_reported(self, worker: Worker, prompt: PromptHashes, tokens: int) -> bool:
        """Whether the worker has a prefix that it matched, and is not still computing it."""
        cache = self._caches[worker]
        key = prompt.keys[cache.scheme][tokens // cache.scheme.block_tokens - 1]
        return key in cache.reported

    def match(self, prompt: PromptHashes) -> "PrefixMatch":
        """Finds each worker's longest prefix by its last key, since workers report with gaps."""
        levels = []
        for (size, _), keys in prompt.keys.items():
            seen = 0
            found = map(self._holders.get, reversed(keys))
            for tokens, holders in zip(count(len(keys) * size, -size), found):
                if holders and holders != seen and holders & ~seen:
                    levels.append((tokens, holders & ~seen))
                    seen |= holders
        return PrefixMatch(self, sorted(levels, reverse=True))


class PrefixMatch(NamedTuple):
    """Each worker's cached prefix of one prompt. Valid until the index next changes."""

    source: PrefixIndex
    # Longest first: a number of tokens, and the workers that have just so many.
    levels: Sequence[tuple[int, int]]

    def tokens_on(self, worker: Worker) -> int:
        if cache := self.source._caches.get(worker):
            for tokens, holders in self.levels:
                if holders & cache.bit:
                    return tokens
        return 0

    def longer_than(self, tokens: int) -> Iterator[tuple[int, Worker]]:
        """Yields the workers of any role that have more, each with its tokens, longest first."""
        for length, holders in self.levels:
            if length > tokens:
                yield from ((length, self.source._by_bit[bit]) for bit in _bits(holders))

    def best(self, role: RoleName, start: int) -> Iterator[Worker]:
        """Yields workers by longest prefix. `start` rotates the order among equals."""
        for _, holders in self.levels:
            if holders := holders & self.source._roles[role]:
                skipped = _lowest(holders, start % holders.bit_count())
                for part in (holders ^ skipped, skipped):
                    yield from map(self.source._by_bit.__getitem__, _bits(part))


def _lowest(mask: int, count: int) -> int:
    """Returns the lowest `count` set bits of the mask."""

    def below(place: int) -> int:
        return mask & ((1 << place) - 1)

    return below(bisect_left(range(mask.bit_length()), count, key=lambda p: below(p).bit_count()))


def _bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest
        mask ^= lowest
