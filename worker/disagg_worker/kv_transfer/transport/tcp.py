"""The TCP connection under every link, the framing of messages, and the `tcp` transport itself.

Buffers are read and written in place. asyncio's streams copy, and its transports keep hold of
unsent data. Here a buffer is touched only inside a non-blocking system call, so closing takes
effect at once.
"""

import asyncio
import errno
import hashlib
import os
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

from disagg_worker.kv_transfer.transport.interface import Buffer, Link, LinkError

# Message count, total bytes, and a digest of the sizes in order.
HEADER = struct.Struct("<QQ16s")
BATCH_BYTES = 4 << 20
BATCH_PIECES = 32


class Channel:
    """A TCP connection that one task uses at a time, and any may close. Raises LinkError."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._woken = asyncio.Event()
        self._watches = ExitStack()

    async def connect(self, host: str, port: int) -> None:
        status = self._socket.connect_ex((host, port))
        if status == errno.EINPROGRESS:
            await self.wait(writable=True)
            status = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if status:
            raise LinkError(f"cannot connect to {host} port {port}: {os.strerror(status)}")

    async def write(self, data: bytes) -> None:
        await self.write_from([memoryview(data)])

    async def read(self, size_bytes: int) -> bytes:
        data = bytearray(size_bytes)
        await self.read_into([memoryview(data)])
        return bytes(data)

    async def exchange(self, data: bytes) -> bytes:
        """Sends a length-prefixed message, and returns the one that the peer sends."""
        await self.write(len(data).to_bytes(2, "little") + data)
        return await self.read(int.from_bytes(await self.read(2), "little"))

    async def write_from(self, pieces: Sequence[memoryview]) -> None:
        while pieces := _after(self._attempt(self._send, pieces), pieces):
            await self.wait(writable=True)

    async def read_into(self, pieces: Sequence[memoryview]) -> None:
        while pieces := _after(self._attempt(self._receive, pieces), pieces):
            await self.wait()

    def read_nowait(self, limit_bytes: int) -> bytes:
        """Returns what has arrived, which may be nothing."""
        data = memoryview(bytearray(limit_bytes))
        return bytes(data[: self._attempt(self._receive, [data])])

    async def wait(
        self, *, writable: bool = False, also_fd: int | None = None, timeout_s: float | None = None
    ) -> None:
        """Sleeps until the socket is ready, `also_fd` is readable, or the time is up."""
        self.check_open()
        loop, fd, wake = asyncio.get_running_loop(), self._socket.fileno(), self._woken.set
        self._woken.clear()
        with self._watches as watches:
            (loop.add_writer if writable else loop.add_reader)(fd, wake)
            watches.callback(loop.remove_writer if writable else loop.remove_reader, fd)
            if also_fd is not None:
                loop.add_reader(also_fd, wake)
                watches.callback(loop.remove_reader, also_fd)
            if timeout_s is not None:
                watches.callback(loop.call_later(timeout_s, wake).cancel)
            await self._woken.wait()
        self.check_open()

    def peer_host(self) -> str:
        self.check_open()
        try:
            return str(self._socket.getpeername()[0])
        except OSError as error:
            raise LinkError(f"the connection to the peer broke: {error.strerror}") from None

    def check_open(self) -> None:
        if self._socket.fileno() < 0:
            raise LinkError("the link is closed")

    def close(self) -> None:
        # The watches go now: by the time that their task wakes, the fds may be another link's.
        self._watches.close()
        self._socket.close()
        self._woken.set()

    def _attempt(
        self, call: Callable[[Sequence[memoryview]], int], pieces: Sequence[memoryview]
    ) -> int:
        self.check_open()
        try:
            return call(pieces)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise LinkError(f"the connection to the peer broke: {error.strerror}") from None

    def _send(self, pieces: Sequence[memoryview]) -> int:
        return self._socket.sendmsg(pieces)

    def _receive(self, pieces: Sequence[memoryview]) -> int:
        received_bytes = self._socket.recvmsg_into(pieces)[0]
        if not received_bytes:
            raise LinkError("the peer closed the link or died")
        return received_bytes


def _after(done_bytes: int, pieces: Sequence[memoryview]) -> list[memoryview]:
    for index, piece in enumerate(pieces):
        if done_bytes < len(piece):
            return [piece[done_bytes:], *pieces[index + 1 :]]
        done_bytes -= len(piece)
    return []


def header_for(messages: Sequence[Buffer]) -> bytes:
    sizes = [message.nbytes for message in messages]
    digest = hashlib.blake2b(struct.pack(f"<{len(sizes)}Q", *sizes), digest_size=16).digest()
    return HEADER.pack(len(sizes), sum(sizes), digest)


def check_header(header: bytes, messages: Sequence[Buffer]) -> None:
    if header != header_for(messages):
        count, total_bytes, _ = HEADER.unpack(header)
        raise LinkError(
            f"message sizes differ: the peer sends {total_bytes} bytes in {count} messages, and "
            f"this side expects {sum(message.nbytes for message in messages)} in {len(messages)}"
        )


def batches(messages: Sequence[Buffer]) -> Iterator[list[Buffer]]:
    """Yields the same bytes in order, as views, none of them empty. Equal sizes are cut alike.

    Each piece has a cost of its own, so only a message that is larger than a batch is cut.
    Both ends of a link must cut alike, so another way needs another PROTOCOL_VERSION.
    """
    batch: list[Buffer] = []
    room_bytes = BATCH_BYTES
    for message in messages:
        whole = message.cast("B") if isinstance(message, memoryview) else message
        for start in range(0, len(whole), BATCH_BYTES):
            piece = whole[start : start + BATCH_BYTES]
            if len(piece) > room_bytes or len(batch) == BATCH_PIECES:
                yield batch
                batch, room_bytes = [], BATCH_BYTES
            batch.append(piece)
            room_bytes -= len(piece)
    if batch:
        yield batch


def on_host(batch: Sequence[Buffer]) -> list[memoryview]:
    views = [piece for piece in batch if isinstance(piece, memoryview)]
    assert len(views) == len(batch), "this link cannot reach a GPU's memory"
    return views


async def make_link(channel: Channel) -> Link:
    return TcpLink(channel)


class TcpLink:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def send(self, messages: Sequence[Buffer]) -> None:
        await self._channel.write(header_for(messages))
        for batch in batches(messages):
            await self._channel.write_from(on_host(batch))
            await asyncio.sleep(0)  # With a fast peer, nothing else here lets other tasks run.

    async def receive(self, messages: Sequence[Buffer]) -> None:
        check_header(await self._channel.read(HEADER.size), messages)
        for batch in batches(messages):
            await self._channel.read_into(on_host(batch))
            await asyncio.sleep(0)

    async def close(self) -> None:
        self._channel.close()
