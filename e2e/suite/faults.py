"""Mounted into workers as sitecustomize.py: slows, hangs or kills them when a file says so."""

import contextlib
import os
import socket
import threading
import time
from pathlib import Path

from disagg_worker.executor import startup

ORDERS = Path("/models/faults")
real_load = startup.load


def sleep_as_ordered(name):
    with contextlib.suppress(FileNotFoundError):
        time.sleep(float((ORDERS / name).read_text()))


def load(settings, progress, peers):
    sleep_as_ordered("load-seconds")
    runner = real_load(settings, progress, peers)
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


startup.load = load
