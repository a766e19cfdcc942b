"""One-shot all-reduce over torch's symmetric memory, and the ranks' joint decision to use it.

It is one kernel, in which each rank reads every other's buffer over NVLink and adds them in rank
order. That has less latency than NCCL and more traffic, so it takes only small messages. The kernel
runs on the current stream over fixed addresses, so a CUDA graph can hold it.

The kernel spins until every rank has launched it. So at start-up each step ends in a vote, and no
rank goes on unless all do.
"""

import logging
import os
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore, _register_process_group
from torch.distributed.distributed_c10d import GroupName

from disagg_worker.distributed.interface import RankError
from disagg_worker.distributed.mesh import Mesh
from disagg_worker.utils import cuda_driver

log = logging.getLogger(__name__)

T = TypeVar("T")

# Torch has no float16 kernel.
DTYPES = (torch.bfloat16, torch.float32)
# The most that a rank reads in one all-reduce. An estimate of where NCCL becomes faster, which
# `benchmarks/gpu_collectives.py` measures.
MAX_READ_BYTES = 2 << 20
# The least that a rank waits for the others in torch's rendezvous. Any step may take twice that.
RENDEZVOUS_LIMIT_S = 20.0
_VECTOR_BYTES = 16
_STUCK = (
    "which leaves a kernel running that only a restart ends; if it happens again, set "
    "NCCL_P2P_DISABLE=1"
)


class OneShot:
    def __init__(
        self, nccl: Any, folder: str, device: torch.device, max_bytes: int, limit_s: float
    ) -> None:
        """Waits for no other rank. The first all-reduce meets them, through a file in `folder`."""
        from torch.distributed import _symmetric_memory  # If it is gone, NCCL still works.

        self.max_bytes = max_bytes
        self._name = GroupName(f"{Path(folder).name}-{nccl.rank()}")
        # Torch finds the group by its name. The mesh's store has neither counters nor a timeout.
        store = FileStore(f"{folder}/store", -1)
        store.set_timeout(timedelta(seconds=limit_s))
        self._group: Any = dist.ProcessGroup(store, nccl.rank(), nccl.size())
        self._group._register_backend(device, dist.ProcessGroup.BackendType.NCCL, nccl)
        self._group._set_group_name(self._name)
        _register_process_group(self._name, self._group)
        self._buffer = _symmetric_memory.empty(max_bytes, dtype=torch.uint8, device=device)

    def takes(self, x: Tensor) -> bool:
        """Depends only on the size and dtype, so that all ranks decide alike."""
        return x.dtype in DTYPES and x.nbytes <= self.max_bytes and x.nbytes % _VECTOR_BYTES == 0

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        """`out` starts its own allocation, and may be `x`."""
        if x.storage_offset() * x.element_size() % _VECTOR_BYTES:
            x = x.clone()
        shared = self._buffer[: x.nbytes].view(x.dtype).view(x.shape)
        # Its first call does the rendezvous. `symm_mem.rendezvous` would hold the GIL as it waits.
        torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, x, "sum", self._name, out)


class _UnusableError(Exception):
    pass


def choose_one_shot(
    mesh: Mesh, nccl: Any, device: torch.device, ranks_here: int, max_bytes: int | None = None
) -> OneShot | None:
    """Every rank calls it with its TP group, and either all get None or none does."""
    shard, tensor = mesh.shard, mesh.shard.topology.tensor
    if tensor == 1:
        return None
    stage = slice(shard.stage * tensor, (shard.stage + 1) * tensor)
    gpus = [gpu for (gpu,) in mesh.gather([cuda_driver.selected_gpu()])[stage]]
    max_bytes = max_bytes or MAX_READ_BYTES // tensor // _VECTOR_BYTES * _VECTOR_BYTES
    try:
        with ExitStack() as cleanup:
            _together(mesh, partial(_require_nvlink, gpus[shard.tensor_rank], gpus, ranks_here))
            own = _together(mesh, lambda: cleanup.enter_context(TemporaryDirectory("-disagg")))
            folder = mesh.gather_json(own)[stage.start]
            one_shot = _together(
                mesh, partial(OneShot, nccl, folder, device, max_bytes, _limit_s(mesh))
            )
            for dtype in DTYPES:
                for size_bytes in (_VECTOR_BYTES, max_bytes):
                    _compare(mesh, one_shot, nccl, _sample(shard.rank, size_bytes, dtype, device))
            return one_shot
    except _UnusableError as error:
        if shard.rank == 0:
            log.warning("Not using the one-shot all-reduce, so small steps use NCCL: %s", error)
        return None


def _require_nvlink(own: int, gpus: list[int], ranks_here: int) -> None:
    if ranks_here % len(gpus):
        raise _UnusableError("a tensor-parallel group spans pods")
    if len(set(gpus)) < len(gpus):
        raise _UnusableError("ranks share a GPU")
    if os.environ.get("NCCL_P2P_DISABLE") == "1":
        raise _UnusableError("NCCL_P2P_DISABLE is set")
    for gpu in set(gpus) - {own}:
        if not cuda_driver.has_atomics_to(gpu):
            raise _UnusableError(f"it has no NVLink to GPU {gpu}")


def _sample(rank: int, size_bytes: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(rank)
    values = 2 * torch.rand(1, size_bytes // dtype.itemsize, generator=generator) - 1
    return values.to(device, dtype)


def _compare(mesh: Mesh, one_shot: OneShot, nccl: Any, x: Tensor) -> None:
    """Requires NCCL's sum within rounding, and the same bits on all ranks, as routing needs."""
    size, out = nccl.size(), torch.full_like(x, torch.nan)

    _together(mesh, partial(one_shot.all_reduce, x, out), launches=True)
    try:
        got = _within_limit(mesh, out.cpu)
    except TimeoutError:
        raise RankError(f"the one-shot all-reduce did not finish, {_STUCK}") from None
    wanted = x.to(torch.float32, copy=True)
    nccl.allreduce([wanted]).wait()
    error = (got.float() - wanted.cpu()).abs().max().item()
    digests = mesh.gather([zlib.crc32(got.view(torch.uint8).numpy().data)])

    def judge() -> None:
        what = f"its sum of {x.nbytes} bytes of {x.dtype}"
        if not error <= size * size * torch.finfo(x.dtype).eps:
            raise _UnusableError(f"{what} differs from NCCL's by {error:.3g}")
        if digests[mesh.shard.rank] != digests[mesh.shard.stage * size]:
            raise _UnusableError(f"{what} differs from another rank's")

    _together(mesh, judge)


class _Failure(NamedTuple):
    # The soonest is the cause, since the other ranks time out because of it.
    after_s: float
    rank: int
    reason: str


def _together(mesh: Mesh, step: Callable[[], T], *, launches: bool = False) -> T:
    """Runs this rank's step. If any rank's fails or stalls, all raise the same error."""
    start_s, own = time.monotonic(), None
    try:
        result = _within_limit(mesh, step)
    except Exception as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        own = _Failure(time.monotonic() - start_s, mesh.shard.rank, reason)
    failures = [_Failure(*each) for each in mesh.gather_json(own) if each]
    if not failures:
        return result
    first, tensor = min(failures), mesh.shard.topology.tensor
    cause = f"on rank {first.rank}, {first.reason}"
    failed_stages = {failure.rank // tensor for failure in failures}
    if launches and len(failures) < tensor * len(failed_stages):
        raise RankError(f"only some ranks launched the one-shot all-reduce ({cause}), {_STUCK}")
    raise _UnusableError(cause)


def _limit_s(mesh: Mesh) -> float:
    return max(RENDEZVOUS_LIMIT_S, mesh.stall_timeout_s / 3)


def _within_limit(mesh: Mesh, step: Callable[[], T]) -> T:
    """Abandons a step that stalls: torch waits for a peer's file descriptor with no timeout."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            cuda_driver.enter_context()
            result.set_result(step())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="one-shot-setup", daemon=True).start()
    return result.result(2 * _limit_s(mesh))
