"""Finds workers by watching Pods.

A worker is a group's leader with an address. Whether it is loading, ready or draining is for its
Session to say, which knows sooner than the kubelet does.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable

from disagg_api.kubernetes import (
    POD,
    ROLE_LABEL,
    WORKER_GRPC_PORT,
    WORKER_INDEX_LABEL,
    Object,
    has_ended,
    labels_of,
)
from disagg_api.kubernetes_client import ApiError, Client, connect
from disagg_api.rpc import join_address
from disagg_api.spec import ROLES
from disagg_router.discovery import Endpoint

# A watch can go silent without ending, so each one is given up after this long for a new list.
RELIST_S = 60
RETRY_S = 1.0

logger = logging.getLogger(__name__)


class PodDiscovery:
    def __init__(self, namespace: str, selector: str) -> None:
        self._namespace = namespace
        self._selector = selector

    async def watch(self) -> AsyncIterator[frozenset[Endpoint]]:
        """Yields on each change. While the API server is away, the last set stands."""
        known: frozenset[Endpoint] | None = None
        failure = ""
        async with connect() as client:
            while True:
                try:
                    async for endpoints in self._list_then_watch(client):
                        failure = ""
                        if endpoints != known:
                            known = endpoints
                            yield endpoints
                except ApiError as error:
                    if str(error) != failure:
                        failure = str(error)
                        logger.warning("cannot watch pods; keeping the known workers: %s", error)
                await asyncio.sleep(RETRY_S)

    async def _list_then_watch(self, client: Client) -> AsyncIterator[frozenset[Endpoint]]:
        pods, version = await client.list_all(POD, self._namespace, self._selector)
        by_name = {pod["metadata"]["name"]: endpoint_of(pod) for pod in pods}
        yield _present(by_name.values())
        changes = client.watch(POD, self._namespace, self._selector, version, RELIST_S)
        async for change, pod in changes:
            by_name[pod["metadata"]["name"]] = None if change == "DELETED" else endpoint_of(pod)
            yield _present(by_name.values())


def endpoint_of(pod: Object) -> Endpoint | None:
    labels = labels_of(pod)
    address = pod.get("status", {}).get("podIP")
    if not address or has_ended(pod) or labels.get(WORKER_INDEX_LABEL, "0") != "0":
        return None
    for role in ROLES:
        if labels.get(ROLE_LABEL) == role:
            return Endpoint(role, join_address(address, WORKER_GRPC_PORT))
    return None


def _present(endpoints: Iterable[Endpoint | None]) -> frozenset[Endpoint]:
    return frozenset(filter(None, endpoints))
