"""In place of kube-proxy: each connection to a Service's address goes to a ready pod behind it."""

import asyncio
import contextlib
import random
from functools import partial

from e2e.harness.api import Api, Object, is_ready
from e2e.harness.node.probes import port_number


class ServiceProxy:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._serving_pods: dict[str, Object] = {}
        self._services: dict[str, Object] = {}
        self._listeners: dict[str, list[asyncio.Server]] = {}

    async def run(self) -> None:
        await asyncio.gather(self._follow_pods(), self._follow_services())

    async def _follow_pods(self) -> None:
        async for pod, exists in self._api.changes("/api/v1/pods"):
            self._serving_pods.pop(pod["metadata"]["uid"], None)
            if exists and is_ready(pod) and "deletionTimestamp" not in pod["metadata"]:
                self._serving_pods[pod["metadata"]["uid"]] = pod

    async def _follow_services(self) -> None:
        async for service, exists in self._api.changes("/api/v1/services"):
            uid, spec = service["metadata"]["uid"], service["spec"]
            previous = self._services.pop(uid, None)
            if exists:
                self._services[uid] = service
            # Closing a listener resets the connections that it has yet to accept.
            if exists and previous and previous["spec"] == spec:
                continue
            for listener in self._listeners.pop(uid, []):
                listener.close()
            if exists and "selector" in spec and spec["clusterIP"] != "None":
                self._listeners[uid] = [
                    await asyncio.start_server(
                        partial(self._forward, service, port), spec["clusterIP"], port["port"]
                    )
                    for port in spec["ports"]
                ]

    async def _forward(
        self,
        service: Object,
        port: Object,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        pods = [pod for pod in self._serving_pods.values() if _selects(service, pod)]
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if pods:
                pod = random.choice(pods)
                number = port_number(pod["spec"]["containers"][0], port["targetPort"])
                from_pod, to_pod = await asyncio.open_connection(pod["status"]["podIP"], number)
                await asyncio.gather(_pump(reader, to_pod), _pump(from_pod, writer))


def _selects(service: Object, pod: Object) -> bool:
    matches = service["spec"]["selector"].items() <= pod["metadata"].get("labels", {}).items()
    return bool(matches and service["metadata"]["namespace"] == pod["metadata"]["namespace"])


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
