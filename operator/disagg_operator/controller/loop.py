"""The leader's control loop: reconciles whatever a watch or the periodic relist enqueues."""

import asyncio
import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from disagg_api.kubernetes_client import ApiError, Client
from disagg_api.spec import NAME_PATTERN
from disagg_operator.controller import watcher
from disagg_operator.controller.reconciler import (
    Reconciler,
    listed_kinds,
    serves_leader_worker_sets,
)
from disagg_operator.resources.kinds import DISAGG_DEPLOYMENT
from disagg_operator.settings import Settings

BATCH_DEPLOYMENTS = 50
RETRY_S = 2.0
# How often to look for the LeaderWorkerSet CRD while it is missing.
MISSING_CRD_RELIST_S = 5.0
# Changes come in bursts, which one round can then cover.
GATHER_S = 0.2

logger = logging.getLogger(__name__)


class WorkQueue:
    """A FIFO of deployments to reconcile, with each at most once."""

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
        """Dequeues a batch of deployments that share the oldest entry's namespace."""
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


class Controller:
    def __init__(
        self,
        client: Client,
        reconciler: Reconciler,
        settings: Settings,
        *,
        namespace: str | None,
        relist_s: float,
        on_relist: Callable[[], None],
    ) -> None:
        self._client = client
        self._reconciler = reconciler
        self._settings = settings
        self._namespace = namespace
        self._relist_s = relist_s
        self._on_relist = on_relist
        self._queue = WorkQueue()
        self._listed: list[tuple[str, str]] = []
        self._watching: asyncio.Task[None] | None = None
        self._watches_leader_worker_sets = False

    async def run(self) -> None:
        """Relists and reconciles in one loop, so that a stuck reconcile fails liveness."""
        try:
            while True:
                pause_s = await self._relist()
                await self._work_until(time.monotonic() + pause_s)
        finally:
            if self._watching:
                self._watching.cancel()

    async def _relist(self) -> float:
        """Makes up for any event that was missed. Returns the time until the next relist."""
        try:
            has_crd = await serves_leader_worker_sets(self._client)
            resources, _ = await self._client.list_all(DISAGG_DEPLOYMENT, self._namespace)
        except ApiError as error:
            logger.warning("cannot list DisaggDeployments: %s", error)
            return RETRY_S
        self._watch(has_crd)
        listed = [(each["metadata"]["namespace"], each["metadata"]["name"]) for each in resources]
        # Also those of the last list, as the missed event may have been a deletion.
        for namespace, name in (*listed, *self._listed):
            self._queue.add(namespace, name)
        self._listed = listed
        self._on_relist()
        return self._relist_s if has_crd else min(self._relist_s, MISSING_CRD_RELIST_S)

    def _watch(self, has_crd: bool) -> None:
        if self._watching:
            if has_crd == self._watches_leader_worker_sets:
                return
            self._watching.cancel()
        children = listed_kinds(self._settings, with_leader_worker_sets=has_crd)
        watching = watcher.watch(children, self._namespace, self._queue.add)
        self._watching, self._watches_leader_worker_sets = asyncio.create_task(watching), has_crd

    async def _work_until(self, deadline_s: float) -> None:
        loop = asyncio.get_running_loop()
        while (left_s := deadline_s - time.monotonic()) > 0:
            if self._queue:
                namespace, names = self._queue.take()
                for name in await self._reconciler.reconcile(namespace, names):
                    loop.call_later(RETRY_S, self._queue.add, namespace, name)
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._queue.wait(), left_s)
                    await asyncio.sleep(GATHER_S)
