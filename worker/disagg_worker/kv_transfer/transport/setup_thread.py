"""Makes and destroys a library's object for each link, where the watchdog can see it hang.

Either takes milliseconds, and a storm may bring a hundred, so the event loop does neither.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from disagg_worker.kv_transfer.transport.interface import Setups
from disagg_worker.utils import cuda_driver

T = TypeVar("T")


class SetupThread:
    def __init__(self, name: str, *, cuda: bool) -> None:
        self.setups = Setups()
        self._executor = ThreadPoolExecutor(
            1, name, initializer=cuda_driver.enter_context if cuda else None
        )

    async def build(self, job: Callable[[], T]) -> T:
        # As a future's result, what no one waits for any more would be destroyed on the loop.
        made: list[T] = []
        making = self._executor.submit(self._counted, lambda: made.append(job()))
        try:
            await asyncio.wrap_future(making)
        except asyncio.CancelledError:
            self.destroy_later(made.clear)
            raise
        return made.pop()

    def destroy_later(self, job: Callable[[], None]) -> None:
        self._executor.submit(self._counted, job)

    def _counted(self, job: Callable[[], None]) -> None:
        self.setups.begun += 1
        try:
            job()
        finally:
            if not self.setups.broken:
                self.setups.ended += 1
