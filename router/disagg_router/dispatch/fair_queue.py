"""Fair queueing of generations for decode batch slots.

The client with the fewest slots goes first, and equals take turns. Within a client it is weighted
fair queueing: a request's tag is the client's virtual clock, plus the tokens that it would hold
with one more choice. So a short prompt overtakes a long one until the clock catches up.
"""

import heapq
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from disagg_api.fairness import Ledger, Share
from disagg_router.dispatch.generation import Generation

# The fixed cost of a slot, added to the prompt's length.
SLOT_TOKENS = 256
# As on the workers: requests age by this much of their fair share of what is placed.
AGEING_RATE = 0.5


class _Tag(NamedTuple):
    tokens: float
    number: int
    request: int


@dataclass(slots=True)
class _ClientQueue:
    """One client's waiting requests. Stale heap tags are removed lazily."""

    # When it began to wait, or was last served.
    turn: int
    clock: float = 0.0
    choices: dict[int, dict[int, Generation]] = field(default_factory=dict)
    tags: dict[int, _Tag] = field(default_factory=dict)
    heap: list[_Tag] = field(default_factory=list)

    def first_of(self, request: int) -> Generation:
        """Returns the earliest choice, so a paused one comes before one that never ran."""
        return self.choices[request][min(self.choices[request])]

    def head(self) -> Generation:
        while self.tags.get(self.heap[0].request) is not self.heap[0]:
            heapq.heappop(self.heap)
        return self.first_of(self.heap[0].request)


class FairQueue:
    def __init__(self, slots: Ledger[Generation]) -> None:
        self._slots = slots
        self._queues: dict[bytes, _ClientQueue] = {}
        self._turns = itertools.count()
        self._head: Generation | None = None

    def add(self, generation: Generation) -> None:
        share = generation.share
        queue = self._queues.setdefault(share.client, _ClientQueue(next(self._turns)))
        queue.choices.setdefault(share.request, {})[generation.number] = generation
        self._head = None
        if share.request not in queue.tags:
            self.retag(share)

    def remove(self, generation: Generation) -> None:
        share = generation.share
        queue = self._queues[share.client]
        queue.turn = next(self._turns)
        queue.clock += AGEING_RATE * _size(generation) / len(queue.choices)
        del queue.choices[share.request][generation.number]
        self._head = None
        if not queue.choices[share.request]:
            del queue.choices[share.request], queue.tags[share.request]
            if not queue.choices:
                del self._queues[share.client]

    def retag(self, share: Share) -> None:
        """Recomputes a request's tag, after the number of slots that it holds has changed."""
        self._head = None
        if (queue := self._queues.get(share.client)) is None or share.request not in queue.choices:
            return
        first = queue.first_of(share.request)
        slots = self._slots.of_request(share) + share.among_requests(1)
        tag = _Tag(queue.clock + slots * _size(first), first.number, share.request)
        queue.tags[share.request] = tag
        heapq.heappush(queue.heap, tag)
        if len(queue.heap) > 2 * len(queue.tags):
            queue.heap = sorted(queue.tags.values())

    def head(self) -> Generation | None:
        def rank(generation: Generation) -> tuple[float, int]:
            share = generation.share
            slots = self._slots.of_client(share) + share.among_clients(1)
            return slots, self._queues[share.client].turn

        if self._head is None:
            self._head = min(
                (queue.head() for queue in self._queues.values()), key=rank, default=None
            )
        return self._head


def _size(generation: Generation) -> int:
    return generation.length + SLOT_TOKENS


class Client(NamedTuple):
    # An opaque id for the requests that share one fair share. Never a key or a user's text.
    name: bytes = b""
    # The most urgent `priority` that counts against other clients. Lower is sooner, as in vLLM.
    priority_ceiling: int | None = None


ANONYMOUS = Client()
