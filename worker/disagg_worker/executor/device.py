"""CUDA streams, events, graphs and pinned memory, with CPU stand-ins for Triton's interpreter.

Nothing is decided here, so that all the logic above this layer runs without a GPU.
"""

import gc
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from disagg_api.errors import ConfigError
from disagg_worker.utils import cuda_driver

Work: TypeAlias = Callable[[], None]
# Blocks its caller, without the GIL, until the work before an event is done.
Wait: TypeAlias = Callable[[], None]
# Captures work in a CUDA graph, and returns a function that replays it on the current stream.
Capture: TypeAlias = Callable[[Work], Work]


class Stream(Protocol):
    """A CUDA stream: asynchronous, in launch order, and concurrent with other streams."""

    def current(self) -> AbstractContextManager[object]:
        """Makes this the calling thread's current stream."""

    def record(self) -> Wait: ...

    def graph_pool(self) -> Capture:
        """Returns a function that captures graphs into one memory pool, where none may leave a
        result. Capturing may run the work. The stream's older graphs must be gone: destroying one
        frees the cuBLAS workspace, whose address the others hold."""


class Device(Protocol):
    @property
    def where(self) -> torch.device: ...

    def stream(self, *, urgent: bool = False) -> Stream: ...

    def pinned(self, size_bytes: int) -> Tensor:
        """Allocates pinned host memory, for asynchronous copies."""

    def settle(self) -> None:
        """Synchronizes, empties the allocator's cache, and resets the peak."""

    def peak_bytes(self) -> int: ...


def open_device(name: str) -> Device:
    if name == "cpu":
        return InterpreterDevice()
    if not torch.cuda.is_available():
        raise ConfigError(
            f"engine.device: torch {torch.__version__} cannot use this GPU; install a CUDA build "
            "of torch that suits the driver, or set it to cpu"
        )
    return CudaDevice(cuda_driver.selected_gpu())


class CudaStream:
    """Any thread may call it, so each call first selects the GPU. A new thread would otherwise
    launch on the first one, or leave a context of hundreds of megabytes there."""

    def __init__(self, where: torch.device, priority: int) -> None:
        self._select = partial(torch.cuda.set_device, where)
        self._stream = torch.cuda.Stream(where, priority)  # type: ignore[no-untyped-call]

    def current(self) -> AbstractContextManager[object]:
        self._select()
        return torch.cuda.stream(self._stream)

    def record(self) -> Wait:
        self._select()
        # A blocking event's waiter sleeps, where another's would spin.
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record(self._stream)

        def wait() -> None:
            self._select()
            event.synchronize()

        return wait

    def graph_pool(self) -> Capture:
        gc.collect()  # An old graph that was destroyed during a capture would spoil it.
        pool = torch.cuda.graph_pool_handle()

        def capture(work: Work) -> Work:
            with self.current():
                work()  # cuBLAS and Triton set themselves up in ways that cannot be captured.
            graph = torch.cuda.CUDAGraph()
            # By default, a CUDA call on any other thread would spoil the capture.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                work()
            return graph.replay

        return capture


class CudaDevice:
    def __init__(self, index: int) -> None:
        self.where = torch.device("cuda", index)
        torch.cuda.set_device(self.where)

    def stream(self, *, urgent: bool = False) -> Stream:
        return CudaStream(self.where, priority=-1 if urgent else 0)

    def pinned(self, size_bytes: int) -> Tensor:
        torch.cuda.set_device(self.where)
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)

    def settle(self) -> None:
        torch.cuda.synchronize(self.where)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.where)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_reserved(self.where)


class InterpreterStream:
    """Work is done as it is launched, and a graph is simply launched again."""

    # The interpreter keeps the running program in globals.
    _one_at_a_time = threading.Lock()

    def current(self) -> AbstractContextManager[object]:
        return self._one_at_a_time

    def record(self) -> Wait:
        return lambda: None

    def graph_pool(self) -> Capture:
        return lambda work: work


class InterpreterDevice:
    where = torch.device("cpu")

    def stream(self, *, urgent: bool = False) -> Stream:
        return InterpreterStream()

    def pinned(self, size_bytes: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8)

    def settle(self) -> None:
        pass

    def peak_bytes(self) -> int:
        raise NotImplementedError("the CPU's pool is sized from an estimate")
