"""A thread pool with fair queuing, in which a busy client delays another by at most one job."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from disagg_api.errors import Code, RequestError

T = TypeVar("T")


@dataclass(slots=True)
class _Account:
    used_s: float
    # Its turns, both those that wait and those that are under way.
    open_turns: int = 0
    waiting: deque[asyncio.Future[None]] = field(default_factory=deque)


class FairThreads:
    """Gives the next turn to the waiting client that has used the least thread time."""

    def __init__(self, count: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(count, name)
        self._free = count
        self._accounts: dict[bytes, _Account] = {}

    async def run(self, client: bytes, work: Callable[[], T]) -> T:
        async with self.turn(client):
            return await self.call(work)

    async def call(self, work: Callable[[], T]) -> T:
        """Runs `work` on a thread. The caller must hold a turn."""
        return await asyncio.wrap_future(self._executor.submit(work))

    @asynccontextmanager
    async def turn(self, client: bytes, timeout_s: float | None = None) -> AsyncIterator[None]:
        """Raises RequestError if the turn has not come within `timeout_s`."""
        if client not in self._accounts:
            # A newcomer starts level with the others, so being idle earns nothing.
            least_s = min((each.used_s for each in self._accounts.values()), default=0.0)
            self._accounts[client] = _Account(least_s)
        account, granted = self._accounts[client], asyncio.get_running_loop().create_future()
        account.open_turns += 1
        account.waiting.append(granted)
        self._grant()
        began = None
        try:
            try:
                await asyncio.wait_for(granted, timeout_s)
            except TimeoutError:
                message = (
                    f"earlier requests kept the router busy for {timeout_s:g} s; try again later"
                )
                raise RequestError(Code.OVERLOADED, message) from None
            began = time.monotonic()
            yield
        finally:
            self._free += not granted.cancelled()
            account.used_s += 0.0 if began is None else time.monotonic() - began
            account.open_turns -= 1
            if not account.open_turns:
                del self._accounts[client]
            self._grant()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _grant(self) -> None:
        while self._free and (waiting := [a for a in self._accounts.values() if a.waiting]):
            granted = min(waiting, key=lambda account: account.used_s).waiting.popleft()
            if not granted.cancelled():
                self._free -= 1
                granted.set_result(None)
