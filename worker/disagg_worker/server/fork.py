"""Forks a process for each of a pod's ranks, before any thread, connection or CUDA context."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping

from disagg_worker.distributed.interface import PeerLostError, RankError
from disagg_worker.utils import cuda_driver

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_PR_SET_PDEATHSIG = 1


def fork_ranks(ranks: range, device: str) -> tuple[int, dict[int, int]]:
    """Returns in each process its rank and, in the first, the others' pids by their ranks."""
    parent, children = os.getpid(), {}
    if len(ranks) > 1 and device == "cuda":
        gpus = sort_gpus(gpus_in(os.environ.get(VISIBLE_GPUS), len(ranks)))
        os.environ[VISIBLE_GPUS] = ",".join(gpus)
    for rank in ranks[1:]:
        if pid := os.fork():
            children[rank] = pid
            continue
        die_with(parent)
        if device == "cuda":
            # All ranks number the GPUs alike, as symmetric memory needs. A shortage of GPUs is
            # reported later, since counting them starts CUDA.
            cuda_driver.select_gpu(ranks.index(rank) % len(gpus))
        return rank, {}
    return ranks[0], children


def gpus_in(visible: str | None, count: int) -> list[str]:
    """Returns the first `count` GPUs in that value of CUDA_VISIBLE_DEVICES."""
    return [str(gpu) for gpu in range(count)] if visible is None else visible.split(",")[:count]


def sort_gpus(gpus: list[str]) -> list[str]:
    """Sorts GPU indexes, since NCCL's NVLS all-gather is wrong in any other order (its issue 1906).
    UUIDs do not show the order, so they are left to the check at start-up."""
    return sorted(gpus, key=int) if all(gpu.strip().isdecimal() for gpu in gpus) else gpus


def watch_children(children: Mapping[int, int], on_exit: Callable[[RankError], None]) -> None:
    """Calls `on_exit`, on another thread, when a child exits."""

    def watch(rank: int, pid: int) -> None:
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code < 0:
            on_exit(
                RankError(f"rank {rank} was ended by signal {-code} ({signal.strsignal(-code)})")
            )
        else:
            on_exit(PeerLostError(f"rank {rank} exited with code {code}"))

    for child in children.items():
        threading.Thread(target=watch, args=child, name=f"rank-{child[0]}", daemon=True).start()


def die_with(parent: int) -> None:
    """Has Linux kill this process, even if hung, when its parent dies."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)
