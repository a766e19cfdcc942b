"""The host tier behind a device's pool."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from disagg_worker.engine.engine import Engine
from disagg_worker.executor import offload
from disagg_worker.executor.executor import Executor
from disagg_worker.executor.offload import OffloadLayout
from disagg_worker.scheduler.scheduler import Scheduler
from tests.gpu.harness import (
    DEVICE,
    SEEDED,
    continuation,
    generate,
    prompt,
    runner_for,
    scheduler_config_for,
)

HOST_BLOCKS = 16


@pytest.mark.skipif(DEVICE == "cpu", reason="slow when interpreted, and checked without a model")
def test_blocks_come_back_from_the_host_tier_unchanged(model, reference, monkeypatch):
    """The pool holds one prompt at a time, so each evicts the one before it."""
    monkeypatch.setattr(offload, "SLAB_BYTES", 3072)  # Blocks straddle the slabs.
    blocks, count, turns = 4, 12, 12
    runner = runner_for(model, kv_max_tokens=16 * blocks, graph_sizes=(2,))
    layout = OffloadLayout(runner.sizing.layout, 0, runner.sizing.block_counts, HOST_BLOCKS)
    tier = offload.GPUOffloader(layout, runner.pool_bytes, runner.device, runner.stream)
    prompts = [prompt(16 * blocks - 15, seed=turn % 2) for turn in range(turns)]
    scheduler = Scheduler(scheduler_config_for(runner, overlap=True, host_blocks=HOST_BLOCKS))

    async def serve():
        executor = Executor(runner, runner.settings, ThreadPoolExecutor(1), offloader=tier)
        engine = Engine(scheduler, executor.run_step, lambda: None, run_swaps=executor.run_swaps)
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(engine.run())
            answers = await asyncio.gather(
                *(generate(engine.submit, each, count, sampling=SEEDED) for each in prompts)
            )
            running.cancel()
        return answers

    expected = [continuation(reference, each, count, SEEDED) for each in prompts[:2]]
    assert asyncio.run(serve()) == [expected[turn % 2] for turn in range(turns)]
    assert scheduler.swaps.restored_blocks >= turns - 2
    assert scheduler.totals.reused_tokens == (turns - 2) * 16 * (blocks - 1)
