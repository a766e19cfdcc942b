"""Loads and runs the model on one thread, so that the event loop stays free to answer."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TYPE_CHECKING

from disagg_worker.core.chunking import CHUNKING
from disagg_worker.core.limits import Limits
from disagg_worker.handoff.memory import HostMemory, PoolMemory
from disagg_worker.runtime import loading
from disagg_worker.runtime.settings import RuntimeSettings
from disagg_worker.service.steps import device_steps, host_steps
from disagg_worker.service.worker import LoadedModel

if TYPE_CHECKING:
    from disagg_api.spec import RoleName, Spec


async def load_model(
    spec: "Spec", role: "RoleName", neighbours: int, progress: Callable[[str], None]
) -> LoadedModel:
    loop = asyncio.get_running_loop()
    thread = ThreadPoolExecutor(1, "model")

    def tell(line: str) -> None:
        loop.call_soon_threadsafe(progress, line)

    settings = RuntimeSettings.from_spec(spec, role, neighbours)
    runner = await loop.run_in_executor(thread, loading.load, settings, tell)
    engine = spec.engine_for(role)
    limits = Limits(
        block_count=runner.block_count,
        block_tokens=runner.layout.block_tokens,
        vocab_size=runner.vocab_size,
        max_seq_len=runner.max_seq_len,
        max_batch_size=engine.max_batch_size,
        max_batch_tokens=engine.max_batch_tokens,
        prefix_reuse=engine.kv_cache.prefix_reuse,
        reserve=engine.admission == "reserve",
        chunking=CHUNKING[engine.chunking],
        overlap=engine.overlap,
    )
    return put_to_work(runner, thread, limits, engine.transport)


def put_to_work(
    runner: loading.LoadedRunner, thread: Executor, limits: Limits, transport: str
) -> LoadedModel:
    # These bring in torch and Triton, which the runner has loaded by now if it needs them.
    from disagg_worker.runtime.runner import ModelRunner

    memory: PoolMemory
    if isinstance(runner, ModelRunner):
        run_step, memory = host_steps(runner, thread), HostMemory(runner.pool_bytes)
    else:
        from disagg_worker.handoff.device_memory import DeviceMemory

        run_step, model = device_steps(runner, thread), runner.model
        memory = DeviceMemory(
            model.device, model.kernels, runner.pool_bytes, direct=transport == "ucx"
        )
    return LoadedModel(
        run_step=run_step,
        limits=limits,
        layout=runner.layout,
        memory=memory,
        fingerprint=runner.fingerprint,
        device=runner.device,
        kernels=runner.kernels_name,
    )
