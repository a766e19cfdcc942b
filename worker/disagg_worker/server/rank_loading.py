"""Loads a rank's model on the thread that will run it, so that the event loop can still answer."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from disagg_api.errors import ConfigError
from disagg_worker.config import RuntimeSettings
from disagg_worker.distributed.interface import Alone
from disagg_worker.distributed.store import Store
from disagg_worker.executor import startup
from disagg_worker.executor.offload import Offloader
from disagg_worker.executor.startup import ModelRunner, load_offloader
from disagg_worker.kv_transfer.agent import HostMemory, LocalAgent, PoolMemory
from disagg_worker.kv_transfer.transport import open_transport
from disagg_worker.kv_transfer.transport.interface import Transport
from disagg_worker.server.pod import Pod
from disagg_worker.utils import cuda_driver
from disagg_worker.utils.process_setup import import_torch
from disagg_worker.utils.resources import usable_cores

if TYPE_CHECKING:
    from disagg_worker.distributed.mesh import Mesh

# The store key of the hub commit that all ranks load. An empty value means the spec's revision.
COMMIT_KEY = "commit"


@dataclass(frozen=True, slots=True)
class LoadedRank:
    settings: RuntimeSettings
    runner: ModelRunner
    thread: ThreadPoolExecutor
    agent: LocalAgent
    offloader: Offloader | None
    # A worker's only rank has none.
    mesh: "Mesh | None"


async def prepare_rank(pod: Pod) -> Transport:
    """Checks the GPUs and opens the transport, to fail before waiting for other pods or weights."""
    if pod.device == "cuda" and (gpus := cuda_driver.gpu_count()) < len(pod.ranks):
        raise ConfigError(
            f"{pod.role}.parallel: this host has {len(pod.ranks)} ranks, and GPUs for {gpus}; "
            f"lower it, raise {pod.role}.nodes, or set engine.device to cpu"
        )
    return await open_transport(pod.engine.transport, pod.host, pod.device)


async def load_rank(
    pod: Pod, rank: int, transport: Transport, store: Store, progress: Callable[[str], None]
) -> LoadedRank:
    loop = asyncio.get_running_loop()
    thread = ThreadPoolExecutor(1, "model")

    def tell(line: str) -> None:
        loop.call_soon_threadsafe(progress, line)

    settings = RuntimeSettings.from_spec(pod.spec, pod.role, pod.memory_sharers, rank)
    runner, mesh = await loop.run_in_executor(thread, _load, pod, settings, store, tell)
    agent = LocalAgent(_memory_of(runner, transport), transport)
    offloader = await loop.run_in_executor(thread, load_offloader, runner, settings, len(pod.ranks))
    return LoadedRank(settings, runner, thread, agent, offloader, mesh)


def _load(
    pod: Pod, settings: RuntimeSettings, store: Store, progress: Callable[[str], None]
) -> tuple[ModelRunner, "Mesh | None"]:
    settings = replace(settings, revision=store.read(COMMIT_KEY).decode() or settings.revision)
    if pod.all_ranks == 1:
        return startup.load(settings, progress, Alone()), None
    progress("connecting to the other ranks")
    # Not above: a worker answers its probes before it has paid for importing torch.
    import_torch()
    from disagg_worker.distributed.collectives import peers_over
    from disagg_worker.distributed.mesh import Mesh

    mesh = Mesh(settings.shard, pod.host, store)
    threads = max(1, (settings.threads or usable_cores()) // len(pod.ranks))
    peers = peers_over(mesh, pod.device)
    return startup.load(replace(settings, threads=threads), progress, peers), mesh


def _memory_of(runner: ModelRunner, transport: Transport) -> PoolMemory:
    if isinstance(runner.pool_bytes, memoryview):
        return HostMemory(runner.pool_bytes)
    # These bring in Triton, which such a runner has loaded by now.
    from disagg_worker.executor.gpu_runner import GPUModelRunner
    from disagg_worker.kv_transfer.staging import DeviceMemory

    assert isinstance(runner, GPUModelRunner)
    direct = runner.pool_bytes.is_cuda and transport.name != "tcp"
    return DeviceMemory(runner.device, runner.pool_bytes, direct=direct)
