"""A real `disagg serve` for tests.

with deploy(model, prefill=2, settings={"engine.maxSeqLen": 512}) as deployment:
    os.kill(deployment.workers("decode")[0]["pid"], signal.SIGKILL)
    deployment.wait_for(lambda: "decode-0 is back" in deployment.log)
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import psutil

from tests.support.polling import attempts

DISAGG = (sys.executable, "-m", "disagg_cli")
# Tests that run under nohup, or in a shell's background, would pass on ignored signals. A
# `preexec_fn` would run gRPC's fork handlers, which can abort the child.
HEEDING_SIGNALS = ("env", "--default-signal=HUP,INT")
TIMEOUT_S = 240
# Opens URLs with no proxy.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Deployment:
    def __init__(self, process, log_path):
        self.process = process
        self.url = None
        self._log_path = log_path

    @property
    def log(self):
        """All that the launcher and its children have written so far."""
        return self._log_path.read_text(errors="replace")

    def status(self):
        with DIRECT.open(f"{self.url}/status", timeout=30) as response:
            return json.load(response)

    def open_completion(self, body):
        """The open response. For hosts without the `openai` client, and for timing without it."""
        request = urllib.request.Request(
            f"{self.url}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        return DIRECT.open(request, timeout=TIMEOUT_S)

    def workers(self, role=None):
        return [each for each in self.status()["workers"] if role in (None, each["role"])]

    def processes(self):
        """Every process below the launcher."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def router_pid(self):
        (router,) = (each for each in self.processes() if "router" in each.cmdline())
        return router.pid

    def wait_for(self, predicate, timeout_s=TIMEOUT_S):
        """Returns the first true result of `predicate()`. A router that is down counts as false."""
        for _ in attempts(timeout_s):
            exit_code = self.process.poll()
            with contextlib.suppress(OSError):
                if result := predicate():
                    break
            assert exit_code is None, f"disagg serve exited with code {exit_code}"
        return result

    def wait_until_ready(self):
        self.url = self.wait_for(lambda: re.search(r"Ready at (\S+)\n", self.log))[1]
        self.wait_for(lambda: self.status()["state"] == "ready")


@contextlib.contextmanager
def deploy(model, *, prefill=1, decode=1, settings=None, flags=(), env=None, wait=True):
    """`settings` maps paths in the spec to values. `flags` and `env` are added to the usual.

    Every prompt is handed off, unless `router.split` is set. A None leaves a setting out."""
    command = [
        *DISAGG,
        "serve",
        str(model),
        "--port=0",
        f"--prefill={prefill}",
        f"--decode={decode}",
        *flags,
    ]
    settings = {"engine.device": "cpu", "router.split": "always"} | (settings or {})
    command += [
        f"--set={path}={json.dumps(value)}" for path, value in settings.items() if value is not None
    ]
    with tempfile.NamedTemporaryFile("ab", suffix=".log") as log:
        process = subprocess.Popen(
            [*HEEDING_SIGNALS, *command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **(env or {})},
        )
        deployment = Deployment(process, Path(log.name))
        try:
            if wait:
                deployment.wait_until_ready()
            yield deployment
        except BaseException:
            print(deployment.log)
            raise
        finally:
            _end(deployment)


def _end(deployment):
    """A drain would only cost time: the launcher's guard takes the children with it."""
    if deployment.process.poll() is None:
        children = deployment.processes()
        deployment.process.send_signal(signal.SIGKILL)
        deployment.process.wait()
        wait_until_gone(children)


def wait_until_gone(processes, timeout_s=60):
    for _ in attempts(timeout_s):
        if not (left := list(filter(_is_alive, processes))):
            return
        print(f"still running: {left}", file=sys.stderr)


def _is_alive(process):
    # An orphan stays a zombie where no init reaps it.
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
