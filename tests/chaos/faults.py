"""What the chaos run does to a worker process. Linux only."""

import asyncio
import contextlib
import ctypes
import errno
import os
import signal
import socket

import psutil

from tests.support.polling import until

# Python has no wrapper for the second call, and conda-forge's build has none for the first.
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438  # The same on x86-64 and Arm.


async def kill(pid, rng):
    os.kill(pid, signal.SIGKILL)


async def drain(pid, rng):
    os.kill(pid, signal.SIGTERM)


async def freeze(pid, rng):
    """About half of these thaw before keepalive notices, and the rest after."""
    os.kill(pid, signal.SIGSTOP)
    try:
        await asyncio.sleep(rng.uniform(0.2, 7))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


async def cut(pid, rng):
    """Shuts down some of the worker's connections from outside: gRPC streams and KV links."""
    # The cut before this one may have left none, until the router dials again.
    await until(lambda: _shut_some_connections(pid, rng))


def _shut_some_connections(pid, rng):
    connections = psutil.Process(pid).net_connections("tcp")
    established = [each.fd for each in connections if each.status == psutil.CONN_ESTABLISHED]
    if not established:
        return 0
    libc = ctypes.CDLL(None, use_errno=True)
    process = libc.syscall(_PIDFD_OPEN, pid, 0)
    assert process >= 0, f"cannot open process {pid}: {os.strerror(ctypes.get_errno())}"
    shut = 0
    try:
        for fd in rng.sample(established, rng.randint(1, len(established))):
            if (copy := libc.syscall(_PIDFD_GETFD, process, fd, 0)) >= 0:
                with contextlib.suppress(OSError), socket.socket(fileno=copy) as connection:
                    connection.getpeername()  # The fd may have been reused for a listener since.
                    connection.shutdown(socket.SHUT_RDWR)
                    shut += 1
            elif (code := ctypes.get_errno()) != errno.EBADF:  # Closed since it was listed.
                raise OSError(code, f"cannot take a socket of process {pid}: {os.strerror(code)}")
    finally:
        os.close(process)
    return shut


WEIGHTS = {kill: 3, drain: 2, freeze: 3, cut: 3}
