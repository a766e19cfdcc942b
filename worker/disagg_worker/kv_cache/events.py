"""KV cache events: the block hashes that a worker stores and removes, for prefix-aware routing.

A hash counts as stored while every cache group of some DP rank has its block. A prompt's reusable
prefix ends at its last stored hash, since sliding windows drop the earlier ones.
"""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from itertools import chain
from typing import NamedTuple


class KVEvents(NamedTuple):
    """A batch of events. Either list may repeat what the subscriber knows already."""

    # The subscriber must first forget all earlier events.
    reset: bool
    stored: list[bytes]
    removed: list[bytes]


class KVEventPublisher:
    def __init__(self) -> None:
        # Per DP rank, the hashes in each cache group.
        self.pool_hashes: list[Sequence[Collection[bytes]]] = []
        self.capacity = 0
        self.subscriptions: list[KVEventSubscription] = []

    def __contains__(self, digest: bytes) -> bool:
        return any(all(digest in group for group in dp_rank) for dp_rank in self.pool_hashes)

    def notify(self, hashes: Sequence[bytes]) -> None:
        for subscription in self.subscriptions:
            subscription.notify(hashes)


class KVEventSubscription:
    """One subscriber's unsent events. It starts with a full snapshot, and falls back to one when
    the backlog outgrows it."""

    def __init__(self, kv_events: KVEventPublisher) -> None:
        self._publisher = kv_events
        self._reset = True
        self._unsent: OrderedDict[bytes, None] = OrderedDict()
        kv_events.subscriptions.append(self)

    @property
    def pending(self) -> bool:
        return self._reset or bool(self._unsent)

    def notify(self, hashes: Sequence[bytes]) -> None:
        if self._reset:
            return
        for digest in hashes:
            self._unsent[digest] = None
        if len(self._unsent) > 2 * self._publisher.capacity:
            self._reset = True
            self._unsent.clear()

    def take(self, most: int) -> KVEvents:
        """Returns events for up to `most` hashes. The rest stay pending."""
        kv_events, changes = self._publisher, KVEvents(self._reset, [], [])
        if self._reset:
            self._reset = False
            self._unsent = OrderedDict.fromkeys(chain(*(each[0] for each in kv_events.pool_hashes)))
        for _ in range(min(most, len(self._unsent))):
            digest, _ = self._unsent.popitem(last=False)
            (changes.stored if digest in kv_events else changes.removed).append(digest)
        return changes

    def close(self) -> None:
        self._publisher.subscriptions.remove(self)
