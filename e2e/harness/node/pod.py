"""One pod's life: run its containers, publish its status, and finish its deletion."""

import asyncio
import contextlib
import shutil
from pathlib import Path

from e2e.harness.access import Access
from e2e.harness.api import Api, ApiError, Object, now, path_of
from e2e.harness.node.container import Container, PodContext

# A pod with this annotation is reported ready and runs nothing. Any other node ignores it.
PRETEND = "e2e.disagg.dev/pretend"


def pod_folder(cluster_folder: Path, pod: Object) -> Path:
    meta = pod["metadata"]
    return cluster_folder / "pods" / f"{meta['namespace']}_{meta['name']}_{meta['uid'][:8]}"


class PodRunner:
    def __init__(self, api: Api, access: Access, bwrap: Path, pod: Object, pod_ip: str) -> None:
        addresses = {"podIP": pod_ip, "podIPs": [{"ip": pod_ip}], "hostIP": access.host}
        self._api = api
        self._pod = pod | {"status": addresses | {"startTime": now()}}
        self._conditions: dict[str, Object] = {}
        self._context = PodContext(
            api=api,
            access=access,
            bwrap=bwrap,
            pod=self._pod,
            folder=pod_folder(access.folder, pod),
            status_changed=asyncio.Event(),
            deleted=asyncio.Event(),
            record_event=self._record_event,
        )
        self._containers = [Container(self._context, spec) for spec in pod["spec"]["containers"]]

    def update(self, pod: Object) -> None:
        self._pod["metadata"] = pod["metadata"]
        if "deletionTimestamp" in pod["metadata"]:
            self._context.deleted.set()

    async def run(self) -> None:
        """Returns once the pod is deleted. Cancelling it kills the containers at once."""
        if "initContainers" in self._pod["spec"]:
            raise NotImplementedError("the test node has no init containers")
        publisher = asyncio.create_task(self._publish_changes())
        try:
            await self._run_containers()
        finally:
            publisher.cancel()
            shutil.rmtree(self._context.folder / "volumes", ignore_errors=True)
        await self._publish()
        await self._api.delete(self._pod, gracePeriodSeconds=0)

    async def _run_containers(self) -> None:
        if PRETEND in self._pod["metadata"].get("annotations", {}):
            for container in self._containers:
                container.pretend()
            await self._context.deleted.wait()
            return
        self._context.folder.mkdir(parents=True, exist_ok=True)
        async with asyncio.TaskGroup() as group:
            for container in self._containers:
                group.create_task(container.run())

    async def _publish_changes(self) -> None:
        while await self._context.status_changed.wait():
            self._context.status_changed.clear()
            await self._publish()

    async def _publish(self) -> None:
        patch = {"metadata": {"uid": self._pod["metadata"]["uid"]}, "status": self._status()}
        path = f"{path_of(self._pod)}/status"
        try:
            await self._api.request("PATCH", path, patch, "strategic-merge-patch+json")
        except ApiError as error:
            if error.status != 404 and "metadata.uid" not in str(error):  # gone, or replaced
                raise

    def _status(self) -> Object:
        statuses = [container.status for container in self._containers]
        ready = all(status["ready"] for status in statuses)
        pending = any("waiting" in s["state"] and "lastState" not in s for s in statuses)
        truths = {"Initialized": True, "ContainersReady": ready, "Ready": ready}
        return {
            **self._pod["status"],
            "phase": "Pending" if pending else "Running",
            "conditions": [self._condition(kind, str(holds)) for kind, holds in truths.items()],
            "containerStatuses": statuses,
        }

    def _condition(self, kind: str, status: str) -> Object:
        if self._conditions.get(kind, {}).get("status") != status:
            self._conditions[kind] = {"type": kind, "status": status, "lastTransitionTime": now()}
        return self._conditions[kind]

    async def _record_event(self, reason: str, message: str) -> None:
        meta = self._pod["metadata"]
        about = {key: meta[key] for key in ("namespace", "name", "uid")}
        event = {
            "metadata": {"generateName": f"{meta['name']}."},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", **about},
            "type": "Normal",
            "reason": reason,
            "message": message,
        }
        with contextlib.suppress(ApiError):  # a namespace that is being deleted takes no events
            await self._api.request(
                "POST", f"/api/v1/namespaces/{about['namespace']}/events", event
            )
