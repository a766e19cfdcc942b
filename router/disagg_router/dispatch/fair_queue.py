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
PLACE_TOKENS = 256
# As on the workers: requests age by this much of their fair share of what is placed.
AGEING_RATE = 0.5


class _Tag(NamedTuple):
    tokens: float
    number: int
    request: int


@dataclass(slots=True)
class _Line:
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
    def __init__(self, places: Ledger[Generation]) -> None:
        self._places = places
        self._lines: dict[bytes, _Line] = {}
        self._turns = itertools.count()
        self._head: Generation | None = None

    def add(self, generation: Generation) -> None:
        share = generation.share
        line = self._lines.setdefault(share.client, _Line(next(self._turns)))
        line.choices.setdefault(share.request, {})[generation.number] = generation
        self._head = None
        if share.request not in line.tags:
            self.retag(share)

    def remove(self, generation: Generation) -> None:
        share = generation.share
        line = self._lines[share.client]
        line.turn = next(self._turns)
        line.clock += AGEING_RATE * _size(generation) / len(line.choices)
        del line.choices[share.request][generation.number]
        self._head = None
        if not line.choices[share.request]:
            del line.choices[share.request], line.tags[share.request]
            if not line.choices:
                del self._lines[share.client]

    def retag(self, share: Share) -> None:
        """Call it when the places that a request holds have changed."""
        self._head = None
        if (line := self._lines.get(share.client)) is None or share.request not in line.choices:
            return
        first = line.first_of(share.request)
        places = self._places.of_request(share) + share.among_requests(1)
        tag = _Tag(line.clock + places * _size(first), first.number, share.request)
        line.tags[share.request] = tag
        heapq.heappush(line.heap, tag)
        if len(line.heap) > 2 * len(line.tags):
            line.heap = sorted(line.tags.values())

    def head(self) -> Generation | None:
        def rank(generation: Generation) -> tuple[float, int]:
            share = generation.share
            places = self._places.of_client(share) + share.among_clients(1)
            return places, self._lines[share.client].turn

        if self._head is None:
            self._head = min((line.head() for line in self._lines.values()), key=rank, default=None)
        return self._head


def _size(generation: Generation) -> int:
    return generation.length + PLACE_TOKENS


class Client(NamedTuple):
    # Equal for the requests that have one share between them. It is never a key or a user's text.
    name: bytes = b""
    # The most urgent `priority` that counts against other clients. Lower is sooner, as in vLLM.
    priority_ceiling: int | None = None


ANONYMOUS = Client()
