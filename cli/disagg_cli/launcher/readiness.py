"""Follows the router's /status until everything is ready, then says how to try it."""

import asyncio
import contextlib
import json
import logging
import shlex
from typing import Any

import aiohttp

from disagg_cli.launcher.layout import Layout

POLL_PERIOD_S = 0.2

log = logging.getLogger(__name__)


async def wait_until_ready(layout: Layout, http: aiohttp.ClientSession) -> None:
    """Logs each change in a worker's progress."""
    shown: dict[str, str] = {}
    while True:
        status = await _read_status(layout.router.url, http)
        # Matching addresses keeps another deployment that took the port from passing for ours.
        ours = [each for each in status.get("workers", ()) if each["address"] in layout.workers]
        for worker in ours:
            name = layout.workers[worker["address"]].name
            progress = worker.get("detail") or worker["state"]
            if shown.get(name) != progress:
                shown[name] = progress
                log.info("%s: %s", name, progress)
        ready = sum(worker["state"] == "ready" for worker in ours)
        if status.get("state") == "ready" and ready == len(layout.workers):
            return
        await asyncio.sleep(POLL_PERIOD_S)


async def _read_status(url: str, http: aiohttp.ClientSession) -> dict[str, Any]:
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with http.get(f"{url}/status") as response:
            status: dict[str, Any] = await response.json()
            return status
    return {}


def invitation(url: str, model: str) -> str:
    """Uses /v1/completions, which works for a model with no chat template too."""
    body = {"model": model, "prompt": "The capital of France is", "max_tokens": 16}
    curl = shlex.join(
        [
            *("curl", f"{url}/v1/completions"),
            *("-H", "Content-Type: application/json", "-d", json.dumps(body)),
        ]
    )
    chat = shlex.join(["disagg", "chat", "--url", url])
    return f"\nReady at {url}\n\n  {curl}\n  {chat}\n\nCtrl-C stops it.\n"
