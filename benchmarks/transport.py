"""Speed of each transport between two processes on this machine, beside a plain memory copy.

    python benchmarks/transport.py

The same bytes go as scattered KV blocks and as one message. Each figure is a median, timed by the
receiver from the moment that it asks the sender to start.
"""

import asyncio
import multiprocessing
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from multiprocessing.connection import Connection

import uvloop

from disagg_worker.transport import open_transport
from disagg_worker.transport.interface import Link, Transport

HOST = "127.0.0.1"
# 16 tokens of SmolLM2-135M in bf16, so that 128 blocks are a prompt of 2,048 tokens.
BLOCK_BYTES = 368_640
BLOCKS = 128
POOL_BLOCKS = 4 * BLOCKS
REPEATS = 21

Shapes = dict[str, list[memoryview]]


def make_shapes(seed: int) -> Shapes:
    rng = random.Random(seed)
    pool = memoryview(bytearray(rng.randbytes(BLOCK_BYTES + 1)) * POOL_BLOCKS)
    starts = [block * BLOCK_BYTES for block in rng.sample(range(POOL_BLOCKS), BLOCKS)]
    scattered = [pool[start : start + BLOCK_BYTES] for start in starts]
    return {"scattered": scattered, "whole": [pool[: BLOCKS * BLOCK_BYTES]], "block": scattered[:1]}


async def serve_sends(name: str, control: Connection) -> None:
    transport, shapes = await open_transport(name, HOST), make_shapes(seed=1)
    links: list[Link] = []
    for order in iter(control.recv_bytes, b"stop"):
        if order == b"open":
            invitation = transport.invite()
            control.send_bytes(invitation.text)
            links.append(await invitation.accepted())
            await invitation.withdraw()
        else:
            await links[-1].send(shapes[order.decode()])
    await transport.close()


def run_sender(name: str, control: Connection) -> None:
    uvloop.run(serve_sends(name, control))


class Receiver:
    def __init__(self, transport: Transport, control: Connection, shapes: Shapes) -> None:
        self._transport, self._control, self._shapes = transport, control, shapes
        self._links: list[Link] = []

    async def open(self) -> None:
        """Includes a first block, since UCX finishes connecting on first use."""
        self._control.send_bytes(b"open")
        self._links.append(await self._transport.connect(self._control.recv_bytes()))
        await self.move("block")

    async def move(self, shape: str) -> None:
        self._control.send_bytes(shape.encode())
        await self._links[-1].receive(self._shapes[shape])


async def median_ms(action: Callable[[], Awaitable[None]]) -> float:
    times_ms = []
    for _ in range(REPEATS):
        start_s = time.perf_counter()
        await action()
        times_ms.append(1000 * (time.perf_counter() - start_s))
    return statistics.median(times_ms)


async def time_shapes(
    move: Callable[[str], Awaitable[None]], sources: Shapes, targets: Shapes
) -> str:
    cells = []
    for shape, messages in targets.items():
        for message in messages:
            message[-8:] = bytes(8)
        time_ms = await median_ms(partial(move, shape))
        if list(map(bytes, messages)) != list(map(bytes, sources[shape])):
            raise SystemExit(f"wrong bytes arrived in the {shape} transfer")
        cells.append(f"{time_ms:.2f} ms, {sum(map(len, messages)) / time_ms / 1e6:.1f} GB/s")
    return "".join(f"{cell:>24}" for cell in cells)


async def time_transport(name: str) -> str:
    sources, targets = make_shapes(seed=1), make_shapes(seed=2)
    control, child_end = multiprocessing.Pipe()
    sender = multiprocessing.get_context("spawn").Process(
        target=run_sender, args=(name, child_end), daemon=True
    )
    sender.start()
    child_end.close()
    transport = await open_transport(name, HOST)
    receiver = Receiver(transport, control, targets)
    open_ms = await median_ms(receiver.open)
    row = await time_shapes(receiver.move, sources, targets)
    control.send_bytes(b"stop")
    await transport.close()
    await asyncio.to_thread(sender.join)
    return f"{row}{open_ms:>21.2f} ms"


def print_transport(name: str) -> None:
    print(f"{name:8}{uvloop.run(time_transport(name))}", flush=True)


async def print_copy() -> None:
    sources, targets = make_shapes(seed=1), make_shapes(seed=2)

    async def copy(shape: str) -> None:
        for source, target in zip(sources[shape], targets[shape], strict=True):
            target[:] = source

    titles = (f"{BLOCKS} scattered blocks", "the same as one message", "one block", "open + block")
    print(f"A block is {BLOCK_BYTES:,} bytes. Medians of {REPEATS}.")
    print(" " * 8 + "".join(f"{title:>24}" for title in titles))
    print(f"{'memcpy':8}{await time_shapes(copy, sources, targets)}", flush=True)


def main() -> None:
    uvloop.run(print_copy())
    # Two copies of UCX cannot share a process.
    for name in ("ucx", "nixl", "tcp"):
        receiver = multiprocessing.get_context("spawn").Process(target=print_transport, args=[name])
        receiver.start()
        receiver.join()
        if receiver.exitcode:
            raise SystemExit(receiver.exitcode)


if __name__ == "__main__":
    main()
