"""Launch scripts of other servers, with `disagg` put before each command."""

import json
import os
import shlex
import subprocess

from tests.support.deployment import DIRECT, DISAGG, Deployment, wait_until_gone


class Script:
    """Runs commands in the background, in one folder, with no token set."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self._environment = {**os.environ, "XDG_STATE_HOME": str(folder), "DISAGG_WORKER_TOKEN": ""}

    def start(self, line, port, **environment):
        path = self.folder / f"log_{port}"
        with path.open("ab") as log:
            process = subprocess.Popen(
                [*DISAGG, *shlex.split(line)],
                cwd=self.folder,
                env=self._environment | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        started = Deployment(process, path)
        started.url = f"http://localhost:{port}"
        self._stack.callback(self._end, started)
        return started

    def _end(self, started):
        if started.process.poll() is None:
            children = started.processes()
            started.process.kill()
            started.process.wait()
            wait_until_gone(children)
        print(started.log)


def health(started):
    """As scripts wait: an error status raises, and so counts as not yet."""
    return started.wait_for(lambda: json.load(DIRECT.open(f"{started.url}/health", timeout=30)))
