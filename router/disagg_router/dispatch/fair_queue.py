"""The order in which waiting generations get a place on a decode worker.

The client that holds the fewest places goes first, and equals take turns. Within a client it is
weighted fair queueing: a request is tagged with the client's clock, plus the tokens that it would
hold with one more choice. So a short prompt overtakes a long one, until the clock has caught up
with that one's tag.
"""

import heapq
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from disagg_api.fairness import Ledger, Share
from disagg_router.dispatch.generation import Generation

# What a place costs, whatever the prompt.
SLOT_TOKENS = 256
# As on the workers: requests age by this much of their fair share of what is placed.
AGEING_RATE = 0.5


class _Tag(NamedTuple):
    tokens: float
    number: int
    request: int


@dataclass(slots=True)
class _ClientQueue:
    """One client's. The heap may also have tags that have since been replaced."""

    # When it began to wait, or was last served.
    turn: int
    clock: float = 0.0
    choices: dict[int, dict[int, Generation]] = field(default_factory=dict)
    tags: dict[int, _Tag] = field(default_factory=dict)
    heap: list[_Tag] = field(default_factory=list)

    def first_of(self, request: int) -> Generation:
        """Choices are placed in their order, so a paused one comes before one that never ran."""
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
        """Call it when the places that a request holds have changed."""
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
    # Equal for the requests that have one share between them. It is never a key or a user's text.
    name: bytes = b""
    # The most urgent `priority` that counts against other clients. Lower is sooner, as in vLLM.
    priority_ceiling: int | None = None


ANONYMOUS = Client()
