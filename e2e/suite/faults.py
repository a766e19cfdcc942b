"""Mounted into workers as sitecustomize.py: slows or hangs them when a file says so."""

import socket
import threading
import time
from pathlib import Path

from disagg_worker.runtime import loading

ORDERS = Path("/models/faults")
real_load = loading.load


def sleep_as_ordered(name):
    if (ORDERS / name).exists():
        time.sleep(float((ORDERS / name).read_text()))


def load(settings, progress):
    sleep_as_ordered("load-seconds")
    runner = real_load(settings, progress)
    real_run = type(runner).run

    def run(self, chunks):
        if (hang := ORDERS / f"hang-{socket.gethostname()}").exists():
            hang.unlink()
            threading.Event().wait()
        if any(len(chunk.tokens) > 1 for chunk in chunks):
            sleep_as_ordered("chunk-seconds")
        return real_run(self, chunks)

    type(runner).run = run
    return runner


loading.load = load
