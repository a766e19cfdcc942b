"""What a launcher sets up before its first child, and takes down after its last."""

import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp

from disagg_api.spec import Spec
from disagg_api.spec_file import Manifest
from disagg_cli.failure import CommandError
from disagg_cli.launcher.child import Child
from disagg_cli.launcher.health import PROBE_PERIOD_S
from disagg_cli.launcher.layout import Invocation
from disagg_cli.launcher.output import Output
from disagg_cli.launcher.process import Spawner, child_environment, guarded_process_group
from disagg_cli.launcher.signals import Signals

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Nursery:
    signals: Signals
    output: Output
    # For probes.
    http: aiohttp.ClientSession
    process_group: int
    environment: dict[str, str]

    def child(self, invocation: Invocation, spec: Spec) -> Child:
        manifest = Manifest("local", None, spec).as_json()
        spawner = Spawner(manifest, self.process_group, self.environment)
        return Child(invocation, spawner, self.http, self.output)


@contextlib.asynccontextmanager
async def open_nursery(token: str, name_width: int) -> AsyncIterator[Nursery]:
    """No child outlives it. Of the CommandErrors that end its tasks, it raises the first."""
    signals, output = Signals(), Output(name_width)
    signals.listen()
    with output.running(), guarded_process_group() as group:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PROBE_PERIOD_S)) as http:
            try:
                yield Nursery(signals, output, http, group, child_environment(token))
            except* CommandError as failures:
                raise failures.exceptions[0] from None
        log.info("stopped")
