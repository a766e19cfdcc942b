"""Runs one `trtllm-serve` server of a disaggregated deployment, from start to drain."""

import asyncio
import ipaddress
import logging
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from disagg_api.rpc import join_address
from disagg_api.spec import RoleName, Spec
from disagg_cli.launcher.context import open_launch_context
from disagg_cli.launcher.ports import Ports
from disagg_cli.trtllm.serving.front import Front
from disagg_cli.trtllm.serving.processes import ServerProcesses, SpawnContext

SHUTDOWN_TIMEOUT_S = 1.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Server:
    host: str
    port: int
    role: RoleName | None
    # For each role that it may take: what orchestrators are told, and what its children read.
    specs: Mapping[RoleName, Spec]
    pinned: Mapping[RoleName, Spec]
    log_level: str
    token: str = field(repr=False)

    async def run(self, ports: Ports) -> None:
        """Returns after a drain. Raises CommandError on any other end. No child is left."""
        async with (
            open_launch_context(self.token, len("prefill")) as launch,
            asyncio.TaskGroup() as tasks,
        ):
            await self._serve(SpawnContext(self.pinned, launch, ports, tasks, self.log_level))

    async def _serve(self, spawn: SpawnContext) -> None:
        signals, http = spawn.launch.signals, spawn.launch.http
        processes = ServerProcesses(spawn, self.role)
        second_signal = spawn.tasks.create_task(signals.fail_on_second())
        if self.role and not ipaddress.ip_address(self.host).is_unspecified:
            processes.claim(self.role, self.host)
        async with AsyncExitStack() as stack:
            relays = await stack.enter_async_context(_session_for_relays())
            app = web.Application()
            app.add_routes(Front(processes, self.specs, self.token, http, relays).routes())
            runner = web.AppRunner(
                app,
                access_log=None,
                auto_decompress=False,
                handler_cancellation=True,
                shutdown_timeout=SHUTDOWN_TIMEOUT_S,
            )
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, self.host, self.port).start()
            waits = (
                "" if processes.worker else "; the model loads when an orchestrator or client asks"
            )
            log.info("listening on http://%s%s", join_address(self.host, self.port), waits)
            await signals.drain.wait()
            await processes.stop()
        second_signal.cancel()


def _session_for_relays() -> aiohttp.ClientSession:
    """Opens a client with no connection or time limits, since the router enforces both."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
    )
