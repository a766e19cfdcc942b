"""Joins each kind of runner to the engine and the hand-off, without blocking the event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeAlias

from disagg_worker.core.limits import Limits
from disagg_worker.core.plan import Chunk, Runner, with_carried
from disagg_worker.engine import RunStep
from disagg_worker.handoff.memory import HostMemory, PoolMemory
from disagg_worker.runtime.loading import LoadedRunner
from disagg_worker.service.worker import LoadedModel

if TYPE_CHECKING:
    from disagg_worker.runtime.device_runner import DeviceRunner

Tokens: TypeAlias = list[int | None]


def put_to_work(
    runner: LoadedRunner, thread: Executor, limits: Limits, transport: str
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


def host_steps(runner: Runner, thread: Executor) -> RunStep:
    """Each step runs on `thread` when the one before it has ended."""
    previous: Tokens = []

    def run(chunks: Sequence[Chunk]) -> Tokens:
        nonlocal previous
        previous = runner.run(with_carried(chunks, previous))
        return previous

    return lambda chunks, _: asyncio.wrap_future(thread.submit(run, chunks))


def device_steps(runner: "DeviceRunner", thread: Executor) -> RunStep:
    """`thread` only launches. A second one waits for the device's events, in their order."""
    loop = asyncio.get_running_loop()
    waiter = ThreadPoolExecutor(1, "device-events")

    def run_step(chunks: Sequence[Chunk], on_layers: Callable[[int], None]) -> Awaitable[Tokens]:
        def report(layers: int, wait: Callable[[], None]) -> None:
            wait()  # If this fails, so does the wait for the step's result.
            loop.call_soon_threadsafe(on_layers, layers)

        def launched_layers(layers: int, wait: Callable[[], None]) -> None:
            waiter.submit(report, layers, wait)

        def launch(chunks: Sequence[Chunk]) -> Future[Tokens]:
            return waiter.submit(runner.launch(chunks, launched_layers))

        return _result(thread.submit(launch, chunks))

    return run_step


async def _result(launched: Future[Future[Tokens]]) -> Tokens:
    return await asyncio.wrap_future(await asyncio.wrap_future(launched))
