"""Loads a rank's model on the thread that will run it, so that the event loop stays free to answer.

It then joins the runner, the pool's port and any host tier into what a `Worker` starts with.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from disagg_api.errors import ConfigError
from disagg_api.sizes import format_bytes
from disagg_worker import cuda_driver
from disagg_worker.core.chunking import CHUNKING
from disagg_worker.core.limits import Limits
from disagg_worker.handoff.memory import HostMemory, PoolMemory
from disagg_worker.handoff.ports import LocalPort
from disagg_worker.kernels.cores import usable_cores
from disagg_worker.ranks.board import Board
from disagg_worker.ranks.group import Member
from disagg_worker.ranks.peers import Alone
from disagg_worker.ranks.pod import Pod
from disagg_worker.runtime import loading
from disagg_worker.runtime.capacity import Capacity
from disagg_worker.runtime.loading import LoadedRunner
from disagg_worker.runtime.memory import machine_memory_bytes
from disagg_worker.runtime.passes import Passes
from disagg_worker.runtime.settings import RuntimeSettings
from disagg_worker.runtime.sizing import PROCESS_BYTES
from disagg_worker.runtime.tier import HostTier, Tier, TierLayout
from disagg_worker.sampling.grammars import Grammars
from disagg_worker.service.steps import run_moves, run_steps
from disagg_worker.service.worker import LoadedModel
from disagg_worker.torch_import import import_torch
from disagg_worker.transport import open_transport
from disagg_worker.transport.interface import Transport

if TYPE_CHECKING:
    from disagg_worker.ranks.mesh import Mesh

# Beyond about this many rows a step on the CPU is bound by arithmetic, and drafts stop being free.
CHEAP_ROWS_ON_CPU = 64


@dataclass(frozen=True, slots=True)
class LoadedRank:
    settings: RuntimeSettings
    runner: LoadedRunner
    thread: Executor
    port: LocalPort
    tier: Tier | None
    # A worker's only rank has none.
    mesh: "Mesh | None"


async def prepare_rank(pod: Pod) -> Transport:
    """A missing GPU or UCX should not wait for the other pods, or the weights, to be found out."""
    if pod.device == "cuda" and (gpus := cuda_driver.gpu_count()) < len(pod.ranks):
        raise ConfigError(
            f"{pod.role}.parallel: this host has {len(pod.ranks)} ranks, and GPUs for {gpus}; "
            f"lower it, raise {pod.role}.nodes, or set engine.device to cpu"
        )
    return await open_transport(pod.engine.transport, pod.host, pod.device)


async def load_rank(
    pod: Pod, rank: int, transport: Transport, board: Board, progress: Callable[[str], None]
) -> LoadedRank:
    loop = asyncio.get_running_loop()
    thread = ThreadPoolExecutor(1, "model")

    def tell(line: str) -> None:
        loop.call_soon_threadsafe(progress, line)

    settings = RuntimeSettings.from_spec(pod.spec, pod.role, pod.memory_sharers, rank)
    runner, mesh = await loop.run_in_executor(thread, _load, pod, settings, board, tell)
    port = LocalPort(_memory_of(runner, transport), transport)
    tier = await loop.run_in_executor(thread, tier_of, runner, settings, len(pod.ranks))
    return LoadedRank(settings, runner, thread, port, tier, mesh)


def as_leader(own: LoadedRank, pod: Pod, followers: Sequence[Member]) -> LoadedModel:
    runner, tier = own.runner, own.tier
    passes: Passes = runner
    if own.mesh is not None:
        from disagg_worker.ranks.passes import GroupPasses

        passes = group = GroupPasses(runner, own.mesh, tier)
        tier = None if tier is None else group
    return LoadedModel(
        run_step=run_steps(passes, own.thread, own.settings, runner.layout),
        run_moves=None if tier is None else run_moves(tier, own.thread),
        limits=_limits(runner, own.settings, pod),
        layout=runner.layout,
        ports=[own.port, *(member.port for member in followers)],
        transport=own.port.transport.name,
        fingerprint=runner.fingerprint,
        device=runner.device,
        kernels=runner.kernels_name,
        follower_pids=[member.pid for member in followers],
        prepare=Grammars(own.settings.model, own.settings.revision).prepare,
    )


def _load(
    pod: Pod, settings: RuntimeSettings, board: Board, progress: Callable[[str], None]
) -> tuple[LoadedRunner, "Mesh | None"]:
    if pod.all_ranks == 1:
        return loading.load(settings, progress, Alone()), None
    progress("connecting to the other ranks")
    # Not above: a worker answers its probes before it has paid for importing torch.
    import_torch()
    from disagg_worker.ranks.collectives import peers_over
    from disagg_worker.ranks.mesh import Mesh

    mesh = Mesh(settings.shard, pod.host, board)
    threads = max(1, (settings.threads or usable_cores()) // len(pod.ranks))
    peers = peers_over(mesh, pod.device)
    return loading.load(replace(settings, threads=threads), progress, peers), mesh


def _memory_of(runner: LoadedRunner, transport: Transport) -> PoolMemory:
    if isinstance(runner.pool_bytes, memoryview):
        return HostMemory(runner.pool_bytes)
    # These bring in Triton, which such a runner has loaded by now.
    from disagg_worker.handoff.device_memory import DeviceMemory
    from disagg_worker.runtime.device_runner import DeviceRunner

    assert isinstance(runner, DeviceRunner)
    model = runner.model
    return DeviceMemory(
        model.device, model.kernels, runner.pool_bytes, direct=transport.name != "tcp"
    )


def tier_of(runner: LoadedRunner, settings: RuntimeSettings, ranks_here: int = 1) -> Tier | None:
    if not (host_blocks := Capacity(settings, runner.layout).host_blocks):
        return None
    layout = TierLayout(runner.layout, settings.shard.rank, runner.block_counts, host_blocks)
    # These bring in torch, and the second Triton, which such a runner has loaded by now.
    if isinstance(runner.pool_bytes, memoryview):
        from disagg_worker.runtime.pool import reserve_on_host

        memory = reserve_on_host(layout.size_bytes, "engine.kvCache.hostTokens")
        return HostTier(layout, runner.pool_bytes, memoryview(memory))
    from disagg_worker.runtime.device_runner import DeviceRunner
    from disagg_worker.runtime.device_tier import DeviceTier

    assert isinstance(runner, DeviceRunner)
    share_bytes = machine_memory_bytes() // ranks_here
    if layout.size_bytes + PROCESS_BYTES > share_bytes:
        raise ConfigError(
            f"engine.kvCache.hostTokens: the tier takes {format_bytes(layout.size_bytes)}, and "
            f"each rank has {format_bytes(share_bytes)} of host memory for it and for itself; "
            "lower it, or give the worker more memory"
        )
    return DeviceTier(layout, runner.pool_bytes, runner.model.device, runner.model.stream)


def _limits(runner: LoadedRunner, settings: RuntimeSettings, pod: Pod) -> Limits:
    layout, engine = runner.layout, pod.engine
    limits = Limits(
        block_counts=tuple(runner.block_counts),
        retentions=layout.groups,
        owners=layout.topology.owners,
        host_blocks=Capacity(settings, layout).host_blocks,
        block_tokens=layout.block_tokens,
        vocab_size=runner.vocab_size,
        max_seq_len=runner.max_seq_len,
        max_batch_size=engine.max_batch_size,
        max_batch_tokens=engine.max_batch_tokens,
        max_outputs=runner.max_outputs,
        draft_tokens=engine.speculation.most_drafts,
        looks_ahead=engine.speculation.looks_ahead,
        batch_gate=engine.batch_gate if pod.role == "decode" else None,
        prefix_reuse=engine.kv_cache.prefix_reuse,
        reserve=engine.admission == "reserve",
        chunking=CHUNKING[engine.chunking],
        overlap=engine.overlap,
        step_target_s=engine.stall_timeout_s / 4,
    )
    return replace(limits, cheap_rows=CHEAP_ROWS_ON_CPU) if pod.device == "cpu" else limits
