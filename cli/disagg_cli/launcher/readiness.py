"""Follows the router's /status until everything is ready."""

import asyncio
import contextlib
import logging
import re
import time
from typing import Any

import aiohttp

from disagg_cli.launcher.layout import Layout

POLL_PERIOD_S = 0.2
COUNTER_PERIOD_S = 2.0

log = logging.getLogger(__name__)


class _Progress:
    """Logs each new stage at once, and a stage's counter now and then."""

    def __init__(self) -> None:
        self._shown: dict[str, tuple[str, float]] = {}

    def report(self, name: str, text: str) -> None:
        before, shown_at = self._shown.get(name, ("", 0.0))
        same_stage = re.split(r"\d", text)[0] == re.split(r"\d", before)[0]
        if text != before and not (same_stage and time.monotonic() - shown_at < COUNTER_PERIOD_S):
            self._shown[name] = (text, time.monotonic())
            log.info("%s: %s", name, text)


async def wait_until_ready(layout: Layout, http: aiohttp.ClientSession) -> None:
    progress = _Progress()
    while True:
        status = await _read_status(layout.router.url, http)
        # Matching addresses keeps another deployment that took the port from passing for ours.
        ours = [each for each in status.get("workers", ()) if each["address"] in layout.workers]
        for worker in ours:
            name = layout.workers[worker["address"]].name
            # Until it has bound its port, the router can only say that it is unreachable.
            stage = (worker["detail"] or worker["state"]) if worker["pid"] else "starting"
            progress.report(name, stage)
        if sum(worker["state"] == "ready" for worker in ours) == len(layout.workers):
            if status["state"] == "ready":
                return
            progress.report("router", status["detail"] or status["state"])
        await asyncio.sleep(POLL_PERIOD_S)


async def _read_status(url: str, http: aiohttp.ClientSession) -> dict[str, Any]:
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with http.get(f"{url}/status") as response:
            status: dict[str, Any] = await response.json()
            return status
    return {}
