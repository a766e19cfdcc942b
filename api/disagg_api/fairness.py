"""Weighted fair sharing for routers and workers: among clients, then among a client's requests.

A request's choices count as that one request. Each step of `priority` doubles or halves a
sequence's weight, so an urgent client gets a larger share and nobody starves.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Generic, NamedTuple, Self, TypeVar

from disagg_api.v1 import worker_pb2 as pb

# Priorities are clamped to plus or minus this.
MAX_PRIORITY = 8

T = TypeVar("T", bound=Hashable)


class Share(NamedTuple):
    client: bytes = b""
    request: int = 0
    # Among clients, and among the client's own requests. Lower is sooner.
    client_priority: int = 0
    priority: int = 0

    @classmethod
    def of(cls, client: bytes, request: int, client_priority: int, priority: int) -> Self:
        return cls(client, request, _clamped(client_priority), _clamped(priority))

    @classmethod
    def from_wire(cls, wire: pb.Share) -> Self:
        return cls.of(wire.client, wire.request, wire.client_priority, wire.priority)

    def to_wire(self) -> pb.Share:
        return pb.Share(**self._asdict())

    def among_clients(self, size: float) -> float:
        return size * 2.0**self.client_priority

    def among_requests(self, size: float) -> float:
        return size * 2.0**self.priority


@dataclass(slots=True)
class _Holding(Generic[T]):
    """One request's items, oldest first, each with its size."""

    share: Share
    size: int = 0
    items: dict[T, int] = field(default_factory=dict)


@dataclass(slots=True)
class _Account(Generic[T]):
    weighted: float = 0.0
    count: int = 0
    requests: dict[int, _Holding[T]] = field(default_factory=dict)
    # Requests with several items. A request's last item is never preempted.
    several: dict[int, _Holding[T]] = field(default_factory=dict)


class Ledger(Generic[T]):
    """What each client and each of its requests holds of one resource."""

    def __init__(self, entries: Iterable[tuple[T, Share, int]] = ()) -> None:
        self._accounts: dict[bytes, _Account[T]] = {}
        self._several: dict[bytes, _Account[T]] = {}
        for entry in entries:
            self.add(*entry)

    def add(self, item: T, share: Share, size: int = 1) -> None:
        account = self._accounts.get(share.client) or _Account()
        holding = account.requests.get(share.request) or _Holding(share)
        self._accounts[share.client], account.requests[share.request] = account, holding
        holding.items[item] = size
        holding.size += size
        account.weighted += holding.share.among_clients(size)
        account.count += 1
        if account.count > 1:
            self._several[share.client] = account
        if len(holding.items) > 1:
            account.several[share.request] = holding

    def remove(self, item: T, share: Share) -> None:
        account = self._accounts[share.client]
        holding = account.requests[share.request]
        size = holding.items.pop(item)
        holding.size -= size
        account.weighted -= holding.share.among_clients(size)
        account.count -= 1
        if len(holding.items) == 1:
            del account.several[share.request]
        elif not holding.items:
            del account.requests[share.request]
        if account.count == 1:
            del self._several[share.client]
        elif not account.count:
            del self._accounts[share.client]

    def of_client(self, share: Share) -> float:
        account = self._accounts.get(share.client)
        return account.weighted if account else 0.0

    def of_request(self, share: Share) -> float:
        account = self._accounts.get(share.client)
        holding = account.requests.get(share.request) if account else None
        return holding.share.among_requests(holding.size) if holding else 0.0

    def clients_with(self, share: Share) -> int:
        return len(self._accounts) + (share.client not in self._accounts)

    def requests_of(self, share: Share) -> int:
        account = self._accounts.get(share.client)
        return len(account.requests) if account else 0

    def newest_of(self, share: Share) -> Iterator[T]:
        account = self._accounts.get(share.client) or _Account()
        return (
            item for each in reversed(account.requests.values()) for item in reversed(each.items)
        )

    def to_preempt(self, share: Share, size: int, may_go: Callable[[T], bool]) -> T | None:
        """Picks a victim: an item of the heaviest client, else of this client's heaviest request.

        The victim must keep twice what the claimant will hold. That hysteresis stops it from
        preempting back, and lets nearly equal shares even out as items end.
        """
        own = self._accounts.get(share.client)
        others = (account for account in self._several.values() if account is not own)
        heaviest = max(others, key=lambda account: account.weighted, default=None)
        least = 2 * self.of_client(share) + share.among_clients(size)
        if heaviest and heaviest.weighted > least:
            holdings = chain(_largest_first(heaviest), reversed(heaviest.requests.values()))
            if found := _first(holdings, may_go):
                holding, item = found
                if heaviest.weighted - holding.share.among_clients(holding.items[item]) >= least:
                    return item
        least = 2 * self.of_request(share) + share.among_requests(size)
        if own and (found := _first(_largest_first(own), may_go)):
            holding, item = found
            if holding.share.among_requests(holding.size - holding.items[item]) >= least:
                return item
        return None


def _first(
    holdings: Iterable[_Holding[T]], may_go: Callable[[T], bool]
) -> tuple[_Holding[T], T] | None:
    found = ((each, item) for each in holdings for item in reversed(each.items) if may_go(item))
    return next(found, None)


def _largest_first(account: _Account[T]) -> list[_Holding[T]]:
    return sorted(account.several.values(), key=_weight, reverse=True)


def _weight(holding: _Holding[T]) -> float:
    return holding.share.among_requests(holding.size)


def _clamped(priority: int) -> int:
    return max(-MAX_PRIORITY, min(priority, MAX_PRIORITY))
