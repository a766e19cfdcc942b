"""A background program that cannot outlive the test run."""

import os
import subprocess
from pathlib import Path

# Go's programs then collect their garbage less often: the suite is short of cores, not memory.
LAZY_GO = {"GOGC": "400"}


class Daemon:
    def __init__(self, log: Path, *command: str | Path, cwd: Path | None = None) -> None:
        self._log = log
        self._command = command
        self._cwd = cwd

    def start(self) -> None:
        """Call from the main thread: the kernel kills the program when the calling thread ends."""
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *self._command],
                cwd=self._cwd,
                env=os.environ | LAZY_GO,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def check_alive(self) -> None:
        if self._process.poll() is not None:
            raise RuntimeError(f"{self._log.stem} has exited:\n{self._log.read_text()[-3000:]}")
