"""Has every rank run each pass. The leader sends it, and each follower returns a receipt.

Both go straight from one model thread to another, so a step waits for no event loop.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed import Work

from disagg_api.v1 import ranks_pb2 as pb
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.distributed.errors import RankError
from disagg_worker.distributed.mesh import Channel, Mesh
from disagg_worker.executor.codec import StepDecoder, StepEncoder, decode_swaps, encode_swaps
from disagg_worker.executor.interface import (
    ALL_ROWS,
    ForwardMode,
    ForwardOutput,
    ModelRunner,
    OnLayers,
)
from disagg_worker.executor.offload import Offloader
from disagg_worker.kv_cache.offload import SwapOp

# A receiver must know a message's size. So the first has this one, and says how much follows.
_HEAD_BYTES = 4096
_SIZE_BYTES = 8


class LeaderRunner:
    """The leader's `ModelRunner`, and its `Offloader` if it has one of its own."""

    def __init__(self, own: ModelRunner, mesh: Mesh, tier: Offloader | None = None) -> None:
        self._tier = tier
        self._encoder = StepEncoder()
        self._own = own
        self._mesh = mesh
        self._recent: deque[_LeaderOutput] = deque()
        self._failure: Exception | None = None

    @property
    def asynchronous(self) -> bool:
        return self._own.asynchronous

    def launch(
        self, mode: ForwardMode, seqs: Sequence[ScheduledSeq], on_layers: OnLayers | None = None
    ) -> ForwardOutput:
        def after_layers(count: int, wait: Callable[[], None]) -> None:
            # The other ranks are known to be past the last sum, which ended the layer before.
            if on_layers is not None and mode is ForwardMode.TARGET and count > 1:
                on_layers(count - 1, wait)

        with self.failing_for_good():
            # Gloo drops a transfer that nobody holds, even if the pass's result is not wanted.
            if len(self._recent) > 1:
                self._recent.popleft().settle()
            transfers = self._announce(self._encoder.encode(mode, seqs))
            own = self._own.launch(mode, seqs, after_layers if on_layers else None)
        self._recent.append(_LeaderOutput(self, own, self._mesh, transfers))
        return self._recent[-1]

    def swap(self, swaps: Sequence[SwapOp]) -> Callable[[], None]:
        assert self._tier is not None
        with self.failing_for_good():
            transfers = self._announce(encode_swaps(swaps))
            wait_for_own = self._tier.swap(swaps)

        def wait() -> None:
            with self.failing_for_good():
                wait_for_own()
                self._mesh.wait(transfers)

        return wait

    @contextlib.contextmanager
    def failing_for_good(self) -> Iterator[None]:
        """A lone rank can try a smaller step. Here the others are still in the one that failed."""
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

    def _announce(self, data: bytes) -> list[Work]:
        framed = bytearray(len(data).to_bytes(_SIZE_BYTES) + data).ljust(_HEAD_BYTES, b"\0")
        whole, mesh, transfers = torch.frombuffer(framed, dtype=torch.uint8), self._mesh, []
        parts = [part for part in (whole[:_HEAD_BYTES], whole[_HEAD_BYTES:]) if len(part)]
        for rank in range(1, mesh.shard.topology.ranks):
            transfers += [mesh.send(part, rank, Channel.PASSES) for part in parts]
            transfers.append(mesh.receive(_bytes(1), rank, Channel.RECEIPTS))
        return transfers


class _LeaderOutput:
    def __init__(
        self, group: LeaderRunner, own: ForwardOutput, mesh: Mesh, transfers: list[Work]
    ) -> None:
        self._group = group
        self._own = own
        self._mesh = mesh
        self._transfers = transfers
        self._settling = threading.Lock()

    def tokens(self) -> list[int | None]:
        with self._group.failing_for_good():
            tokens = self._own.tokens()
            self.settle()
        return tokens

    def logits(self, rows: slice = ALL_ROWS) -> NDArray[np.float32]:
        with self._group.failing_for_good():
            logits = self._own.logits(rows)
            self.settle()
        return logits

    def settle(self) -> None:
        with self._settling:
            transfers, self._transfers = self._transfers, []
            self._mesh.wait(transfers)


class FollowerLoop:
    """A follower's part. Other threads may read its state."""

    def __init__(
        self,
        own: ModelRunner,
        mesh: Mesh,
        on_failure: Callable[[Exception], None],
        tier: Offloader | None = None,
    ) -> None:
        """`on_failure` is called on any thread."""
        self.finished = 0
        self._begun = 0
        self._launching = False
        self._own = own
        self._mesh = mesh
        self._on_failure = on_failure
        self._tier = tier
        self._decoder = StepDecoder()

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
            message = pb.Pass.FromString(self._next_pass())
            self._begun += 1
            if len(unfinished) > 1:
                unfinished.popleft().result()
            self._launching = True
            wait = self._launch(message)
            self._launching = False
            if self._own.asynchronous:
                unfinished.append(waiter.submit(self._finish_later, wait))
            else:
                wait()
                self._confirm()

    def _launch(self, message: pb.Pass) -> Callable[[], object]:
        if message.swaps:
            assert self._tier is not None
            return self._tier.swap(decode_swaps(message))
        launched = self._own.launch(*self._decoder.decode(message))
        # On the host, only the leader need sample.
        return launched.tokens if self._own.asynchronous else launched.logits

    def _next_pass(self) -> bytes:
        head = self._receive(_HEAD_BYTES)
        end = _SIZE_BYTES + int.from_bytes(head[:_SIZE_BYTES])
        rest = self._receive(end - _HEAD_BYTES) if end > _HEAD_BYTES else b""
        return head[_SIZE_BYTES:end] + rest

    def _receive(self, size_bytes: int) -> bytes:
        data = _bytes(size_bytes)
        self._mesh.wait([self._mesh.receive(data, 0, Channel.PASSES)])
        return data.numpy().tobytes()

    def _finish_later(self, wait: Callable[[], object]) -> None:
        with self._reporting():
            wait()
            self._confirm()

    def _confirm(self) -> None:
        self._mesh.wait([self._mesh.send(_bytes(1), 0, Channel.RECEIPTS)])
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
