"""The processes behind one server's port: a worker in one role, and at times a router for it."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from disagg_api.spec import RoleName, Spec
from disagg_cli.launcher.context import Nursery
from disagg_cli.launcher.layout import Invocation, router_invocation, worker_invocation
from disagg_cli.launcher.ports import Ports
from disagg_cli.options import LOOPBACK

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tools:
    """What starting a process takes."""

    specs: Mapping[RoleName, Spec]
    nursery: Nursery
    ports: Ports
    tasks: asyncio.TaskGroup
    log_level: str


class _Kept:
    """A program that is restarted when it dies. If that cannot help, the task group fails."""

    def __init__(
        self, invocation: Invocation, role: RoleName, tools: Tools, after: "Post | None"
    ) -> None:
        self.url = invocation.url
        self.ready, self.gone = asyncio.Event(), asyncio.Event()
        self._child = tools.nursery.child(invocation, tools.specs[role])
        self._name, self._after = invocation.name, after
        self._task = tools.tasks.create_task(self._run())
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


class Post:
    """A worker, for as long as it has this role and host."""

    def __init__(self, role: RoleName, host: str, tools: Tools, after: "Post | None") -> None:
        self.role, self.host, self._tools = role, host, tools
        self.address, invocation = worker_invocation(
            role, role, tools.specs[role], host, tools.ports, tools.log_level
        )
        self.worker = _Kept(invocation, role, tools, after)
        self._router: _Kept | None = None

    async def router_url(self) -> str | None:
        """Starts a router for this worker alone. None if it is stopped before it can serve."""
        tools = self._tools
        if self._router is None:
            invocation = router_invocation(
                tools.specs["decode"],
                LOOPBACK,
                tools.ports.reserve(LOOPBACK),
                [f"decode={self.address}"],
                tools.log_level,
            )
            self._router = _Kept(replace(invocation, started_path="/health"), "decode", tools, None)
        await _either(self._router.ready, self._router.gone)
        return None if self._router.gone.is_set() else self._router.url

    async def stop(self) -> None:
        if self._router:
            await self._router.stop()
        await self.worker.stop()


class Station:
    """A role that a flag or an orchestrator gave is for life, so work always flows one way."""

    def __init__(self, tools: Tools, role: RoleName | None) -> None:
        self._tools = tools
        self.role = role
        self.post: Post | None = None
        self.stopping = False
        self._claimed = False

    def claim(self, role: RoleName, host: str) -> Post | None:
        """None if it has the other role. Of several orchestrators, the first picks the host."""
        if self.role not in (None, role):
            return None
        post = self.post
        if post is None or not (self._claimed or (post.role, post.host) == (role, host)):
            post = self._start(role, host)
        self.role, self._claimed = role, True
        return post

    def for_a_client(self, host: str) -> Post | None:
        """A decode worker, which can serve by itself. None if this is a context server."""
        return None if self.role == "prefill" else self.post or self._start("decode", host)

    async def stop(self) -> None:
        self.stopping = True
        if self.post:
            await self.post.stop()

    def _start(self, role: RoleName, host: str) -> Post:
        log.info("starting a %s worker on %s", role, host)
        self.post = Post(role, host, self._tools, self.post)
        return self.post


async def _either(*events: asyncio.Event) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
