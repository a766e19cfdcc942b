"""Mounted into workers as sitecustomize.py: slows, hangs or kills them when a file says so."""

import contextlib
import os
import socket
import threading
import time
from pathlib import Path

from disagg_worker.executor import startup
from disagg_worker.server.watchdog import StallDetector

ORDERS = Path("/models/faults")
real_load, real_poll = startup.load, StallDetector.poll


def sleep_as_ordered(name):
    with contextlib.suppress(FileNotFoundError):
        time.sleep(float((ORDERS / name).read_text()))


def load(*arguments):
    sleep_as_ordered("load-seconds")
    runner = real_load(*arguments)
    real_forward = type(runner).forward

    def forward(self, mode, seqs):
        if (hang := ORDERS / f"hang-{socket.gethostname()}").exists():
            hang.unlink()
            threading.Event().wait()
        if (die := ORDERS / f"die-{socket.gethostname()}").exists():
            die.unlink()
            os._exit(137)  # As SIGKILL would, which a container's first process cannot send itself.
        if any(len(seq.tokens) > 1 for seq in seqs):
            sleep_as_ordered("chunk-seconds")
        sleep_as_ordered("step-seconds")
        return real_forward(self, mode, seqs)

    type(runner).forward = forward
    return runner


def poll(self, progress, has_work):
    """Under `short-limits`, every watchdog's limit is two polls, such as that on a start-up."""
    is_stalled = real_poll(self, progress, has_work)
    is_short = (ORDERS / f"short-limits-{socket.gethostname()}").exists()
    return is_stalled or (is_short and self.stuck_s >= 2 * self.interval_s)


startup.load, StallDetector.poll = load, poll
while (ORDERS / f"hold-pod-{os.environ.get('LWS_WORKER_INDEX')}").exists():
    time.sleep(0.1)
