"""Collectives over real gloo. The GPU's class runs on it too, in the place of NCCL."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

from disagg_api.errors import ConfigError
from disagg_worker.core.topology import Topology
from disagg_worker.distributed.collectives import DeviceCollectives, check_collectives
from tests.support.ports import listening
from tests.support.ranks import on_ranks


def on_host(shard, peers):
    return peers.collectives


def as_on_a_device(shard, peers):
    return DeviceCollectives(shard, peers.mesh.gloo_group, torch.device("cpu"))


def part(rank, rows, width=5):
    return torch.arange(rows * width, dtype=torch.float32).view(rows, width) + 100 * rank


@pytest.mark.parametrize("collectives_of", [on_host, as_on_a_device])
@pytest.mark.parametrize(("tensor", "pipeline"), [(3, 1), (2, 2), (1, 3)])
def test_ranks_all_reduce_and_all_gather_within_a_stage_and_send_tokens_around_the_stages(
    collectives_of, tensor, pipeline
):
    def check(shard, peers):
        collectives, stage = collectives_of(shard, peers), shard.stage
        for rows in (3, 0, 1):
            parts = [part(stage * tensor + place, rows) for place in range(tensor)]
            x, joined = part(shard.rank, rows), torch.empty(rows, 5 * tensor - 2)
            collectives.all_gather(x, joined)
            assert torch.equal(joined, torch.cat(parts, 1)[:, :-2])
            collectives.all_reduce(x, x)
            assert torch.equal(x, sum(parts))
            if pipeline > 1:
                if stage:
                    collectives.receive(x, stage - 1)
                collectives.send(part(shard.rank, rows), (stage + 1) % pipeline)
                if not stage:
                    collectives.receive(x, pipeline - 1)
                assert torch.equal(x, part((shard.rank - tensor) % (tensor * pipeline), rows))
        return collectives

    on_ranks(Topology(tensor=tensor, pipeline=pipeline), check)


def test_on_the_host_every_token_is_summed_in_the_order_of_the_ranks():
    parts = torch.randn(4, 64, 33, generator=torch.Generator().manual_seed(0))

    def total(shard, peers):
        out = torch.empty(64, 33)
        peers.collectives.all_reduce(parts[shard.rank], out)
        return out

    assert not torch.equal(sum(parts), sum(reversed(parts)))
    assert all(torch.equal(out, sum(parts)) for out in on_ranks(Topology(tensor=4), total))


def test_ranks_gather_numbers_of_any_size_and_listen_only_on_their_own_address():
    def gather(shard, peers):
        assert peers.gather([shard.rank << 200] * shard.rank) == [[], [1 << 200]]
        assert peers.gather([-shard.rank]) == [[0], [-1]]
        return {address.ip for address in listening(psutil.Process()) - before}

    before = listening(psutil.Process())
    assert on_ranks(Topology(pipeline=2), gather) == [{"127.0.0.1"}] * 2


class Faulty:
    """Spoils one operation's result on rank 1, for large messages only, as NVLS would."""

    def __init__(self, peers, rank, operation):
        self.gather, self.collectives = peers.gather, self
        self._real, self._spoils = peers.collectives, operation if rank == 1 else None

    def __getattr__(self, operation):
        def run(*arguments):
            getattr(self._real, operation)(*arguments)
            out = arguments[0] if operation in ("receive", "broadcast") else arguments[1]
            if operation == self._spoils and out.numel() > 4096:
                out.copy_(out.roll(out.numel() // 2))

        return run


@pytest.mark.parametrize(
    ("operation", "words"),
    [
        ("all_gather", "all-gather"),
        ("all_reduce", "all-reduce"),
        ("receive", "send and receive"),
        ("broadcast", "broadcast"),
        ("", None),
    ],
)
def test_every_rank_refuses_to_start_if_one_gets_a_wrong_result(operation, words):
    def check(shard, peers):
        try:
            check_collectives(Faulty(peers, shard.rank, operation), shard, "cpu", 5000)
        except ConfigError as error:
            return str(error).partition(" gave rank 1 a wrong result")[0]

    assert on_ranks(Topology(tensor=2, pipeline=2), check) == [words and f"parallel: {words}"] * 4


@pytest.mark.parametrize(
    ("visible", "gpus"),
    [("10,11,8,9,3", ["8", "9", "10", "11"]), ("GPU-b,GPU-a", ["GPU-b", "GPU-a"])],
)
def test_ranks_take_their_gpus_in_ascending_order_and_number_them_alike(visible, gpus):
    program = f"""
import os
from disagg_worker.server import fork as processes
from disagg_worker.utils.cuda_driver import selected_gpu
rank, children = processes.fork_ranks(range({len(gpus)}), "cuda")
os.write(1, f"{{rank}}:{{selected_gpu()}}:{{os.environ['CUDA_VISIBLE_DEVICES']}} ".encode())
for pid in children.values():
    os.waitpid(pid, 0)
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": visible}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert sorted(printed.split()) == [f"{n}:{n}:{','.join(gpus)}" for n in range(len(gpus))]
