"""Answers a pod's probes while its first process imports torch, before it can fork its ranks.

It takes a process: a thread would not survive the fork, nor run while a library loads.
"""

import json
import os
import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any


@contextmanager
def early_probes(listener: socket.socket, detail: str, limit_s: float) -> Iterator[None]:
    """Passes /livez for up to `limit_s`. Later connections wait on `listener` for its server."""
    ended, running = os.pipe()
    if not (pid := os.fork()):
        try:
            os.close(running)
            _serve(listener, ended, detail, limit_s)
        finally:
            os._exit(0)
    os.close(ended)
    try:
        yield
    finally:
        os.close(running)
        os.waitpid(pid, 0)


def _serve(listener: socket.socket, ended: int, detail: str, limit_s: float) -> None:
    deadline_s = time.monotonic() + limit_s

    class Handler(BaseHTTPRequestHandler):
        timeout = 1  # For a client that sends nothing.

        def do_GET(self) -> None:
            answer = {"state": "starting", "detail": detail}
            if is_stalled := time.monotonic() > deadline_s:
                stall = f"{detail} has taken {limit_s:g} s (loadTimeout)"
                answer = {"state": "unavailable", "detail": stall}
            is_good = self.path == "/livez" and not is_stalled
            self.send_response(HTTPStatus.OK if is_good else HTTPStatus.SERVICE_UNAVAILABLE)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_: Any) -> None:
            pass

    while ended not in select.select([listener.fileno(), ended], [], [])[0]:
        with suppress(OSError):
            connection, address = listener.accept()
            with connection:
                Handler(connection, address, None)  # type: ignore[arg-type]
