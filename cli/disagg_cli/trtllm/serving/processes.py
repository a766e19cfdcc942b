"""The processes behind one server's port: a worker in one role, and at times a router for it."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from disagg_api.spec import RoleName, Spec
from disagg_cli.launcher.context import LaunchContext
from disagg_cli.launcher.layout import Invocation, router_invocation, worker_invocation
from disagg_cli.launcher.ports import Ports
from disagg_cli.options import LOOPBACK

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SpawnContext:
    """Everything needed to start a process."""

    specs: Mapping[RoleName, Spec]
    launch: LaunchContext
    ports: Ports
    tasks: asyncio.TaskGroup
    log_level: str


class _Supervised:
    """A program that is restarted when it dies. If that cannot help, the task group fails."""

    def __init__(
        self,
        invocation: Invocation,
        role: RoleName,
        spawn: SpawnContext,
        after: "RoleWorker | None",
    ) -> None:
        self.url = invocation.url
        self.ready, self.gone = asyncio.Event(), asyncio.Event()
        self._child = spawn.launch.child(invocation, spawn.specs[role])
        self._name, self._after = invocation.name, after
        self._task = spawn.tasks.create_task(self._run())
        self._task.add_done_callback(lambda _: self.gone.set())

    async def stop(self) -> None:
        self._child.retire()
        if self._after:
            await self._after.stop()
        if self.ready.is_set():
            await self._child.drain()
        self._task.cancel()
        await self.gone.wait()

    async def _run(self) -> None:
        # Two workers would not fit in one GPU.
        if self._after:
            await self._after.stop()
        starting = asyncio.create_task(self._note_start())
        try:
            await self._child.keep_running(self.ready)
        finally:
            starting.cancel()

    async def _note_start(self) -> None:
        await self._child.wait_until_started()
        log.info("%s is ready", self._name)
        self.ready.set()


class RoleWorker:
    """A worker process with a fixed role and host, and its optional router."""

    def __init__(
        self, role: RoleName, host: str, spawn: SpawnContext, after: "RoleWorker | None"
    ) -> None:
        self.role, self.host, self._spawn = role, host, spawn
        self.address, invocation = worker_invocation(
            role, role, spawn.specs[role], host, spawn.ports, spawn.log_level
        )
        self.process = _Supervised(invocation, role, spawn, after)
        self._router: _Supervised | None = None

    async def router_url(self) -> str | None:
        """Starts a router for this worker alone. None if it is stopped before it can serve."""
        spawn = self._spawn
        if self._router is None:
            invocation = router_invocation(
                spawn.specs["decode"],
                LOOPBACK,
                spawn.ports.reserve(LOOPBACK),
                [f"decode={self.address}"],
                spawn.log_level,
            )
            self._router = _Supervised(
                replace(invocation, started_path="/health"), "decode", spawn, None
            )
        await _either(self._router.ready, self._router.gone)
        return None if self._router.gone.is_set() else self._router.url

    async def stop(self) -> None:
        if self._router:
            await self._router.stop()
        await self.process.stop()


class ServerProcesses:
    """The server's worker. A role from a flag or a claim is permanent, so KV flows one way."""

    def __init__(self, spawn: SpawnContext, role: RoleName | None) -> None:
        self._spawn = spawn
        self.role = role
        self.worker: RoleWorker | None = None
        self.stopping = False
        self._claimed = False

    def claim(self, role: RoleName, host: str) -> RoleWorker | None:
        """Returns the worker, or None if it has the other role. The first claim picks the host."""
        if self.role not in (None, role):
            return None
        worker = self.worker
        if worker is None or not (self._claimed or (worker.role, worker.host) == (role, host)):
            worker = self._start(role, host)
        self.role, self._claimed = role, True
        return worker

    def for_a_client(self, host: str) -> RoleWorker | None:
        """Returns a decode worker for a direct request, or None if this is a context server."""
        return None if self.role == "prefill" else self.worker or self._start("decode", host)

    async def stop(self) -> None:
        self.stopping = True
        if self.worker:
            await self.worker.stop()

    def _start(self, role: RoleName, host: str) -> RoleWorker:
        log.info("starting a %s worker on %s", role, host)
        self.worker = RoleWorker(role, host, self._spawn, self.worker)
        return self.worker


async def _either(*events: asyncio.Event) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
