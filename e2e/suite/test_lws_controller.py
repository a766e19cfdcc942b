"""The LeaderWorkerSet stand-in must lose no object, or a test would blame the product."""

import asyncio
from collections import defaultdict

from e2e.harness.lws.__main__ import SETS, Controller
from e2e.harness.waiting import TIMEOUT_S

LWS = {
    "apiVersion": "leaderworkerset.x-k8s.io/v1",
    "kind": "LeaderWorkerSet",
    "metadata": {"namespace": "default", "name": "set", "uid": "1"},
    "spec": {"replicas": 1, "leaderWorkerTemplate": {"size": 1, "workerTemplate": {}}},
}


async def test_a_child_that_is_deleted_before_its_apply_is_answered_is_made_again():
    watches, applied = defaultdict(asyncio.Queue), asyncio.Queue()
    collected = asyncio.Event()

    class CollectingApi:
        async def changes(self, path, query):
            while True:
                yield await watches[path].get()
                watches[path].task_done()

        async def request(self, method, path, body, media_type):
            if body.get("kind") != "StatefulSet":
                return
            applied.put_nowait(body)
            if not collected.is_set():
                collected.set()
                watch = watches["/apis/apps/v1/statefulsets"]
                watch.put_nowait((body | {"metadata": body["metadata"] | {"uid": "2"}}, False))
                await watch.join()

    watches[SETS].put_nowait((LWS, True))
    async with asyncio.timeout(TIMEOUT_S), asyncio.TaskGroup() as tasks:
        running = tasks.create_task(Controller(CollectingApi()).run())
        first, second = await applied.get(), await applied.get()
        running.cancel()

    assert first == second
