"""Loads and runs the model on one thread, so that the event loop stays free to answer."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from disagg_api.spec import RoleName, Spec
from disagg_worker.core.chunking import CHUNKING
from disagg_worker.core.limits import Limits
from disagg_worker.core.plan import Chunk, with_carried
from disagg_worker.handoff.memory import HostMemory
from disagg_worker.runtime import loading
from disagg_worker.runtime.settings import RuntimeSettings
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

    previous: list[int | None] = []

    def run(chunks: Sequence[Chunk]) -> list[int | None]:
        nonlocal previous
        previous = runner.run(with_carried(chunks, previous))
        return previous

    def run_step(chunks: Sequence[Chunk], _: object) -> asyncio.Future[list[int | None]]:
        return loop.run_in_executor(thread, run, chunks)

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
    return LoadedModel(
        run_step=run_step,
        limits=limits,
        layout=runner.layout,
        memory=HostMemory(runner.pool_bytes),
        fingerprint=runner.fingerprint,
        device=str(runner.device),
        kernels=runner.kernels_name,
    )
