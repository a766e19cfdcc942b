"""A local deployment's life: start everything, announce it, and stop it in order."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine
from functools import partial

from disagg_api.spec import Spec
from disagg_cli.launcher.child import Child
from disagg_cli.launcher.cores import Cores
from disagg_cli.launcher.layout import Layout, lay_out
from disagg_cli.launcher.nursery import Nursery, open_nursery
from disagg_cli.launcher.ports import Ports
from disagg_cli.launcher.preparation import fetch_if_it_fits, pinned
from disagg_cli.launcher.readiness import wait_until_ready
from disagg_cli.launcher.signals import Signals

log = logging.getLogger(__name__)


def launch(
    spec: Spec, host: str, port: int, ports: Ports, log_level: str, cores: Cores | None = None
) -> None:
    """Returns after a drain. Raises CommandError on any other end. No child is left either way."""
    spec = pinned(spec, fetch_if_it_fits(spec))
    asyncio.run(_supervise(lay_out(spec, host, port, ports, log_level, cores)))


async def _supervise(layout: Layout) -> None:
    invocations = [layout.router, *layout.workers.values()]
    names = [invocation.name for invocation in invocations]
    async with open_nursery(secrets.token_urlsafe(32), max(map(len, names))) as nursery:
        log.info("starting %s", ", ".join(names))
        children = [nursery.child(invocation, layout.spec) for invocation in invocations]
        await _run(children, partial(_announce, layout, nursery), nursery.signals)


async def _run(
    children: list[Child],
    announce: Callable[[asyncio.Event], Coroutine[None, None, None]],
    signals: Signals,
) -> None:
    was_ready = asyncio.Event()
    router, *workers = children

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(child.keep_running(was_ready)) for child in children]
        tasks.append(group.create_task(signals.fail_on_second()))
        announcing = group.create_task(announce(was_ready))
        await signals.drain.wait()
        announcing.cancel()
        # Before the deployment was ready there is nothing to finish.
        if was_ready.is_set():
            await _drain(router, workers)
        for task in tasks:
            task.cancel()


async def _announce(layout: Layout, nursery: Nursery, was_ready: asyncio.Event) -> None:
    await wait_until_ready(layout, nursery.http)
    was_ready.set()
    nursery.output.announce(layout.entrance.invitation(layout.spec.served_name))


async def _drain(router: Child, workers: list[Child]) -> None:
    """The router goes first, since the requests that it finishes need the workers."""
    log.info("finishing the requests in flight; Ctrl-C again stops at once")
    router.retire()
    await router.drain()
    for worker in workers:
        worker.retire()
    await asyncio.gather(*(worker.drain() for worker in workers))
