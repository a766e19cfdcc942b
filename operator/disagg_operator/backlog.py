"""The deployments that need a look: each at most once, longest waiting first."""

import asyncio
import re
from itertools import islice

from disagg_api.spec import NAME_PATTERN

BATCH_DEPLOYMENTS = 50


class Backlog:
    def __init__(self) -> None:
        self._waiting: dict[tuple[str, str], None] = {}
        self._has_work = asyncio.Event()

    def add(self, namespace: str, name: str) -> None:
        # Anyone can put our label on an object, with a value that is no deployment's name.
        if re.fullmatch(NAME_PATTERN, name):
            self._waiting[namespace, name] = None
            self._has_work.set()

    async def wait(self) -> None:
        await self._has_work.wait()

    def take(self) -> tuple[str, list[str]]:
        """A namespace, and some of the names that wait in it."""
        namespace, _ = next(iter(self._waiting))
        found = (name for each, name in self._waiting if each == namespace)
        names = list(islice(found, BATCH_DEPLOYMENTS))
        for name in names:
            del self._waiting[namespace, name]
        if not self._waiting:
            self._has_work.clear()
        return namespace, names

    def __bool__(self) -> bool:
        return bool(self._waiting)
