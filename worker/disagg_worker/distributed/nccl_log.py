"""Learns which transports NCCL connects over, from its log. It has no call that tells.

NCCL writes its INFO lines to a pipe of ours. They go on to where the user's own NCCL_DEBUG and
NCCL_DEBUG_FILE would have put them, and warnings always do.
"""

import contextlib
import fcntl
import os
import re
import select
import socket
import sys
import threading
from collections.abc import Mapping
from typing import BinaryIO

# Such as `via P2P/CUMEM/read`, `via NET/Socket/0` and `via NET/AWS Libfabric/2(1)/GDRDMA`.
_CONNECTION = re.compile(r" via (?:(P2P|SHM)/|((?:COLL)?NET/[^/]+)/[\d()]+(/GDRDMA)?)")
# Enough for all of start-up's lines, should NCCL write them while its caller holds the GIL.
_PIPE_BYTES = 1 << 20


class NcclLog:
    def __init__(self) -> None:
        """Must precede the process's first NCCL group, which reads the variables."""
        self._is_verbose = os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "ABORT", "TRACE")
        self._destination = _destination(os.environ)
        self._routes: set[str] = set()
        self._partial_line = b""
        self._reading = threading.Lock()
        self._pipe, writing_end = os.pipe()
        os.set_blocking(self._pipe, False)
        with contextlib.suppress(OSError):  # The node may allow only smaller pipes.
            fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        os.environ["NCCL_DEBUG_FILE"] = f"/proc/self/fd/{writing_end}"
        if not self._is_verbose:
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT")
        elif (chosen := os.environ.get("NCCL_DEBUG_SUBSYS")) and not chosen.startswith("^"):
            os.environ["NCCL_DEBUG_SUBSYS"] = f"{chosen},INIT"
        threading.Thread(target=self._follow, name="nccl-log", daemon=True).start()

    def routes(self) -> set[str]:
        """Returns those of all the connections that this rank has made so far."""
        with self._reading:
            with contextlib.suppress(BlockingIOError):
                self._take(os.read(self._pipe, _PIPE_BYTES))
            return set(self._routes)

    def _follow(self) -> None:
        readable = select.poll()
        readable.register(self._pipe, select.POLLIN)
        while readable.poll():
            self.routes()

    def _take(self, data: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if found := _CONNECTION.search(line.decode(errors="replace")):
                self._routes.add("".join(found.groups("")))
            if self._is_verbose or b" NCCL WARN " in line:
                with contextlib.suppress(OSError):  # NCCL would block if this thread ended.
                    self._destination.write(line + b"\n")


def _destination(environment: Mapping[str, str]) -> BinaryIO:
    marks = {"%h": socket.gethostname().partition(".")[0], "%p": str(os.getpid()), "%%": "%"}
    path = re.sub("%[hp%]", lambda mark: marks[mark[0]], environment.get("NCCL_DEBUG_FILE", ""))
    try:
        return open(path, "wb", buffering=0)  # noqa: PTH123
    except OSError:
        return open(sys.stdout.fileno(), "wb", buffering=0, closefd=False)
