"""Probes and lifecycle hooks, with a kubelet's timing."""

import asyncio
import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp

from e2e.harness.api import Object
from e2e.harness.node.sandbox import Sandbox


@dataclass(frozen=True)
class Prober:
    container: Object
    pod_ip: str
    sandbox: Sandbox

    async def verdicts(self, probe: Object, started_at_s: float) -> AsyncIterator[bool]:
        """A verdict in each period in which a run of equal results has reached its threshold."""
        now_s = asyncio.get_running_loop().time()
        await asyncio.sleep(started_at_s + probe.get("initialDelaySeconds", 0) - now_s)
        previous, run = None, 0
        while True:
            passed = await self.succeeds(probe, probe["timeoutSeconds"])
            previous, run = passed, run + 1 if passed == previous else 1
            if run >= probe["successThreshold" if passed else "failureThreshold"]:
                yield passed
            await asyncio.sleep(probe["periodSeconds"])

    async def succeeds(self, action: Object, timeout_s: float) -> bool:
        try:
            async with asyncio.timeout(timeout_s):
                return await self._perform(action)
        except (OSError, aiohttp.ClientError):
            return False

    async def _perform(self, action: Object) -> bool:
        if get := action.get("httpGet"):
            url = f"http://{self.pod_ip}:{port_number(self.container, get['port'])}{get['path']}"
            async with aiohttp.request("GET", url) as reply:
                return reply.ok
        if execute := action.get("exec"):
            process = await self.sandbox.start(execute["command"])
            try:
                return await process.wrapper.wait() == 0
            finally:
                process.signal(signal.SIGKILL)
        if sleep := action.get("sleep"):
            return await asyncio.sleep(sleep["seconds"], result=True)
        raise NotImplementedError(f"the test node has no probe or hook like {action}")


def port_number(container: Object, port: int | str) -> int:
    named = {entry.get("name"): entry["containerPort"] for entry in container.get("ports", [])}
    return int(named.get(port, port))
