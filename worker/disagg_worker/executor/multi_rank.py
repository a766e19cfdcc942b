"""Multi-rank execution: the leader sends each step over gloo, and each follower acks it.

Both go straight from one model thread to another, so a step waits for no event loop.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn

import torch

from disagg_worker.distributed.interface import RankError
from disagg_worker.distributed.mesh import Channel, Mesh
from disagg_worker.executor.codec import Message, StepCodec
from disagg_worker.executor.offload import Offloader
from disagg_worker.executor.startup import ModelRunner

# A gloo receive must know its size, so a fixed-size first message says how much follows.
_HEAD_BYTES = 4096
_SIZE_BYTES = 8


class Followers:
    """The leader's handle for sending steps and swaps to the other ranks."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._codec = StepCodec()
        self._failure: Exception | None = None

    def announce(self, message: Message) -> Callable[[], None]:
        """Sends it, and returns a function that waits for the acks. Keep that function: gloo
        drops a send whose handle is freed."""
        data = self._codec.encode(message)
        framed = bytearray(len(data).to_bytes(_SIZE_BYTES) + data).ljust(_HEAD_BYTES, b"\0")
        whole, mesh, transfers = torch.frombuffer(framed, dtype=torch.uint8), self._mesh, []
        parts = [part for part in (whole[:_HEAD_BYTES], whole[_HEAD_BYTES:]) if len(part)]
        for rank in range(1, mesh.shard.topology.ranks):
            transfers += [mesh.send(part, rank, Channel.STEPS) for part in parts]
            transfers.append(mesh.receive(_bytes(1), rank, Channel.ACKS))
        return lambda: mesh.wait(transfers)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Makes any failure permanent, even out of memory: the other ranks are still in the
        failed step, so it cannot be retried."""
        if self._failure is not None:
            raise self._failure
        try:
            yield
        except MemoryError as error:
            self._failure = RankError(f"rank 0: {_out_of_memory(error)}")
            raise self._failure from error
        except Exception as error:
            self._failure = error
            raise


class FollowerLoop:
    """A follower's loop: receives, runs and acks each step. Other threads may read its state."""

    def __init__(
        self,
        own: ModelRunner,
        mesh: Mesh,
        on_failure: Callable[[Exception], None],
        offloader: Offloader | None = None,
    ) -> None:
        """`on_failure` is called on any thread."""
        self.finished = 0
        self._begun = 0
        self._launching = False
        self._own = own
        self._mesh = mesh
        self._on_failure = on_failure
        self._offloader = offloader
        self._codec = StepCodec()

    @property
    def busy(self) -> bool:
        return self._begun > self.finished

    @property
    def computing(self) -> bool:
        return self._launching and not self._mesh.waiting

    def run(self) -> None:
        with self._reporting():
            self._run()

    def _run(self) -> NoReturn:
        waiter = ThreadPoolExecutor(1, "device-events")
        unfinished: deque[Future[None]] = deque()
        while True:
            message = self._codec.decode(self._next_message())
            self._begun += 1
            if len(unfinished) > 1:
                unfinished.popleft().result()
            self._launching = True
            wait = self._launch(message)
            self._launching = False
            if wait is None:
                self._confirm()
            else:
                unfinished.append(waiter.submit(self._finish_later, wait))

    def _launch(self, message: Message) -> Callable[[], None] | None:
        """Launches a step or swaps. Returns a function that waits for it, or None if done."""
        if not message.swaps:
            return self._own.follow(message.mode, message.seqs)
        assert self._offloader is not None
        wait = self._offloader.swap(message.swaps)
        # Acks go in order, and the CPU's steps send theirs from this thread.
        return wait() if isinstance(self._own.pool_bytes, memoryview) else wait

    def _next_message(self) -> bytes:
        head = self._receive(_HEAD_BYTES)
        end = _SIZE_BYTES + int.from_bytes(head[:_SIZE_BYTES])
        rest = self._receive(end - _HEAD_BYTES) if end > _HEAD_BYTES else b""
        return head[_SIZE_BYTES:end] + rest

    def _receive(self, size_bytes: int) -> bytes:
        data = _bytes(size_bytes)
        self._mesh.wait([self._mesh.receive(data, 0, Channel.STEPS)])
        return data.numpy().tobytes()

    def _finish_later(self, wait: Callable[[], object]) -> None:
        with self._reporting():
            wait()
            self._confirm()

    def _confirm(self) -> None:
        self._mesh.wait([self._mesh.send(_bytes(1), 0, Channel.ACKS)])
        self.finished += 1

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            self._on_failure(RankError(_out_of_memory(error)))
        except Exception as error:
            self._on_failure(error)


def _out_of_memory(error: MemoryError) -> str:
    return (
        f"a pass ran out of memory ({error}), which several ranks cannot recover from; lower "
        "engine.kvCache.memoryFraction or engine.maxBatchTokens"
    )


def _bytes(count: int) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.uint8)
