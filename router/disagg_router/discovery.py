"""Service discovery: the source of worker addresses."""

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
    def watch(self) -> AsyncIterator[frozenset[Endpoint]]:
        """Yield the whole set of endpoints, at once and then after each change."""


class StaticDiscovery:
    def __init__(self, endpoints: Iterable[Endpoint]) -> None:
        self._endpoints = frozenset(endpoints)

    async def watch(self) -> AsyncIterator[frozenset[Endpoint]]:
        yield self._endpoints
        await asyncio.Event().wait()
