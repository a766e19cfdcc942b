"""Child processes that cannot outlive the launcher, and that leave no file behind."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import IO

from disagg_api.rpc import TOKEN_VARIABLE
from disagg_cli.launcher.layout import Invocation
from disagg_cli.launcher.output import Output

MAX_LINE_BYTES = 1 << 16
LAST_LINES = 10
# Without the second, `python -m` would let a file in the current folder replace a module.
_ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": "1"}


@contextlib.contextmanager
def guarded_process_group() -> Iterator[int]:
    """A process group that is killed when the launcher ends, even if that is by SIGKILL.

    Its leader waits for the end of a pipe that only the launcher holds. Being apart from the
    terminal's group, its members do not get Ctrl-C, so the launcher can stop them in order.
    """
    script = "trap '' HUP INT TERM; read -r _; kill -s KILL 0"
    with subprocess.Popen(
        ["/bin/sh", "-c", script, "disagg-guard"], stdin=subprocess.PIPE, process_group=0
    ) as guard:
        yield guard.pid


class Process:
    """One run of a child process."""

    def __init__(self, process: asyncio.subprocess.Process, termination_log: IO[bytes]) -> None:
        self._process = process
        self._termination_log = termination_log
        self._last_lines: deque[str] = deque(maxlen=LAST_LINES)

    def send_signal(self, number: signal.Signals) -> None:
        if self._process.returncode is None:
            # Not `send_signal`, whose poll can reap the child before asyncio learns its exit code.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    async def wait(self) -> int:
        return await self._process.wait()

    def termination_message(self) -> str:
        self._termination_log.seek(0)
        words = self._termination_log.read(MAX_LINE_BYTES).decode(errors="replace").strip()
        return words or "\n".join(self._last_lines)

    async def relay_log(self, name: str, output: Output) -> None:
        """Returns when the process has closed its output."""
        assert self._process.stdout is not None
        while True:
            try:
                data = await self._process.stdout.readline()
            except ValueError:
                data = f"(a line of over {MAX_LINE_BYTES} bytes was cut)".encode()
            if not data:
                return
            line = data.decode(errors="replace").rstrip()
            self._last_lines.append(line)
            output.show(name, line)


@dataclass(frozen=True)
class Spawner:
    manifest_json: str
    process_group: int
    token: str = field(repr=False)

    @contextlib.asynccontextmanager
    async def spawn(self, invocation: Invocation) -> AsyncIterator[Process]:
        """Starts a process, passing its spec and termination log as unnamed files."""
        with tempfile.TemporaryFile() as manifest, tempfile.TemporaryFile() as termination_log:
            manifest.write(self.manifest_json.encode())
            manifest.seek(0)
            token = {TOKEN_VARIABLE: self.token}
            process = Process(
                await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", "disagg_cli", *invocation.arguments),
                    *("--file", f"/dev/fd/{manifest.fileno()}"),
                    *("--termination-log", f"/dev/fd/{termination_log.fileno()}"),
                    pass_fds=(manifest.fileno(), termination_log.fileno(), *invocation.descriptors),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=os.environ | _ENVIRONMENT | token | invocation.environment,
                    process_group=self.process_group,
                    preexec_fn=_pinning(invocation.cores),
                    limit=MAX_LINE_BYTES,
                ),
                termination_log,
            )
            try:
                yield process
            finally:
                process.send_signal(signal.SIGKILL)
                await process.wait()


def _pinning(cores: frozenset[int] | None) -> Callable[[], None] | None:
    """Returns a pre-exec hook that sets CPU affinity, so every thread and rank inherits it."""
    if cores is None or sys.platform != "linux":
        return None
    return partial(os.sched_setaffinity, 0, cores)
