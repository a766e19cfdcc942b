"""A new engine over the same folder gives the same tokens, whatever the model keeps in a block."""

import contextlib
from dataclasses import replace

import pytest
import torch

from disagg_api.spec.disk import Disk
from disagg_worker.core.request import Request, State
from disagg_worker.core.topology import Topology
from disagg_worker.kv_disk.staging import DeviceStaging
from disagg_worker.kv_disk.tier import DiskTier
from disagg_worker.server.disk import disk_setup, open_disk
from disagg_worker.utils.tasks import Background
from tests.speculation.workers import Ranks, Worker, jobs
from tests.speculation.zoo import PAIRS
from tests.support.models import tiny_model
from tests.support.polling import until

JOB = jobs(length=6)[0]


@contextlib.asynccontextmanager
async def with_disk(ranks, path):
    """Starts with an empty pool, and ends once all is saved."""
    disk, crashes = Disk(path=str(path), maxDelay="1m"), []
    agents = [open_disk(disk, runner, rank) for rank, runner in enumerate(ranks._runners)]
    setup = replace(disk_setup(disk, ranks.leader, agents[0], []), agents=agents)
    async with Worker(ranks) as worker:
        tier = DiskTier(
            worker.engine, ranks.leader.sizing.layout, setup, Background(crashes.append)
        )
        worker.engine._on_change = lambda: (tier.poll(), worker._changed.set())
        yield worker
        tier.poll()
        await until(lambda: crashes or not tier.saver.pending)
    assert not crashes


async def assert_comes_back(ranks, path):
    async with with_disk(ranks, path) as worker:
        first = await worker.serve(*JOB)
    async with with_disk(ranks, path) as worker:
        salted = Request(list(JOB[0]), JOB[1], salt=b"other")
        worker.engine.submit(salted, lambda _: None)
        again = await worker.serve(*JOB)
        await until(lambda: salted.state is State.ENDED)
    assert first.tokens == again.tokens == salted.tokens
    assert first.cached == salted.cached == 0
    assert again.disk_tokens == again.cached == (len(JOB[0]) - 1) // 16 * 16 >= 64


@pytest.mark.parametrize("name", [name for name in PAIRS if name != "ngram"])
async def test_with_a_drafter(name, zoo, tmp_path):
    await assert_comes_back(Ranks(*zoo[name]), tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5", {}),
        ("llama4_maverick", {"topology": Topology(2, 1, attention_data=True)}),
        ("llama", {"gpu": True}),
    ],
)
async def test_with_state_windows_ranks_or_the_gpu_s_runner(family, changes, tmp_path):
    model = tiny_model(tmp_path / "model", family, small_vocabulary=True)
    await assert_comes_back(Ranks(model, **changes), tmp_path)


def test_a_device_s_copies_are_done_when_the_call_returns():
    strict_device = pytest.importorskip("tests.gpu.strict_device")
    pool = torch.arange(4 * 32, dtype=torch.uint8)
    before, staging = (
        pool.clone().view(4, 32),
        DeviceStaging(pool, 64, strict_device.StrictDevice()),
    )
    staging.copy([96, 32], 32, to_pool=False)
    assert bytes(staging.buffer) == before[[3, 1]].numpy().tobytes()
    staging.copy([0, 64], 32, to_pool=True)
    assert torch.equal(pool.view(4, 32), before[[3, 1, 1, 3]])
