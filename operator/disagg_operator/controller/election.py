"""Leader election, by a Lease.

No two clocks are compared. A candidate takes a Lease that it has seen unchanged for its duration,
and the holder stops well before that when it cannot renew.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

from disagg_api.kubernetes import Object
from disagg_api.kubernetes_client import ApiError, Client
from disagg_operator.resources.kinds import LEASE
from disagg_operator.resources.owner import MANAGER

LEASE_S = 15
RENEW_WITHIN_S = 10
RETRY_S = 2

logger = logging.getLogger(__name__)


class Election:
    def __init__(
        self,
        client: Client,
        namespace: str,
        identity: str,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._client = client
        self._namespace = namespace
        self._identity = identity
        self._clock = clock
        self._path = LEASE.path(namespace, MANAGER)
        self._seen_version = ""
        self._seen_at_s = 0.0

    async def claim(self) -> bool:
        """Takes or renews the Lease, unless another holds it. Raises ApiError."""
        lease = await self._client.find(self._path)
        if lease and not self._is_free(lease):
            return False
        renewed = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": LEASE_S,
            "renewTime": renewed,
        }
        try:
            if lease:
                # This carries the version that we read, so only one candidate's write succeeds.
                await self._client.request("PUT", self._path, lease | {"spec": spec})
            else:
                lease = LEASE.new({"name": MANAGER}, spec=spec)
                await self._client.request("POST", LEASE.path(self._namespace), lease)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            return False
        return True

    async def hold(self) -> None:
        """Renews the Lease, and returns once it may have passed to another."""
        with suppress(TimeoutError):
            async with asyncio.timeout(RENEW_WITHIN_S) as deadline:
                while True:
                    await asyncio.sleep(RETRY_S)
                    asked_at_s = asyncio.get_running_loop().time()
                    try:
                        if not await self.claim():
                            return
                        deadline.reschedule(asked_at_s + RENEW_WITHIN_S)
                    except ApiError as error:
                        logger.warning("cannot renew the Lease: %s", error)

    async def release(self) -> None:
        """Releases the Lease, so that a standby need not wait for it to expire. Best effort."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(RETRY_S):
                lease = await self._client.find(self._path)
                if lease and _holder(lease) == self._identity:
                    await self._client.request("PUT", self._path, lease | {"spec": {}})

    def _is_free(self, lease: Object) -> bool:
        if (version := lease["metadata"]["resourceVersion"]) != self._seen_version:
            self._seen_version, self._seen_at_s = version, self._clock()
        has_run_out = self._clock() - self._seen_at_s > LEASE_S
        return _holder(lease) in ("", self._identity) or has_run_out


def _holder(lease: Object) -> str:
    return str(lease.get("spec", {}).get("holderIdentity", ""))
