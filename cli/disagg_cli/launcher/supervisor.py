"""A local deployment's life: start everything, announce it, and stop it in order."""

import asyncio
import logging
import secrets
import signal
import time
from collections.abc import Callable, Coroutine
from functools import partial

import aiohttp

from disagg_cli.failure import CommandError
from disagg_cli.launcher.child import Child
from disagg_cli.launcher.health import PROBE_PERIOD_S
from disagg_cli.launcher.layout import Layout
from disagg_cli.launcher.output import Output
from disagg_cli.launcher.process import Spawner, child_environment, guarded_process_group
from disagg_cli.launcher.readiness import wait_until_ready

# Wrappers such as `timeout` deliver one signal twice: to the process, and to its group.
SAME_SIGNAL_S = 0.1

log = logging.getLogger(__name__)


class Signals:
    """The first asks for a drain, and a second for the end."""

    def __init__(self) -> None:
        self.drain, self.kill = asyncio.Event(), asyncio.Event()
        self._first_at = 0.0

    def listen(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._on_signal)
        loop.add_signal_handler(signal.SIGTERM, self._on_signal)
        # Under `nohup`, go on serving.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            loop.add_signal_handler(signal.SIGHUP, self.drain.set)

    async def fail_on_second(self) -> None:
        await self.kill.wait()
        raise CommandError("stopped at once by a second signal; requests in flight were cut off")

    def _on_signal(self) -> None:
        if not self.drain.is_set():
            self._first_at = time.monotonic()
            self.drain.set()
        elif time.monotonic() - self._first_at > SAME_SIGNAL_S:
            self.kill.set()


async def supervise(layout: Layout) -> None:
    """Returns after a drain. Raises CommandError on any other end. No child is left either way."""
    signals = Signals()
    signals.listen()
    programs = [layout.router, *layout.workers.values()]
    output = Output(name_width=max(len(program.name) for program in programs))
    with output.running(), guarded_process_group() as group:
        log.info("starting %s", ", ".join(program.name for program in programs))
        environment = child_environment(secrets.token_urlsafe(32))
        spawner = Spawner(layout.manifest.as_json(), group, environment)
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PROBE_PERIOD_S)) as http:
            children = [Child(program, spawner, http, output) for program in programs]
            try:
                await _run(children, partial(_announce, layout, http, output), signals)
            except* CommandError as failures:
                raise failures.exceptions[0] from None
        log.info("stopped")


async def _run(
    children: list[Child],
    announce: Callable[[asyncio.Event], Coroutine[None, None, None]],
    signals: Signals,
) -> None:
    was_ready = asyncio.Event()
    router, *workers = children

    async def keep_running(child: Child) -> None:
        try:
            await child.keep_running(was_ready)
        except CommandError:
            if was_ready.is_set():
                await router.abort()
            raise

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(keep_running(child)) for child in children]
        tasks.append(group.create_task(signals.fail_on_second()))
        announcing = group.create_task(announce(was_ready))
        await signals.drain.wait()
        announcing.cancel()
        # Before the deployment was ready there is nothing to finish.
        if was_ready.is_set():
            await _drain(router, workers)
        for task in tasks:
            task.cancel()


async def _announce(
    layout: Layout, http: aiohttp.ClientSession, output: Output, was_ready: asyncio.Event
) -> None:
    await wait_until_ready(layout, http)
    was_ready.set()
    output.announce(layout.entrance.invitation(layout.manifest.spec.served_name))


async def _drain(router: Child, workers: list[Child]) -> None:
    """The router goes first, since the requests that it finishes need the workers."""
    log.info("finishing the requests in flight; Ctrl-C again stops at once")
    router.retire()
    await router.drain()
    for worker in workers:
        worker.retire()
    await asyncio.gather(*(worker.drain() for worker in workers))
