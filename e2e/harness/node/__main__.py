"""The test node: registers itself and runs the pods that the scheduler gives it."""

import asyncio
import ipaddress
import itertools
import sys
from pathlib import Path

from e2e.harness.access import Access
from e2e.harness.api import Api
from e2e.harness.node import names
from e2e.harness.node.pod import PodRunner
from e2e.harness.node.proxy import ServiceProxy

NAME = "test-node"
CAPACITY = {"cpu": "10000", "memory": "100Ti", "ephemeral-storage": "100Ti", "pods": "10000"}


async def register(api: Api) -> None:
    labels = {"kubernetes.io/hostname": NAME, "kubernetes.io/os": "linux"}
    status = {"capacity": CAPACITY, "conditions": [{"type": "Ready", "status": "True"}]}
    node = {"metadata": {"name": NAME, "labels": labels}, "status": status}
    await api.request("POST", "/api/v1/nodes", node)
    untainted = {"spec": {"taints": None}}
    await api.request("PATCH", f"/api/v1/nodes/{NAME}", untainted, "merge-patch+json")


async def main(access: Access, bwrap: Path) -> None:
    api = Api(access)
    await register(api)
    addresses = (str(ipaddress.ip_address(access.host) + n) for n in itertools.count(1))
    hosts = names.Hosts(access.folder)
    running: dict[str, tuple[PodRunner, asyncio.Task[None]]] = {}
    async with asyncio.TaskGroup() as group:
        group.create_task(ServiceProxy(api).run())
        async for pod, exists in api.changes("/api/v1/pods", f"fieldSelector=spec.nodeName={NAME}"):
            uid = pod["metadata"]["uid"]
            if uid not in running:
                address = next(addresses)
                hosts.add(pod, address)
                runner = PodRunner(api, access, bwrap, pod, address)
                running[uid] = runner, group.create_task(runner.run())
            if exists:
                running[uid][0].update(pod)
            else:
                running.pop(uid)[1].cancel()


if __name__ == "__main__":
    folder, host, bwrap = sys.argv[1:]
    asyncio.run(main(Access(Path(folder), host), Path(bwrap)))
