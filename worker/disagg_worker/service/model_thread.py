"""Loads and runs the model on one thread, so that the event loop stays free to answer."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from disagg_api.spec import RoleName, Spec
from disagg_worker.core.chunking import CHUNKING
from disagg_worker.core.limits import Limits
from disagg_worker.runtime import loading
from disagg_worker.runtime.settings import RuntimeSettings
from disagg_worker.service.steps import put_to_work
from disagg_worker.service.worker import LoadedModel


async def load_model(
    spec: Spec, role: RoleName, neighbours: int, progress: Callable[[str], None]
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
        step_target_s=engine.stall_timeout_s / 4,
    )
    return put_to_work(runner, thread, limits, engine.transport)
