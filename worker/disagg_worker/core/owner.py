"""One owner's pools, a pool for each group, and the requests that have blocks in them.

A worker has one owner or, under attention data parallelism, one for each tensor rank.
"""

from bisect import insort
from operator import attrgetter

from disagg_worker.core.catalog import Catalog
from disagg_worker.core.groups import Group, Start, WindowedGroup
from disagg_worker.core.layout import blocks_for
from disagg_worker.core.limits import Limits
from disagg_worker.core.request import Request

AGE = attrgetter("number")


class Owner:
    def __init__(self, limits: Limits, number: int, catalog: Catalog) -> None:
        self.number = number
        self.groups = [
            (Group if retention.window is None else WindowedGroup)(limits, index, catalog)
            for index, retention in enumerate(limits.retentions)
        ]
        catalog.shelves.append([group.pool.hashes for group in self.groups])
        catalog.capacity += self.groups[0].pool.total
        # Oldest first.
        self.requests: list[Request] = []
        self._size = limits.block_tokens

    # ---- Questions, which change nothing ----

    def room(self) -> list[int]:
        return [group.room for group in self.groups]

    def capacity(self, request: Request) -> int:
        """How many such requests the pools hold when empty, if they share nothing."""
        return min(group.pool.total // group.price(request, Start(0, 0)) for group in self.groups)

    def longest_prefix(self, request: Request, *, handed_off: bool) -> Start:
        """The longest for which every group has what it needs. A window needs the blocks before
        the place where computing goes on, and after a hand-off that is the prompt's end."""
        blocks = min(len(request.hashes), request.reusable_tokens // self._size)
        while True:
            start = Start(blocks, request.reusable_tokens if handed_off else blocks * self._size)
            for group in self.groups:
                found = group.first(request, start.position) + len(group.matched(request, start))
                blocks = min(blocks, found)
            if blocks == start.blocks:
                return start

    def afford(self, request: Request, end: int, room: list[int]) -> int:
        """How far towards `end` the request's tables can get with `room`, which pays for it."""
        length, paid = blocks_for(end, self._size), [group.paid(request) for group in self.groups]
        for index, free in enumerate(paid):
            length = min(length, free + room[index])
        for index, free in enumerate(paid):
            room[index] -= max(0, length - free)
        return min(end, length * self._size)

    # ---- Changes ----

    def open(self, request: Request, start: Start) -> None:
        insort(self.requests, request, key=AGE)
        request.owner, request.computed = self.number, start.blocks * self._size
        request.claims = [0] * len(self.groups)
        request.tables = [group.open(request, start) for group in self.groups]
        request.covered = min(map(len, request.tables)) * self._size
        request.most_blocks = max(request.most_blocks, request.held_blocks)

    def grow(self, request: Request, end: int) -> None:
        for group in self.groups:
            group.grow(request, blocks_for(end, self._size))
        request.most_blocks = max(request.most_blocks, request.held_blocks)

    def advance(self, request: Request, filled: range) -> None:
        for group in self.groups:
            group.advance(request, filled)

    def trim(self, request: Request) -> None:
        for group in self.groups:
            group.trim(request)

    def close(self, request: Request) -> None:
        for group in self.groups:
            group.close(request)
        request.tables, request.covered = [], 0
        self.requests.remove(request)
