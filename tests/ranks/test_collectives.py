"""Collectives over real gloo. The GPU's class runs on it too, in the place of NCCL."""

import psutil
import pytest
import torch

from disagg_worker.core.topology import Topology
from disagg_worker.ranks.collectives import DeviceCollectives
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
def test_ranks_sum_and_join_within_a_stage_and_pass_rows_around_the_stages(
    collectives_of, tensor, pipeline
):
    def check(shard, peers):
        collectives, stage = collectives_of(shard, peers), shard.stage
        for rows in (3, 0, 1):
            parts = [part(stage * tensor + place, rows) for place in range(tensor)]
            x, joined = part(shard.rank, rows), torch.empty(rows, 5 * tensor - 2)
            collectives.join(x, joined)
            assert torch.equal(joined, torch.cat(parts, 1)[:, :-2])
            collectives.sum(x, x)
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


def test_on_the_host_every_row_is_added_in_the_order_of_the_ranks():
    parts = torch.randn(4, 64, 33, generator=torch.Generator().manual_seed(0))

    def total(shard, peers):
        out = torch.empty(64, 33)
        peers.collectives.sum(parts[shard.rank], out)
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
