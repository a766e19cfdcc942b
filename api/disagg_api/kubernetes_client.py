"""The API server as plain JSON, with a deadline on every call and one type of error.

The client library finds credentials and keeps rotating tokens fresh. Its generated models are
left unused, as they are slow and large, and drop the fields that they do not know.
"""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

import aiohttp
import orjson
from kubernetes_asyncio import client, config

from disagg_api.errors import ConfigError
from disagg_api.kubernetes import Kind, Object

REQUEST_TIMEOUT_S = 20.0
PAGE_ITEMS = 250
MERGE_PATCH = {"Content-Type": "application/merge-patch+json"}


class ApiError(Exception):
    """A refusal in the API server's words. `status` is None when no answer came."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status


async def load_configuration() -> client.Configuration:
    """Loads credentials from $KUBECONFIG, else the service account, else ~/.kube/config."""
    configuration = client.Configuration()
    path = os.environ.get("KUBECONFIG")
    try:
        if not path and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
            # A pod's HTTPS_PROXY is for the model hub, and Python reads no CIDR in NO_PROXY.
            configuration.trust_env = False
        else:
            await config.load_kube_config(
                path or None, client_configuration=configuration, persist_config=False
            )
    except Exception as error:
        # For a malformed file, the library raises whatever it happens to run into.
        raise ConfigError(
            f"no credentials for Kubernetes ({error}): "
            "set KUBECONFIG, or run in a pod that mounts its service account's token"
        ) from None
    return configuration


class Client:
    def __init__(self, library: client.ApiClient) -> None:
        self._library = library

    async def request(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        *,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Object:
        async with self._open(method, path, body, query, headers, REQUEST_TIMEOUT_S) as response:
            answer: Object = orjson.loads(await response.read())
            return answer

    async def find(self, path: str, headers: Mapping[str, str] | None = None) -> Object | None:
        try:
            return await self.request("GET", path, headers=headers)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def list_all(
        self, kind: Kind, namespace: str | None, selector: str = "", *, fields: str = ""
    ) -> tuple[list[Object], str]:
        """The objects as they are now, and the resource version to watch them from."""
        items: list[Object] = []
        query = {"labelSelector": selector, "limit": str(PAGE_ITEMS)}
        if fields:
            query["fieldSelector"] = fields
        while True:
            page = await self.request("GET", kind.path(namespace), query=query)
            items += (kind.new(**item) if "kind" not in item else item for item in page["items"])
            if not page["metadata"].get("continue"):
                return items, page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"]["continue"]

    async def watch(
        self, kind: Kind, namespace: str, selector: str, version: str, duration_s: int
    ) -> AsyncIterator[tuple[str, Object]]:
        """Each change after `version` as its type and the object, until `duration_s` is over."""
        query = {
            "watch": "true",
            "labelSelector": selector,
            "resourceVersion": version,
            "timeoutSeconds": str(duration_s),
        }
        limit_s = duration_s + REQUEST_TIMEOUT_S
        async with self._open("GET", kind.path(namespace), None, query, None, limit_s) as response:
            async for line in response.content:
                event = orjson.loads(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["code"], event["object"]["message"])
                yield event["type"], event["object"]

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        body: Object | None,
        query: Mapping[str, str] | None,
        headers: Mapping[str, str] | None,
        timeout_s: float,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        call: Any = self._library.call_api
        try:
            response = await call(
                path,
                method,
                query_params=list((query or {}).items()),
                header_params=dict(headers or {}),
                body=body,
                auth_settings=["BearerToken"],
                _preload_content=False,
                _request_timeout=timeout_s,
            )
            async with response:
                if not response.ok:
                    raise ApiError(response.status, _refusal(await response.read()))
                yield response
        except (aiohttp.ClientError, OSError, orjson.JSONDecodeError) as error:
            reason = str(error) or type(error).__name__
            raise ApiError(None, f"no answer from the API server: {reason}") from None


def _refusal(body: bytes) -> str:
    try:
        return str(orjson.loads(body)["message"])
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return body[:200].decode(errors="replace").strip()


@asynccontextmanager
async def connect() -> AsyncIterator[Client]:
    async with client.ApiClient(await load_configuration()) as library:
        yield Client(library)
