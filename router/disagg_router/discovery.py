"""How the router learns where workers are."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Protocol

from disagg_api.spec import RoleName


@dataclass(frozen=True, order=True)
class Endpoint:
    """Where one worker serves gRPC, as `host:port`."""

    role: RoleName
    address: str


class Discovery(Protocol):
    """A source of endpoints."""

    def watch(self) -> AsyncIterator[frozenset[Endpoint]]:
        """Yield the whole set of endpoints, at once and then after each change."""


class StaticDiscovery:
    """A list of endpoints that never changes."""

    def __init__(self, endpoints: Iterable[Endpoint]) -> None:
        self._endpoints = frozenset(endpoints)

    async def watch(self) -> AsyncIterator[frozenset[Endpoint]]:
        """Yield the endpoints once, then wait until cancelled."""
        yield self._endpoints
        await asyncio.Event().wait()
