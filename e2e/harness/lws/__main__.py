"""A stand-in for the LeaderWorkerSet controller. As there, StatefulSets make the pods."""

import asyncio
import logging
import sys
from collections import defaultdict
from pathlib import Path

from e2e.harness.access import Access
from e2e.harness.api import Api, ApiError, Object, is_ready, now, path_of
from e2e.harness.lws import objects, webhook

SETS = "/apis/leaderworkerset.x-k8s.io/v1/leaderworkersets"
CHILDREN = ("/api/v1/pods", "/api/v1/services", "/apis/apps/v1/statefulsets")


class Controller:
    def __init__(self, api: Api) -> None:
        self._api = api
        # A set and its children, by the set's namespace and name, and then by uid.
        self._families: dict[tuple[str, str], dict[str, Object]] = defaultdict(dict)
        self._applied: dict[str, Object] = {}
        self._stale: dict[tuple[str, str], None] = {}
        self._wake = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watch(SETS, ""))
            for path in CHILDREN:
                group.create_task(self._watch(path, f"labelSelector={objects.NAME}"))
            while await self._wake.wait():
                self._wake.clear()
                stale, self._stale = self._stale, {}
                for key in stale:
                    try:
                        await self._reconcile(list(self._families[key].values()))
                    except ApiError as error:
                        logging.warning("%s: %s", key, error)

    async def _watch(self, path: str, query: str) -> None:
        async for obj, exists in self._api.changes(path, query):
            meta = obj["metadata"]
            key = meta["namespace"], meta["name"] if path == SETS else meta["labels"][objects.NAME]
            self._families[key][meta["uid"]] = obj
            if not exists:
                del self._families[key][meta["uid"]]
                self._applied.pop(path_of(obj), None)
            if obj["kind"] == "Pod":
                await self._restart_if_broken(list(self._families[key].values()), obj)
            self._stale[key] = None
            self._wake.set()

    async def _restart_if_broken(self, family: list[Object], pod: Object) -> None:
        if not any(objects.breaks_its_group(lws, pod) for lws in _live(family, "LeaderWorkerSet")):
            return
        meta = pod["metadata"]
        for leader in _live(family, "Pod"):
            # A dying member of the old group must not take the new leader with it.
            leads_it = leader["metadata"]["uid"] in (meta["uid"], _owner_of_owner(family, pod))
            if leads_it and objects.is_leader(leader):
                await self._api.delete(leader, propagationPolicy="Foreground")

    async def _reconcile(self, family: list[Object]) -> None:
        for lws in _live(family, "LeaderWorkerSet"):
            await self._apply(objects.headless_service(lws))
            await self._apply(objects.leader_set(lws))
            pods = _live(family, "Pod")
            if lws["spec"]["leaderWorkerTemplate"]["size"] > 1:
                at_once = lws["spec"]["startupPolicy"] == "LeaderCreated"
                for leader in filter(objects.is_leader, pods):
                    if at_once or is_ready(leader):
                        await self._apply(objects.worker_set(lws, leader))
            await self._publish(lws, objects.status(lws, pods))

    async def _apply(self, obj: Object) -> None:
        path = path_of(obj)
        if self._applied.get(path) == obj:
            return
        # Noted first, since a watch may tell of its deletion before the answer is read.
        self._applied[path] = obj
        try:
            url = f"{path}?fieldManager=lws&force=true"
            await self._api.request("PATCH", url, obj, "apply-patch+yaml")
        except ApiError:
            self._applied.pop(path, None)
            raise

    async def _publish(self, lws: Object, status: Object) -> None:
        known = lws.get("status", {})
        since = {
            (entry["type"], entry["status"]): entry["lastTransitionTime"]
            for entry in known.get("conditions", [])
        }
        for entry in status["conditions"]:
            entry["lastTransitionTime"] = since.get((entry["type"], entry["status"]), now())
        if status != known:
            path = f"{path_of(lws)}/status"
            await self._api.request("PATCH", path, {"status": status}, "merge-patch+json")


def _live(family: list[Object], kind: str) -> list[Object]:
    return [o for o in family if o["kind"] == kind and "deletionTimestamp" not in o["metadata"]]


def _owner_of_owner(family: list[Object], pod: Object) -> str | None:
    owners = {
        obj["metadata"]["uid"]: reference["uid"]
        for obj in (*family, pod)
        for reference in obj["metadata"].get("ownerReferences", [])
    }
    return owners.get(owners.get(pod["metadata"]["uid"]))


async def main(access: Access) -> None:
    api = Api(access)
    await webhook.serve(api, access)
    await Controller(api).run()


if __name__ == "__main__":
    folder, host = sys.argv[1:]
    asyncio.run(main(Access(Path(folder), host)))
