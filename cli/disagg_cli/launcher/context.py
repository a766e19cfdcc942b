"""What a launcher's children share: signal handling, output, a probe client and a process group."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import aiohttp

from disagg_api.spec import Spec
from disagg_api.spec_file import Manifest
from disagg_cli.failure import CommandError
from disagg_cli.launcher.child import PROBE_PERIOD_S, Child
from disagg_cli.launcher.layout import Invocation
from disagg_cli.launcher.output import Output
from disagg_cli.launcher.process import Spawner, guarded_process_group

# Wrappers such as `timeout` deliver one signal twice: to the process, and to its group.
SAME_SIGNAL_S = 0.1

log = logging.getLogger(__name__)


class Signals:
    """Signal state: the first signal asks for a drain, and a second for an immediate stop."""

    def __init__(self) -> None:
        self.drain, self.kill = asyncio.Event(), asyncio.Event()
        self._first_at = 0.0

    def listen(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._on_signal)
        loop.add_signal_handler(signal.SIGTERM, self._on_signal)
        # Under `nohup`, go on serving.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            loop.add_signal_handler(signal.SIGHUP, self.drain.set)

    async def fail_on_second(self) -> None:
        await self.kill.wait()
        raise CommandError("stopped at once by a second signal; requests in flight were cut off")

    def _on_signal(self) -> None:
        if not self.drain.is_set():
            self._first_at = time.monotonic()
            self.drain.set()
        elif time.monotonic() - self._first_at > SAME_SIGNAL_S:
            self.kill.set()


@dataclass(frozen=True)
class LaunchContext:
    signals: Signals
    output: Output
    # For probes.
    http: aiohttp.ClientSession
    process_group: int
    token: str = field(repr=False)

    def child(self, invocation: Invocation, spec: Spec) -> Child:
        manifest = Manifest("local", None, spec).as_json()
        spawner = Spawner(manifest, self.process_group, self.token)
        return Child(invocation, spawner, self.http, self.output)


@contextlib.asynccontextmanager
async def open_launch_context(token: str, name_width: int) -> AsyncIterator[LaunchContext]:
    """Opens the context, and kills every child on exit. Re-raises a task group's first error."""
    signals, output = Signals(), Output(name_width)
    signals.listen()
    with output.running(), guarded_process_group() as group:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PROBE_PERIOD_S)) as http:
            try:
                yield LaunchContext(signals, output, http, group, token)
            except* CommandError as failures:
                raise failures.exceptions[0] from None
        log.info("stopped")
