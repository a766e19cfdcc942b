"""A worker's process groups: gloo between its ranks' hosts, and NCCL between their GPUs."""

import contextlib
import itertools
import json
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from enum import IntEnum
from typing import Any

import psutil
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore
from torch._C._distributed_c10d import Store as C10dStore

from disagg_worker.core.topology import Shard
from disagg_worker.distributed.interface import PeerLostError, Store

# Idle ranks block in a receive, so there is no timeout. The watchdogs detect stalls.
_FOR_EVER = timedelta(days=100 * 365)


class Channel(IntEnum):
    """Point-to-point tags. Messages between two ranks are ordered within a tag."""

    ACTIVATIONS = 0
    STEPS = 1
    ACKS = 2


class Mesh:
    """This rank's process groups. Construction is a barrier, and calls raise PeerLostError."""

    def __init__(self, shard: Shard, host: str, store: Store, stall_timeout_s: float = 0) -> None:
        self.shard = shard
        # Set-up steps wait longer where the user has raised this.
        self.stall_timeout_s = stall_timeout_s
        # Whether the model thread is blocked on another rank.
        self.waiting = False
        self._host = host
        self._store = store
        # Kept here, since torch's C++ reference does not keep the Python object alive.
        self._c10d_store = _C10dAdapter(store)
        self._gathers = itertools.count()
        self._gloo = self.gloo_group("all", shard.rank, shard.topology.ranks)

    def gloo_group(self, name: str, rank: int, size: int) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        with _sched_batch_threads():
            options._devices = [gloo.create_device(hostname=self._host)]
        options._timeout, options._threads = _FOR_EVER, 1
        return _guarded(gloo, PrefixStore(name, self._c10d_store), rank, size, options)

    def nccl_group(self, name: str, rank: int, size: int) -> Any:
        if interface := _interface_of(self._host):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _FOR_EVER
        return dist.ProcessGroupNCCL(PrefixStore(name, self._c10d_store), rank, size, options)

    def gather(self, values: Sequence[int]) -> list[list[int]]:
        return self.gather_json(list(values))

    def gather_json(self, value: object) -> list[Any]:
        key, ranks = f"gather/{next(self._gathers)}", range(self.shard.topology.ranks)
        self._store.publish(f"{key}/{self.shard.rank}", json.dumps(value).encode())
        return [json.loads(self._store.read(f"{key}/{rank}")) for rank in ranks]

    def send(self, x: Tensor, rank: int, channel: Channel) -> dist.Work:
        return _guarded(self._gloo.send, [x], rank, channel)  # type: ignore[no-any-return]

    def receive(self, out: Tensor, rank: int, channel: Channel) -> dist.Work:
        return _guarded(self._gloo.recv, [out], rank, channel)  # type: ignore[no-any-return]

    def wait(self, transfers: Iterable[dist.Work]) -> None:
        """Sleeps and does not spin. Each transfer may be waited for only once."""
        self.waiting = True
        try:
            for transfer in list(transfers):
                _guarded(transfer.wait)
        finally:
            self.waiting = False


def _guarded(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise PeerLostError(f"the connection to another rank broke: {reason}") from error


@contextlib.contextmanager
def _sched_batch_threads() -> Iterator[None]:
    """Starts new threads under SCHED_BATCH, so that they do not preempt others on waking.

    Gloo's socket thread spins while a sender holds a connection's lock. Where ranks outnumber
    cores, it would take that sender's core and spin for a whole time slice.
    """
    with contextlib.ExitStack() as undo:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # Some sandboxes have only one policy.
                before = os.sched_getscheduler(0), os.sched_getparam(0)
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, *before)
        yield


def _interface_of(host: str) -> str | None:
    wanted = {address[0] for *_, address in socket.getaddrinfo(host, 0)}
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if wanted & {a.address for a in own}), None)


class _C10dAdapter(C10dStore):
    """The subset of torch.distributed's Store that gloo and NCCL use."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._store.publish(key, value)

    def get(self, key: str) -> bytes:
        return self._store.read(key)

    def wait(self, keys: list[str], timeout: timedelta = _FOR_EVER) -> None:
        for key in keys:
            self._store.read(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._store for key in keys)
