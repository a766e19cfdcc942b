"""Readiness and graceful shutdown of a router behind a Kubernetes Service.

It stays ready with no workers, as a 503 with the reason is better than a refused connection.
"""

import asyncio
import contextlib

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from disagg_api.kubernetes import HANDOFF_FAILURE_FIELD, ROUTER_PAUSE_S, ROUTER_READY_PATH
from disagg_api.spec import seconds
from disagg_api.spec.router import Router
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.dispatch.topology import handoff_failure
from disagg_router.http.errors import json_response
from disagg_router.http.status import network_summary

# How long a client gets to follow an answer with another request on the same connection.
QUIET_S = 1.0


class Membership:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._has_joined = False
        self._is_leaving = False
        self._open_requests = 0
        self._ended_requests = 0

    def install(self, app: web.Application) -> None:
        app.router.add_get(ROUTER_READY_PATH, self._readyz)
        app.middlewares.append(self._count)
        app.on_response_prepare.append(self._close_if_leaving)

    async def leave(self, settings: Router) -> None:
        """Goes on serving until requests stop coming, and then stays for those that it has.

        The Service soon sends no more connections, but it ends none. So each answer now asks its
        client to reconnect, which takes the next request to another router. A request that makes
        no progress ends by its own deadlines.
        """
        self._is_leaving = True
        open_s = seconds(settings.drain_timeout)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ROUTER_PAUSE_S + QUIET_S + open_s):
                await asyncio.sleep(ROUTER_PAUSE_S - QUIET_S)
                while not await self._stays_quiet():
                    pass
        limit = settings.max_drain_timeout
        await self._dispatcher.drain_within(
            seconds(limit) - open_s, f"router.maxDrainTimeout ({limit})"
        )

    async def _stays_quiet(self) -> bool:
        ended = self._ended_requests
        await asyncio.sleep(QUIET_S)
        return not self._open_requests and self._ended_requests == ended

    async def _readyz(self, _: web.Request) -> web.Response:
        self._has_joined |= self._dispatcher.health.takes_requests
        is_ready = self._has_joined and not self._is_leaving
        failure = handoff_failure(self._dispatcher.fleet.ready_workers)
        network = network_summary(self._dispatcher.fleet.workers)
        body = {"ready": is_ready, HANDOFF_FAILURE_FIELD: failure, "network": network}
        return json_response(body, 200 if is_ready else 503)

    @web.middleware
    async def _count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != hdrs.METH_POST:  # Probes and scrapes never stop coming.
            return await handler(request)
        self._open_requests += 1
        try:
            return await handler(request)
        finally:
            self._open_requests -= 1
            self._ended_requests += 1

    async def _close_if_leaving(self, _: web.Request, response: web.StreamResponse) -> None:
        if self._is_leaving:
            response.force_close()
            response.headers[hdrs.CONNECTION] = "close"
