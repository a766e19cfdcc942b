"""The router benchmark's clients, and the bare loop that is its floor. Each gets its own process.

Times are `time.monotonic()`, which all processes of a machine share.
"""

import gc
import heapq
import os
import select
import socket
import time
from collections.abc import Sequence

LOOPBACK = "127.0.0.1"
PATIENCE_S = 60
# On loopback the writer pays for waking a reader, as it would not for one on another machine. So
# the clients wake themselves. The wait counts as delay.
LOOK_AGAIN_S = 100e-6

# When some bytes were read, by which client, and the bytes.
Read = tuple[float, int, bytes]

_sockets: list[socket.socket] = []


def prepare(core: int) -> None:
    """The harness's own collections would count as the router's delay."""
    os.sched_setaffinity(0, {core})
    gc.disable()


def connect(port: int, requests: Sequence[bytes]) -> None:
    """One connection for each request. Returns once each has its first event."""
    hang_up()
    for request in requests:
        _sockets.append(socket.create_connection((LOOPBACK, port), PATIENCE_S))
        _sockets[-1].sendall(request)
    for each in _sockets:
        _read_until(each, b"\n\n\r\n")
        each.setblocking(True)


def hang_up() -> None:
    while _sockets:
        _sockets.pop().close()


def listen_for(last_word: bytes) -> list[Read]:
    """Reads until each client has had the word. Nothing is parsed meanwhile."""
    reads: list[Read] = []
    clients = {each.fileno(): number for number, each in enumerate(_sockets)}
    unfinished = len(clients)
    deadline = time.monotonic() + PATIENCE_S
    with select.epoll() as poll:
        for descriptor in clients:
            poll.register(descriptor, select.EPOLLIN)
        while unfinished:
            if not (ready := poll.poll(0, 64)):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{unfinished} streams have stopped")
                time.sleep(LOOK_AGAIN_S)
            for descriptor, _ in ready:
                if not (data := os.read(descriptor, 1 << 15)):
                    raise ConnectionError("a stream was cut")
                reads.append((time.monotonic(), clients[descriptor], data))
                unfinished -= last_word in data
    return reads


def first_token_times(port: int, request: bytes, count: int) -> list[float]:
    """One request after another, each for a single token."""
    times = []
    with socket.create_connection((LOOPBACK, port), PATIENCE_S) as connection:
        for _ in range(count):
            start = time.monotonic()
            connection.sendall(request)
            received = _read_until(connection, b"data: ")
            times.append(time.monotonic() - start)
            _read_until(connection, b"\r\n0\r\n\r\n", received)
    return times


def _read_until(connection: socket.socket, mark: bytes, received: bytes = b"") -> bytes:
    while mark not in received:
        data = connection.recv(1 << 15)
        received += data
        if not data or b'{"error"' in received:
            raise ConnectionError(f"the router answered {received!r}")
    return received


def accept(listener: socket.socket, count: int) -> None:
    """The floor's end of `connect`."""
    hang_up()
    with listener:
        for _ in range(count):
            _sockets.append(listener.accept()[0])
            _sockets[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _sockets[-1].sendall(b"\n\n\r\n")


def write_on_time(due: Sequence[Sequence[float]], chunks: Sequence[Sequence[bytes]]) -> float:
    """`due` is by worker and step, and `chunks` by client and step. Returns its CPU seconds."""
    batches = [list(zip(_sockets, chunks, strict=True))[w :: len(due)] for w in range(len(due))]
    by_worker = [
        [(at, step, batch) for step, at in enumerate(times)]
        for times, batch in zip(due, batches, strict=True)
    ]
    steps = list(heapq.merge(*by_worker, key=lambda step: step[0]))
    start = time.process_time()
    for at, step, batch in steps:
        if (early_s := at - time.monotonic()) > 0:
            time.sleep(early_s)
        for connection, own in batch:
            connection.sendall(own[step])
    return time.process_time() - start
