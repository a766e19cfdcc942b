"""Gets the LoRA adapters that requests name, on every rank, while steps go on.

An adapter is downloaded and checked before its requests may be admitted, so one that is slow or
does not fit takes no slot. It is read into a slot when admission gives it one.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from disagg_api.errors import Code, RequestError
from disagg_worker.core.adapters import Adapter
from disagg_worker.core.request import Request
from disagg_worker.engine.engine import Engine
from disagg_worker.utils.tasks import Background

log = logging.getLogger(__name__)

# One rank's part: gets and checks the files and, given a slot, loads them. Returns any failure.
AdapterAgent: TypeAlias = Callable[[Adapter, int | None], Awaitable[RequestError | None]]


class AdapterLoader:
    def __init__(
        self, engine: Engine, agents: Sequence[AdapterAgent], background: Background
    ) -> None:
        self._engine, self._agents, self._background = engine, agents, background
        self._slots = engine.scheduler.adapters
        self._checking: set[Adapter] = set()

    def start(self, request: Request) -> None:
        """Call it before the request is submitted. Raises RequestError."""
        if (adapter := request.adapter) is None or self._slots.has(adapter):
            return
        if not self._agents:
            message = "this worker keeps no room for adapters; give model.adapters in its spec"
            raise RequestError(Code.UNAVAILABLE, message)
        request.awaits_adapter = True
        if adapter not in self._checking:
            self._checking.add(adapter)
            self._background.start(self._check(adapter))

    def poll(self) -> None:
        """Starts the loads that admission has asked for."""
        for slot, adapter in self._slots.take_loads():
            self._background.start(self._load(slot, adapter))

    async def _check(self, adapter: Adapter) -> None:
        error = await self._on_all_ranks(adapter, None)
        self._checking.remove(adapter)
        self._tell_requests(adapter, error)

    async def _load(self, slot: int, adapter: Adapter) -> None:
        error = await self._on_all_ranks(adapter, slot)
        self._slots.loaded(slot, has_failed=error is not None)
        self._tell_requests(adapter, error)

    async def _on_all_ranks(self, adapter: Adapter, slot: int | None) -> RequestError | None:
        """Waits for all even after a failure, since a rank may still be writing to the slot."""
        errors = await asyncio.gather(*(agent(adapter, slot) for agent in self._agents))
        if error := next(filter(None, errors), None):
            log.warning("%s", error.message)
        return error

    def _tell_requests(self, adapter: Adapter, error: RequestError | None) -> None:
        for request in self._engine.requests_for(adapter):
            request.awaits_adapter = False
            if error is not None and request not in self._engine.scheduler.batch:
                self._engine.end(request, error)
        self._engine.readmit()
