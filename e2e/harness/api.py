"""The API client of the test node and the LeaderWorkerSet stand-in. It outwaits an outage."""

import asyncio
import json
import ssl
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any, TypeAlias

import aiohttp

from e2e.harness.access import Access

Object: TypeAlias = dict[str, Any]
RETRY_S = 0.3
# A starting API server answers with these until it has loaded its roles and resources.
_TRY_AGAIN = (429, 500, 503, 504)
# Its admission plugins refuse a write with a 403 and these words, until their caches are full.
_NOT_READY = "not yet ready to handle request"


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def path_of(obj: Object) -> str:
    version, meta = obj["apiVersion"], obj["metadata"]
    root = "/api/v1" if version == "v1" else f"/apis/{version}"
    return f"{root}/namespaces/{meta['namespace']}/{obj['kind'].lower()}s/{meta['name']}"


def is_ready(pod: Object) -> bool:
    conditions = pod["status"].get("conditions", [])
    return any(entry["type"] == "Ready" and entry["status"] == "True" for entry in conditions)


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Api:
    def __init__(self, access: Access) -> None:
        self._session = aiohttp.ClientSession(
            access.url,
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=access.ca)),
            headers={"Authorization": f"Bearer {access.admin_token}"},
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=1 << 22,  # a watch event is one line
        )

    async def request(
        self, method: str, path: str, body: Object | None = None, media_type: str = "json"
    ) -> Object:
        data = None if body is None else json.dumps(body)
        headers = {"Content-Type": f"application/{media_type}"}
        while True:
            try:
                async with self._session.request(method, path, data=data, headers=headers) as reply:
                    if reply.ok:
                        result: Object = await reply.json()
                        return result
                    refusal = await reply.text()
                    if reply.status not in _TRY_AGAIN and _NOT_READY not in refusal:
                        raise ApiError(reply.status, refusal)
            except aiohttp.ClientError:
                pass
            await asyncio.sleep(RETRY_S)

    async def delete(self, obj: Object, **options: object) -> None:
        """Deletes this very object, if it is still there, and never a successor of its name."""
        body = {"preconditions": {"uid": obj["metadata"]["uid"]}, **options}
        try:
            await self.request("DELETE", path_of(obj), body)
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def changes(self, path: str, query: str = "") -> AsyncIterator[tuple[Object, bool]]:
        """Each object and whether it still exists, at first and after every change, for ever."""
        known: dict[str, Object] = {}
        while True:
            try:
                async for obj, exists in self._list_and_watch(f"{path}?{query}", dict(known)):
                    known[obj["metadata"]["uid"]] = obj
                    if not exists:
                        del known[obj["metadata"]["uid"]]
                    yield obj, exists
            except (aiohttp.ClientError, ApiError):
                await asyncio.sleep(RETRY_S)

    async def _list_and_watch(
        self, url: str, known: dict[str, Object]
    ) -> AsyncIterator[tuple[Object, bool]]:
        listing = await self.request("GET", url)
        for uid in known.keys() - {item["metadata"]["uid"] for item in listing["items"]}:
            yield known[uid], False
        kind = {"apiVersion": listing["apiVersion"], "kind": listing["kind"].removesuffix("List")}
        for item in listing["items"]:
            yield kind | item, True
        watch = f"{url}&watch=1&resourceVersion={listing['metadata']['resourceVersion']}"
        async with self._session.get(watch, raise_for_status=True) as reply:
            async for line in reply.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["code"], event["object"]["message"])
                yield event["object"], event["type"] != "DELETED"
