"""Requests in the order of their arrival."""

from disagg_worker.core.request import Request


class Arrivals(dict[Request, None]):
    """Oldest first. To remove one costs the same however many there are, and so does to add one,
    but for the few newer ones that have overtaken it."""

    def add(self, request: Request) -> None:
        newer = []
        while self and next(reversed(self)).number > request.number:
            newer.append(self.popitem())
        self[request] = None
        self.update(reversed(newer))
