"""A GPU that computes nothing. Its tensors are on the `meta` device, and it counts the launches."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime import JITFunction

from benchmarks.gpu_cost import kernels
from benchmarks.gpu_cost.cards import Launch

aten = torch.ops.aten


@dataclass
class Tally:
    # How often each ran, with whether it was part of attention.
    launches: Counter[tuple[Launch, bool]] = field(default_factory=Counter)
    # Those made from Python. A graph's replay is one.
    host_launches: int = 0
    host_waits: int = 0


def _is_blocking_upload(op: Any, args: Any, kwargs: Any) -> bool:
    """CUDA synchronizes the stream after any copy from the host that is not `non_blocking`."""
    if op is aten.copy_.default:
        return args[0].is_meta and args[1].is_cpu and args[2:] != (True,)
    if op is aten._to_copy.default:
        to_device = args[0].is_cpu and str(kwargs.get("device")) == "meta"
        return to_device and not kwargs.get("non_blocking")
    if op.overloadpacket in (aten.index, aten.index_put_):
        return args[0].is_meta and any(each is not None and each.is_cpu for each in args[1])
    return False


class CountingDevice(TorchDispatchMode):
    """It is also its own stream, and the ranks' collectives."""

    where = torch.device("meta")

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.tally, self.traffic = Tally(), None
        # A layer may stand for several like it.
        self.repeats, self.in_attention, self.in_graph = 1, False, False
        self._ranks, self._uploads = ranks, {}

    @contextmanager
    def counting(self, traffic: kernels.Traffic, tally: Tally) -> Iterator[None]:
        def launch(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **named: Any) -> None:
            given = dict(zip(kernel.arg_names, args, strict=False)) | named
            with _disable_current_modes():
                name = kernel.__name__.removesuffix("_kernel")
                self._add(kernels.of_triton(name, grid, given, traffic))

        def result(future: Future[Any], real: Any = Future.result) -> Any:
            self.settle()
            return real(future)

        def tensor(*args: Any, device: Any = "cpu", real: Any = torch.tensor, **named: Any) -> Any:
            return real(*args, **named).to(device)

        self.tally = tally
        with (
            patch.object(JITFunction, "run", launch),
            patch.object(Future, "result", result),
            # On `meta` it would skip the upload.
            patch.object(torch, "tensor", tensor),
            self,
        ):
            yield

    def uploaded(self, tensor: Tensor) -> Tensor:
        """The host's copy of a tensor that an upload has filled."""
        storage = tensor.untyped_storage()
        if storage._cdata not in self._uploads:
            self._uploads[storage._cdata] = storage, torch.UntypedStorage(storage.nbytes())
        mirror = torch.empty(0, dtype=tensor.dtype)
        place = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return mirror.set_(self._uploads[storage._cdata][1], *place)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            self.tally.host_waits += 1
            return 0
        self.tally.host_waits += _is_blocking_upload(op, args, kwargs or {})
        if op is aten.copy_.default:
            target, source = args[:2]
            if source.is_meta and not target.is_meta:
                self.tally.host_waits += args[2:] != (True,)
                self._add(Launch("download"))
                return target
            if target.is_meta and (
                source.is_cpu or source.untyped_storage()._cdata in self._uploads
            ):
                self.uploaded(target).copy_(source if source.is_cpu else self.uploaded(source))
        result = op(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple | list) else result
        is_free = op.is_view or "empty" in op.__name__ or op is aten._unsafe_view.default
        if isinstance(first, Tensor) and first.is_meta and not is_free:
            self._add(kernels.of_torch(op, args, kwargs or {}, first))
        return result

    def _add(self, launch: Launch) -> None:
        self.tally.launches[launch, self.in_attention] += self.repeats
        self.tally.host_launches += 0 if self.in_graph else self.repeats

    # ---- As a `Device` and a `Stream` ----

    def pinned(self, size_bytes: int) -> Tensor:
        return torch.zeros(size_bytes, dtype=torch.uint8)

    def settle(self) -> None:
        """Another thread waits for each step's result, which delays no launch."""
        self.tally.host_waits += threading.current_thread() is threading.main_thread()

    def current(self) -> Any:
        return nullcontext()

    def record(self) -> Callable[[], None]:
        return self.settle

    def graph_pool(self) -> Callable[[Callable[[], None]], Callable[[], None]]:
        def replay(work: Callable[[], None]) -> None:
            self.tally.host_launches += 1
            with patch.object(self, "in_graph", True):
                work()

        return lambda work: lambda: replay(work)

    # ---- As `Peers` and their `Collectives`. Bytes are what a ring sends from each rank. ----

    @property
    def collectives(self) -> "CountingDevice":
        return self

    def gather(self, values: Any) -> list[list[int]]:
        return [list(values)] * self._ranks

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        if out is not x:
            out.copy_(x)
        self._add(Launch("all-reduce", link_bytes=2 * x.nbytes * (1 - 1 / self._ranks)))

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        self._add(Launch("all-gather", link_bytes=x.nbytes * (self._ranks - 1)))

    def broadcast(self, x: Tensor) -> None:
        self._add(Launch("broadcast", link_bytes=x.nbytes))
