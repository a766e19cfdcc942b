"""The choice and use of the one-shot all-reduce, with gloo in the place of NCCL."""

import tempfile
import threading

import pytest
import torch

from disagg_worker.core.topology import Topology
from disagg_worker.distributed import one_shot
from disagg_worker.distributed.collectives import check_collectives
from disagg_worker.utils import cuda_driver
from tests.gpu.symmetric_memory import CPU, SymmetricMemory, with_one_shot

MAX_BYTES = 4096
PAIR = Topology(tensor=2)


@pytest.fixture(autouse=True)
def _small(monkeypatch, tmp_path):
    monkeypatch.setattr(one_shot, "MAX_READ_BYTES", 2 * MAX_BYTES)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert not list(tmp_path.glob("*-disagg"))


def name_after_use(shard, peers):
    check_collectives(peers, shard, CPU, MAX_BYTES)
    return peers.collectives.all_reduce_name("bfloat16")


class Counting(SymmetricMemory):
    launches = 0

    def launch(self, group, shared, out):
        self.launches += group.rank() == 0
        super().launch(group, shared, out)


@pytest.mark.parametrize("topology", [Topology(tensor=3), Topology(tensor=2, pipeline=2)])
def test_every_stage_gets_it_and_nothing_is_logged(topology, caplog):
    names = with_one_shot(SymmetricMemory(), topology, name_after_use)
    assert names == ["nccl+one-shot"] * topology.ranks
    assert not caplog.records


def test_it_takes_the_messages_that_its_kernel_can_and_nccl_the_rest():
    memory = Counting()
    cases = [
        (torch.bfloat16, 4, 512, True),
        (torch.bfloat16, 1, 2056, False),
        (torch.float32, 1, 4, True),
        (torch.float32, 3, 5, False),
        (torch.float16, 1, 64, False),
        (torch.float32, 0, 64, False),
    ]

    def check(shard, peers):
        for dtype, rows, width, is_taken in cases:
            values = (torch.arange(rows * width + 1) % 50).to(dtype)
            # Only rank 1's is misaligned, and still both must take the same way.
            x = values[shard.rank :][: rows * width].view(rows, width)
            out, before = torch.empty_like(x), memory.launches
            peers.collectives.all_reduce(x, out)
            assert torch.equal(out.flatten(), values[:-1] + values[1:])
            assert shard.rank or memory.launches - before == is_taken
        return peers.collectives.all_reduce_name("float16")

    assert with_one_shot(memory, PAIR, check) == ["nccl"] * 2


class NoMemory(SymmetricMemory):
    def __init__(self):
        super().__init__()
        self._first = threading.Lock()

    def allocate(self, *arguments):
        if self._first.acquire(blocking=False):
            raise RuntimeError("CUDA driver error: out of memory\nand a stack")
        return super().allocate(*arguments)


class OneNeverMeets(SymmetricMemory):
    def rendezvous(self, group):
        if group.rank() == 1:
            raise RuntimeError("failed to export")
        super().rendezvous(group)


class OneWaitsForEver(SymmetricMemory):
    def rendezvous(self, group):
        if group.rank() == 1:
            raise RuntimeError("Failed to send fd")
        threading.Event().wait(10)
        raise RuntimeError("nobody hears this")


def adding(amount):
    class Wrong(SymmetricMemory):
        def launch(self, group, shared, out):
            super().launch(group, shared, out)
            if group.rank() == 1 and out.nbytes == MAX_BYTES and out.dtype == torch.float32:
                out[0, out.abs().argmin()] += amount

    return Wrong


@pytest.mark.parametrize(
    ("memory", "reason"),
    [
        (NoMemory, ", CUDA driver error: out of memory"),
        (OneNeverMeets, "on rank 1, failed to export"),
        (OneWaitsForEver, "on rank 1, Failed to send fd"),
        (
            adding(0.5),
            "on rank 1, its sum of 4096 bytes of torch.float32 differs from NCCL's by 0.5",
        ),
        (adding(torch.nan), "differs from NCCL's by nan"),
        (adding(1e-7), "differs from another rank's"),
    ],
)
def test_if_it_fails_on_one_rank_all_use_nccl_and_one_line_says_why(
    memory, reason, caplog, monkeypatch
):
    if memory in (OneNeverMeets, OneWaitsForEver):
        monkeypatch.setattr(one_shot, "RENDEZVOUS_LIMIT_S", 1.0)
    assert with_one_shot(memory(), PAIR, name_after_use) == ["nccl"] * 2
    (line,) = caplog.messages
    assert line.startswith("Not using the one-shot all-reduce")
    assert line.endswith(reason)


@pytest.mark.parametrize(
    "reason", ["spans pods", "share a GPU", "no NVLink to GPU 0", "NCCL_P2P_DISABLE is set"]
)
def test_it_is_not_tried_where_gpus_cannot_reach_each_other(reason, caplog, monkeypatch):
    class Unreachable(SymmetricMemory):
        def allocate(self, *arguments):
            raise AssertionError("it was tried")

    def gpu_of(rank):
        if "NVLink" in reason:
            cuda_driver.has_atomics_to = bool
        return 0 if "share" in reason else rank

    monkeypatch.setenv("NCCL_P2P_DISABLE", str(int("NCCL" in reason)))
    layout = {"ranks_here": 1 if "pods" in reason else 2, "gpu_of": gpu_of}
    assert with_one_shot(Unreachable(), PAIR, name_after_use, **layout) == ["nccl"] * 2
    (line,) = caplog.messages
    assert line.endswith(reason)


def test_a_kernel_that_only_some_ranks_launched_ends_all_of_them():
    class OneCannotLaunch(SymmetricMemory):
        def launch(self, group, shared, out):
            if group.rank() == 1:
                raise RuntimeError("no kernel image")

    for error in with_one_shot(OneCannotLaunch(), PAIR, name_after_use):
        assert "only some ranks launched the one-shot all-reduce (on rank 1, no" in str(error)


def test_a_kernel_that_never_finishes_ends_the_ranks(monkeypatch):
    class Spinning(SymmetricMemory):
        def launch(self, group, shared, out):
            pass

    monkeypatch.setattr(one_shot, "RENDEZVOUS_LIMIT_S", 1.0)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda _: threading.Event().wait(10))
    for error in with_one_shot(Spinning(), PAIR, name_after_use):
        assert "did not finish" in str(error)
