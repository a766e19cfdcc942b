"""Keeps one program running: starts it, probes it, restarts it, and stops it when asked."""

import asyncio
import contextlib
import logging
import signal
import time
from dataclasses import dataclass
from http import HTTPStatus

import aiohttp

from disagg_cli.failure import EXIT_CONFIG, EXIT_FAILED, CommandError
from disagg_cli.launcher.layout import Invocation
from disagg_cli.launcher.output import Output
from disagg_cli.launcher.process import Process, Spawner

PROBE_PERIOD_S = 2.0
SILENCE_LIMIT_S = 20.0
# Importing torch from a slow disk can keep a healthy process from answering.
STARTING_SILENCE_LIMIT_S = 120.0
SHORT_LIFE_S = 10.0
FREE_RESTARTS = 3
MAX_BACKOFF_S = 30.0
# Beyond its own drain timeout, how long a process gets to exit.
EXIT_GRACE_S = 5.0
POLL_PERIOD_S = 0.2

log = logging.getLogger(__name__)


@dataclass
class Liveness:
    """The liveness rule. It counts probes, not seconds, so a laptop that wakes up kills nothing."""

    silent_probes: int = 0
    was_started: bool = False

    def record(self, status: int | None, *, started: bool) -> str | None:
        """Takes what /livez answered, if anything. Returns the reason to kill, if there is one."""
        if status == HTTPStatus.SERVICE_UNAVAILABLE:
            return "has stalled (/livez answered 503)"
        # Silence from before the start was judged by the longer limit.
        if status is not None or started != self.was_started:
            self.silent_probes = 0
        self.silent_probes += status is None
        self.was_started = started
        limit_s = SILENCE_LIMIT_S if started else STARTING_SILENCE_LIMIT_S
        if self.silent_probes * PROBE_PERIOD_S >= limit_s:
            return f"has not answered /livez for {limit_s:.0f} s"
        return None


@dataclass
class Backoff:
    short_lives: int = 0

    def delay_after(self, lived_s: float) -> float:
        """Returns the restart delay. `lived_s` counts from the end of start-up, or is 0."""
        if lived_s >= SHORT_LIFE_S:
            self.short_lives = 0
        else:
            self.short_lives += 1
        beyond = self.short_lives - FREE_RESTARTS
        return 0.0 if beyond <= 0 else min(2.0 ** min(beyond - 1, 16), MAX_BACKOFF_S)


class Child:
    def __init__(
        self, invocation: Invocation, spawner: Spawner, http: aiohttp.ClientSession, output: Output
    ) -> None:
        self._invocation = invocation
        self._spawner = spawner
        self._http = http
        self._output = output
        self._process: Process | None = None
        self._started_at: float | None = None
        self._retired = False

    async def keep_running(self, was_ready: asyncio.Event) -> None:
        """Raises CommandError if it dies before `was_ready`. Cancelling it kills the process."""
        backoff = Backoff()
        while not self._retired:
            code, words = await self._run_once(was_ready)
            if self._retired:
                return
            ending = f"{self._invocation.name} {_describe_exit(code)}"
            if not was_ready.is_set():
                ending += " before the deployment was ready"
                raise CommandError(
                    f"{ending}:\n{words}" if words else ending,
                    EXIT_CONFIG if code == EXIT_CONFIG else EXIT_FAILED,
                )
            lived_s = time.monotonic() - self._started_at if self._started_at else 0.0
            delay_s = backoff.delay_after(lived_s)
            when = f" in {delay_s:.0f} s" if delay_s else ""
            if code == EXIT_CONFIG:
                # The cause may pass, as when a file is being copied.
                name = self._invocation.name
                log.error("degraded: %s cannot start (%s); trying again%s", name, words, when)
            else:
                log.warning("%s; restarting it%s", ending, when)
            await asyncio.sleep(delay_s)

    async def wait_until_started(self) -> None:
        while await self._probe(self._invocation.started_path) != HTTPStatus.OK:  # noqa: ASYNC110
            await asyncio.sleep(POLL_PERIOD_S)

    def retire(self) -> None:
        """Stops restarting the process, whose exit is then no failure."""
        self._retired = True

    async def drain(self) -> None:
        if (process := self._process) is None:
            return
        limit_s = self._invocation.drain_timeout_s + EXIT_GRACE_S
        process.send_signal(signal.SIGTERM)
        try:
            await asyncio.wait_for(process.wait(), limit_s)
        except TimeoutError:
            log.warning(
                "%s has not stopped after %.0f s; killing it", self._invocation.name, limit_s
            )
            process.send_signal(signal.SIGKILL)

    async def _run_once(self, was_ready: asyncio.Event) -> tuple[int, str]:
        """Runs the process to its end, and returns its exit code and termination message."""
        async with self._spawner.spawn(self._invocation) as process, asyncio.TaskGroup() as group:
            self._process, self._started_at = process, None
            watchers = [
                group.create_task(self._note_start(was_ready)),
                group.create_task(self._kill_if_hung(process)),
            ]
            await process.relay_log(self._invocation.name, self._output)
            code = await process.wait()
            for watcher in watchers:
                watcher.cancel()
            return code, process.termination_message()

    async def _note_start(self, was_ready: asyncio.Event) -> None:
        if was_ready.is_set():
            await self.wait_until_started()
            log.info("%s is back", self._invocation.name)
        else:
            await was_ready.wait()
        self._started_at = time.monotonic()

    async def _kill_if_hung(self, process: Process) -> None:
        liveness = Liveness()
        while True:
            status, _ = await asyncio.gather(self._probe("/livez"), asyncio.sleep(PROBE_PERIOD_S))
            if reason := liveness.record(status, started=self._started_at is not None):
                log.error("%s %s; killing it", self._invocation.name, reason)
                process.send_signal(signal.SIGKILL)
                return

    async def _probe(self, path: str) -> int | None:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._http.get(self._invocation.url + path) as response:
                await response.read()
                return response.status
        return None


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"
