"""A process that holds one real transport and does what `Peer` asks, one JSON line for each call.

A link goes by its handshake's text. Calls run concurrently, and answer on the fd in argv.
"""

import asyncio
import contextlib
import gc
import json
import os
import random
import signal
import socket
import sys
import zlib
from collections import deque

import psutil
import uvloop

from disagg_worker.kv_transfer.transport import nixl_library, open_transport
from disagg_worker.kv_transfer.transport.interface import LinkError

PAINT = 0xA5


def payload(seed, size):
    """Never holds PAINT or zero. Its period is prime, so a misplaced message shows."""
    period = bytes(random.Random(seed).choices(range(1, PAINT), k=1009))
    data = bytearray(period) * (size // len(period) + 1)
    del data[size:]
    return data


def cut(pool, sizes):
    """Views that tile `pool` from its end, so that neighbouring messages cannot be merged."""
    views, end = [], len(pool)
    for size in sizes:
        views.append(memoryview(pool)[end - size : end])
        end -= size
    return views


class Agent:
    def __init__(self, transport):
        self.transport = transport
        self.handshakes, self.links, self.pools, self.calls = {}, {}, {}, {}
        self.peaks = {}

    async def new_handshake(self):
        handshake = self.transport.new_handshake()
        self.handshakes[handshake.text.decode()] = handshake
        return handshake.text.decode()

    async def accept(self, link):
        self.links[link, "send"] = await self.handshakes[link].accepted()

    async def withdraw(self, link):
        if link in self.handshakes:
            await self.handshakes.pop(link).withdraw()

    async def connect(self, link):
        self.links[link, "receive"] = await self.transport.connect(link.encode())

    async def send(self, link, sizes, seed=0):
        pool = self.pools[link, "send"] = payload(seed, sum(sizes))
        await self.links[link, "send"].send(cut(pool, sizes))
        return zlib.crc32(pool)

    async def receive(self, link, sizes, freeze_midway=False):
        pool = self.pools[link, "receive"] = bytearray(sum(sizes))
        receiving = asyncio.ensure_future(self.links[link, "receive"].receive(cut(pool, sizes)))
        if freeze_midway:
            while not pool[-1]:
                await asyncio.sleep(0)
            assert not pool[0], "the transfer kept the event loop to itself"
            os.kill(os.getpid(), signal.SIGSTOP)
        await receiving
        return zlib.crc32(pool)

    async def close(self, link, end):
        await self.links[link, end].close()

    async def forget(self, link, end):
        if (link, end) in self.links:
            await self.links.pop((link, end)).close()
        self.pools.pop((link, end), None)

    async def close_and_paint(self, link, end):
        await self.close(link, end)
        pool = self.pools[link, end]
        pool[:] = bytes([PAINT]) * len(pool)

    async def paint_is_whole(self, link, end):
        return self.pools[link, end].count(PAINT) == len(self.pools[link, end])

    async def whole_life(self, link, end, sizes, seed, patience_s):
        """Opens, uses and closes one end of a link, unless its patience runs out first."""
        try:
            async with asyncio.timeout(patience_s):
                if end == "send":
                    await self.accept(link)
                    return await self.send(link, sizes, seed)
                await self.connect(link)
                return await self.receive(link, sizes)
        except (TimeoutError, LinkError):
            return None
        finally:
            await self.forget(link, end)
            if end == "send":
                await self.withdraw(link)

    async def watch_in_flight(self, link, end):
        """From now on, records the most UCX requests or NIXL reads that the link has posted."""
        own, peaks = self.links[link, end], self.peaks

        class Watched(deque):
            def append(self, request):
                super().append(request)
                peaks[link] = max(peaks[link], len(self))

        peaks[link] = 0
        if self.transport.name == "ucx":
            own._requests._in_flight = Watched()
        else:
            own._agent._reads = Watched()

    async def most_in_flight(self, link):
        return self.peaks[link]

    async def unread(self, link):
        """What the sender has said on the link's connection, and the receiver has yet to read."""
        with contextlib.suppress(BlockingIOError):
            return len(self.links[link, "receive"]._channel._socket.recv(1024, socket.MSG_PEEK))

    async def is_setting_up(self):
        return self.transport.setups.under_way

    async def setups_ended(self):
        return self.transport.setups.ended

    async def cancel(self, call):
        self.calls[call].cancel()

    async def usage(self):
        gc.collect()
        process = psutil.Process()
        paths = [mapping.path for mapping in process.memory_maps(grouped=False)]
        return {
            "fds": process.num_fds(),
            "tasks": len(asyncio.all_tasks()),
            "segments": sum(path.startswith(("/SYSV", "/dev/shm")) for path in paths),
            "rss_bytes": process.memory_info().rss,
        }

    async def answer(self, answers, call, method, arguments):
        try:
            outcome = {"result": await getattr(self, method)(**arguments)}
        except (Exception, asyncio.CancelledError) as error:
            outcome = {"error": type(error).__name__, "message": str(error)}
        del self.calls[call]
        os.write(answers, json.dumps({"call": call, **outcome}).encode() + b"\n")


async def main(name, host, answers):
    if os.environ.get("AS_WITH_RDMA"):
        nixl_library.rdma.ports = lambda: ["mlx5_0:1"]
    agent = Agent(await open_transport(name, host))
    requests = asyncio.StreamReader(limit=1 << 20)
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(requests), sys.stdin
    )
    async for line in requests:
        call, method, arguments = json.loads(line)
        agent.calls[call] = asyncio.create_task(agent.answer(answers, call, method, arguments))
    await agent.transport.close()


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], sys.argv[2], int(sys.argv[3])))
