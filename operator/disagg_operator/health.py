"""The operator's probes. It is alive while it relists or, as a standby, reads the Lease."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from disagg_api.errors import ConfigError
from disagg_operator.metrics import Metrics


class Health:
    def __init__(self, limit_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._limit_s = limit_s
        self._clock = clock
        self._last_progress_s = clock()
        self._has_progressed = False

    def note_progress(self) -> None:
        self._last_progress_s, self._has_progressed = self._clock(), True

    async def livez(self, _: web.Request) -> web.Response:
        age_s = self._clock() - self._last_progress_s
        status = 200 if age_s <= self._limit_s else 503
        return web.Response(status=status, text=f"last progress {age_s:.0f} s ago\n")

    async def readyz(self, request: web.Request) -> web.Response:
        if not self._has_progressed:
            return web.Response(status=503, text="no answer from the API server yet\n")
        return await self.livez(request)


@asynccontextmanager
async def serving(health: Health, metrics: Metrics, host: str, port: int) -> AsyncIterator[None]:
    app = web.Application()
    app.add_routes([web.get("/livez", health.livez), web.get("/readyz", health.readyz)])
    app.router.add_get("/metrics", metrics.page)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise ConfigError(
                f"cannot listen on {host}, port {port} ({error}): choose another --host or --port"
            ) from None
        yield
    finally:
        await runner.cleanup()
