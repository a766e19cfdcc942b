"""A CPU kernel for torch's one-shot all-reduce, which otherwise needs GPUs that NVLink joins.

It is registered with torch's own dispatcher, so calls must fit the real schema. It demands what the
CUDA kernel's source does, and meets the other ranks as that does: through the named group's store.
"""

import contextlib
import threading
import types
from unittest.mock import patch

import torch
from torch._C._distributed_c10d import _resolve_process_group, _SymmetricMemory
from torch.distributed import _symmetric_memory

from disagg_worker.distributed.collectives import DeviceCollectives, MeshPeers
from disagg_worker.distributed.interface import RankError
from disagg_worker.distributed.one_shot import choose_one_shot
from disagg_worker.utils import cuda_driver
from tests.support.ranks import on_ranks

CPU = torch.device("cpu")


class SymmetricMemory:
    """Tests override `allocate` and `launch` to plant faults."""

    def __init__(self):
        self._allocations, self._met = set(), set()

    @contextlib.contextmanager
    def installed(self):
        allocator = types.SimpleNamespace(empty_strided_p2p=self.allocate)
        with (
            torch.library._scoped_library("symm_mem", "IMPL") as library,
            patch.object(_symmetric_memory, "_SymmetricMemory", allocator),
            patch.multiple(cuda_driver, enter_context=lambda: None, has_atomics_to=lambda _: True),
        ):
            library.impl("one_shot_all_reduce_copy_out", self._call, "CPU")
            yield self

    def allocate(self, *arguments):
        # Arguments that do not fit would be a TypeError.
        with contextlib.suppress(RuntimeError):
            _SymmetricMemory.empty_strided_p2p(*arguments)
        size, stride, dtype, device = arguments
        memory = torch.empty_strided(size, stride, dtype=dtype, device=device)
        self._allocations.add(memory.data_ptr())
        return memory

    def rendezvous(self, group):
        store = group.get_group_store()
        store.set(f"request/{group.rank()}", "here")
        store.multi_get([f"request/{rank}" for rank in range(group.size())])
        if store.add("members", 1) == group.size():
            store.set("last member", "1")
        store.wait(["last member"])

    def launch(self, group, shared, out):
        parts = [torch.empty_like(shared) for _ in range(group.size())]
        group._get_backend(shared.device).allgather([parts], [shared]).wait()
        out.copy_(sum(parts))

    def _call(self, shared, x, reduce_op, group_name, out):
        group = _resolve_process_group(group_name)
        assert (group.group_name, reduce_op) == (group_name, "sum")
        assert all(each.is_contiguous() for each in (shared, x, out))
        assert shared.shape == out.shape
        assert x.numel() <= shared.numel()
        assert shared.untyped_storage().data_ptr() in self._allocations
        if group_name not in self._met:
            self.rendezvous(group)
            self._met.add(group_name)
        assert _alignment(shared) == _alignment(x) >= 4
        assert shared.dtype == x.dtype == out.dtype in (torch.bfloat16, torch.float32)
        self.launch(group, shared.copy_(x), out)
        return out


def _alignment(x):
    both = x.storage_offset() * x.element_size() | x.nbytes | 16
    return both & -both


def with_one_shot(memory, topology, function, *, ranks_here=None, gpu_of=lambda rank: rank):
    """Gives each rank's `function(shard, peers)`, or its RankError."""
    thread = threading.local()

    def run(shard, peers):
        thread.gpu, mesh = gpu_of(shard.rank), peers.mesh
        collectives = DeviceCollectives(shard, mesh.gloo_group, CPU)
        try:
            collectives.one_shot = choose_one_shot(
                mesh, collectives.tp_group, CPU, ranks_here or topology.ranks
            )
        except RankError as error:
            return error
        result = function(shard, MeshPeers(collectives, mesh))
        mesh.gather([])  # No group may close while another rank uses it.
        return result

    with memory.installed(), patch.object(cuda_driver, "selected_gpu", lambda: thread.gpu):
        return on_ranks(topology, run)
