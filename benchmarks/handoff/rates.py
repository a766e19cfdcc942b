"""How fast a prompt's blocks cross between two processes on this machine, beside a plain copy."""

import asyncio
import contextlib
import mmap
import multiprocessing
import random
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import Literal, NamedTuple
from unittest.mock import patch

import numpy as np
import uvloop

from benchmarks.figures import Finding, Plot, Spread, Table, Target, interleaved
from disagg_cli.options import LOOPBACK
from disagg_worker.kv_transfer.agent import HostMemory
from disagg_worker.kv_transfer.transport import open_transport, tcp
from disagg_worker.kv_transfer.transport.interface import Link
from disagg_worker.kv_transfer.transport.ucx import UcxLink

BLOCKS = 125
POOL_BLOCKS = 3 * BLOCKS
REPEATS = 9
TRANSPORTS = ("ucx", "nixl", "tcp")
_SPAWN = multiprocessing.get_context("spawn")


class Shape(NamedTuple):
    block_bytes: int
    kind: Literal["scattered", "whole", "block"]

    @property
    def size_bytes(self) -> int:
        return self.block_bytes * (1 if self.kind == "block" else BLOCKS)


class Pool:
    """On huge pages, as a worker's is."""

    def __init__(self, block_bytes: int, seed: int) -> None:
        memory = mmap.mmap(-1, POOL_BLOCKS * block_bytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._bytes = memoryview(memory)
        # No two words of the two pools are alike.
        np.frombuffer(memory, np.uint32)[:] = np.arange(seed, len(memory) // 2, 2, np.uint32)
        self._scattered = random.Random(seed).sample(range(POOL_BLOCKS), BLOCKS)

    def spans(self, shape: Shape) -> list[tuple[int, int]]:
        if shape.kind == "scattered":
            return [(block * shape.block_bytes, shape.block_bytes) for block in self._scattered]
        return [(0, shape.size_bytes)]

    def places(self, shape: Shape) -> list[memoryview]:
        return [self._bytes[offset : offset + size] for offset, size in self.spans(shape)]

    def spoil(self, shape: Shape) -> None:
        for place in self.places(shape):
            place[-8:] = bytes(8)

    def checksums(self, shape: Shape) -> list[int]:
        return list(map(zlib.crc32, self.places(shape)))

    async def swap(self, link: Link, shape: Shape, verb: Literal["send", "receive"]) -> None:
        # A link cuts large messages up, and the yardstick must be one message.
        is_yardstick = shape.kind == "whole" and isinstance(link, UcxLink)
        most_bytes = shape.size_bytes if is_yardstick else tcp.BATCH_BYTES
        with patch.object(tcp, "BATCH_BYTES", most_bytes):
            spans = np.array(self.spans(shape))
            await getattr(HostMemory(self._bytes), verb)(link, spans, packed=False)


def run(block_bytes: Mapping[str, int], rounds: int) -> Iterator[Finding]:
    largest = max(block_bytes.values())
    with contextlib.ExitStack() as stack:
        movers = {"memcpy": partial(_copy_s, Pool(largest, 0), Pool(largest, 1))}
        movers |= {name: stack.enter_context(_pair(name, largest)) for name in TRANSPORTS}
        rows, bars = [], {}
        for model, size in block_bytes.items():
            shapes = [Shape(size, kind) for kind in ("scattered", "whole", "block")]
            turns = {
                f"{name} {shape.kind}": partial(mover, shape)
                for name, mover in movers.items()
                for shape in shapes
            }
            took_s = interleaved(rounds, turns)
            rates = {
                turn: Spread.of(BLOCKS * size / each / 1e9 for each in took_s[turn])
                for turn in turns
            }
            share = rates["ucx scattered"] / rates["ucx whole"] * 100
            title = f"{model}: scattered blocks' rate, of one large UCX message's"
            yield Target(title, share, "at least", 80, "%")
            for name in movers:
                speeds = rates[f"{name} scattered"], rates[f"{name} whole"]
                rows.append((model, name, *speeds, Spread.of(took_s[f"{name} block"]) * 1000))
            bars[f"{model}, scattered"] = {name: rates[f"{name} scattered"] for name in movers}
            bars[f"{model}, one message"] = {name: rates[f"{name} whole"] for name in movers}
    columns = (f"{BLOCKS} scattered blocks, GB/s", "As one message, GB/s", "One block, ms")
    yield Table("Between two processes on one host.", ("Model", "By", *columns), rows)
    yield Plot("handoff", "A 2,000-token prompt's KV between two processes", "", "GB/s", bars)


async def _median_s(
    swap: Callable[[], Awaitable[None]], target: Pool, shape: Shape, sent: list[int]
) -> float:
    target.spoil(shape)
    times_s = []
    for _ in range(REPEATS):
        start_s = time.perf_counter()
        await swap()
        times_s.append(time.perf_counter() - start_s)
    if target.checksums(shape) != sent:
        raise SystemExit(f"wrong bytes arrived in the {shape.kind} transfer")
    return median(times_s)


def _copy_s(source: Pool, target: Pool, shape: Shape) -> float:
    async def copy() -> None:
        for theirs, ours in zip(source.places(shape), target.places(shape), strict=True):
            ours[:] = theirs

    return asyncio.run(_median_s(copy, target, shape, source.checksums(shape)))


@contextlib.contextmanager
def _pair(name: str, block_bytes: int) -> Iterator[Callable[[Shape], float]]:
    """Each end has a process of its own, since two copies of UCX cannot share one."""
    (orders, their_orders), (to_sender, to_receiver) = _SPAWN.Pipe(), _SPAWN.Pipe()
    ends = [
        _SPAWN.Process(target=_live, args=(_send, name, block_bytes, to_receiver)),
        _SPAWN.Process(target=_live, args=(_receive, name, block_bytes, to_sender, their_orders)),
    ]
    for end in ends:
        end.start()
    # Now the death of either is an end of file, and no hang.
    for pipe in (their_orders, to_sender, to_receiver):
        pipe.close()

    def took_s(shape: Shape) -> float:
        orders.send(shape)
        return orders.recv()

    try:
        orders.recv()
        yield took_s
    finally:
        for end in ends:
            end.kill()
            end.join()


def _live(end: Callable[..., Awaitable[None]], *arguments: object) -> None:
    uvloop.run(end(*arguments))


async def _send(name: str, block_bytes: int, receiver: Connection) -> None:
    transport, pool = await open_transport(name, LOOPBACK), Pool(block_bytes, 0)
    handshake = transport.new_handshake()
    receiver.send(handshake.text)
    link = await handshake.accepted()
    while True:
        shape = receiver.recv()
        receiver.send(pool.checksums(shape))
        for _ in range(REPEATS):
            receiver.recv()
            await pool.swap(link, shape, "send")


async def _receive(name: str, block_bytes: int, sender: Connection, orders: Connection) -> None:
    transport, pool = await open_transport(name, LOOPBACK), Pool(block_bytes, 1)
    link = await transport.connect(sender.recv())
    orders.send("ready")

    async def swap() -> None:
        sender.send("go")
        await pool.swap(link, shape, "receive")

    while True:
        shape = orders.recv()
        sender.send(shape)
        orders.send(await _median_s(swap, pool, shape, sender.recv()))
