"""Supervises a local deployment: starts it, waits until it is ready, and drains it in order."""

import asyncio
import contextlib
import logging
import re
import secrets
import tempfile
import time
from typing import Any

import aiohttp

from disagg_api.spec import Spec
from disagg_cli.launcher.child import POLL_PERIOD_S, Child
from disagg_cli.launcher.context import LaunchContext, open_launch_context
from disagg_cli.launcher.devices import Cores
from disagg_cli.launcher.layout import Layout, lay_out
from disagg_cli.launcher.ports import Ports
from disagg_cli.launcher.preparation import fetch_if_it_fits, pinned
from disagg_worker.server.core_sharing import ROW

COUNTER_PERIOD_S = 2.0

log = logging.getLogger(__name__)


class _Progress:
    """Logs each new stage at once, and a stage's counter now and then."""

    def __init__(self) -> None:
        self._shown: dict[str, tuple[str, float]] = {}

    def report(self, name: str, text: str) -> None:
        before, shown_at = self._shown.get(name, ("", 0.0))
        same_stage = re.split(r"\d", text)[0] == re.split(r"\d", before)[0]
        if text != before and not (same_stage and time.monotonic() - shown_at < COUNTER_PERIOD_S):
            self._shown[name] = (text, time.monotonic())
            log.info("%s: %s", name, text)


async def wait_until_ready(layout: Layout, http: aiohttp.ClientSession) -> None:
    progress = _Progress()
    while True:
        status = await _read_status(layout.router.url, http)
        # Matching addresses keeps another deployment that took the port from passing for ours.
        ours = [each for each in status.get("workers", ()) if each["address"] in layout.workers]
        for worker in ours:
            name = layout.workers[worker["address"]].name
            # Until it has bound its port, the router can only say that it is unreachable.
            stage = (worker["detail"] or worker["state"]) if worker["pid"] else "starting"
            progress.report(name, stage)
        if sum(worker["state"] == "ready" for worker in ours) == len(layout.workers):
            if status["state"] == "ready":
                return
            progress.report("router", status["detail"] or status["state"])
        await asyncio.sleep(POLL_PERIOD_S)


async def _read_status(url: str, http: aiohttp.ClientSession) -> dict[str, Any]:
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with http.get(f"{url}/status") as response:
            status: dict[str, Any] = await response.json()
            return status
    return {}


def launch(
    spec: Spec, host: str, port: int, ports: Ports, log_level: str, cores: Cores | None = None
) -> None:
    """Returns after a drain. Raises CommandError on any other end. No child is left either way."""
    spec = pinned(spec, fetch_if_it_fits(spec))
    with tempfile.TemporaryFile() as core_table:
        core_table.truncate(ROW.size * (spec.prefill.replicas + spec.decode.replicas))
        layout = lay_out(spec, host, port, ports, log_level, cores, core_table.fileno())
        asyncio.run(_supervise(layout))


async def _supervise(layout: Layout) -> None:
    invocations = [layout.router, *layout.workers.values()]
    names, was_ready = [invocation.name for invocation in invocations], asyncio.Event()
    async with (
        open_launch_context(secrets.token_urlsafe(32), max(map(len, names))) as context,
        asyncio.TaskGroup() as group,
    ):
        log.info("starting %s", ", ".join(names))
        children = [context.child(invocation, layout.spec) for invocation in invocations]
        tasks = [group.create_task(child.keep_running(was_ready)) for child in children]
        tasks.append(group.create_task(context.signals.fail_on_second()))
        announcing = group.create_task(_announce(layout, context, was_ready))
        await context.signals.drain.wait()
        announcing.cancel()
        # Before the deployment was ready there is nothing to finish.
        if was_ready.is_set():
            await _drain(*children)
        for task in tasks:
            task.cancel()


async def _announce(layout: Layout, context: LaunchContext, was_ready: asyncio.Event) -> None:
    await wait_until_ready(layout, context.http)
    was_ready.set()
    context.output.announce(layout.public_endpoint.banner(layout.spec.served_name))


async def _drain(router: Child, *workers: Child) -> None:
    """Drains the router first, since the requests that it finishes need the workers."""
    log.info("finishing the requests in flight; Ctrl-C again stops at once")
    router.retire()
    await router.drain()
    for worker in workers:
        worker.retire()
    await asyncio.gather(*(worker.drain() for worker in workers))
