"""Loads each rank on the thread that will run it, and assembles the worker's `LoadedModel`."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from disagg_api.errors import ConfigError
from disagg_api.model_files.cache import commit_of
from disagg_api.model_files.tokenizer_files import pack, tokenizer_digest
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.scheduler_config import CHUNKING, SchedulerConfig
from disagg_worker.distributed.interface import SingleRank, Store
from disagg_worker.engine.adapters import AdapterAgent
from disagg_worker.executor import startup
from disagg_worker.executor.executor import Executor
from disagg_worker.executor.offload import Offloader
from disagg_worker.executor.startup import ModelRunner, load_offloader
from disagg_worker.kv_disk.agent import DiskAgent
from disagg_worker.kv_transfer.agent import HostMemory, LocalAgent, PoolMemory
from disagg_worker.kv_transfer.transport import open_transport
from disagg_worker.kv_transfer.transport.interface import Transport
from disagg_worker.loader.memory_budget import KVCacheConfig
from disagg_worker.sampling.grammars import Grammars
from disagg_worker.server.adapters import local_agent, remote_agent
from disagg_worker.server.disk import check_disk_path, disk_setup, open_disk
from disagg_worker.server.model_finder import ModelFinder
from disagg_worker.server.pod import Pod
from disagg_worker.server.rank_group import Follower
from disagg_worker.server.worker import LoadedModel
from disagg_worker.utils import cuda_driver
from disagg_worker.utils.device_failures import device_failures
from disagg_worker.utils.process_setup import import_torch
from disagg_worker.utils.resources import usable_cores
from disagg_worker.weight_transfer.sender import Offer

if TYPE_CHECKING:
    from disagg_worker.distributed.collectives import MeshPeers


@dataclass(frozen=True, slots=True)
class LoadedRank:
    settings: RuntimeSettings
    runner: ModelRunner
    thread: ThreadPoolExecutor
    agent: LocalAgent
    offloader: Offloader | None
    # A worker's only rank has none.
    peers: "MeshPeers | None"
    disk: DiskAgent | None
    adapters: AdapterAgent | None
    # The downloaded files, which rank 0 gives to starting workers.
    offers: Sequence[Offer]


async def prepare_rank(pod: Pod) -> Transport:
    """Checks the disk and GPUs, and opens the transport, before any wait for pods or weights."""
    await check_disk_path(pod.engine.kv_cache.disk)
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
    enter_gpu = cuda_driver.enter_context if pod.device == "cuda" else None
    thread = ThreadPoolExecutor(1, "model", initializer=enter_gpu)

    def tell(line: str) -> None:
        loop.call_soon_threadsafe(progress, line)

    settings = RuntimeSettings.from_spec(pod.spec, pod.role, pod.memory_sharers, rank)
    finder = ModelFinder(pod, rank, transport, store, tell)
    runner, peers = await loop.run_in_executor(thread, _load, pod, settings, store, finder, tell)
    agent = LocalAgent(_memory_of(runner, transport), transport)
    offloader = await loop.run_in_executor(thread, load_offloader, runner, settings, len(pod.ranks))
    disk = await loop.run_in_executor(thread, open_disk, pod.engine.kv_cache.disk, runner, rank)
    adapters = local_agent(runner)
    return LoadedRank(
        settings, runner, thread, agent, offloader, peers, disk, adapters, finder.offers
    )


def _load(
    pod: Pod,
    settings: RuntimeSettings,
    store: Store,
    finder: ModelFinder,
    progress: Callable[[str], None],
) -> tuple[ModelRunner, "MeshPeers | None"]:
    if pod.all_ranks == 1:
        return startup.load(settings, progress, SingleRank(), finder.find), None
    progress("connecting to the other ranks")
    # Not above: a worker answers its probes before it has paid for importing torch.
    import_torch()
    from disagg_worker.distributed.collectives import peers_over
    from disagg_worker.distributed.mesh import Mesh

    mesh = Mesh(settings.shard, pod.host, store, pod.engine.stall_timeout_s)
    threads = max(1, (settings.threads or usable_cores()) // len(pod.ranks))
    with device_failures():
        peers = peers_over(mesh, pod.device, len(pod.ranks))
    return startup.load(replace(settings, threads=threads), progress, peers, finder.find), peers


def _memory_of(runner: ModelRunner, transport: Transport) -> PoolMemory:
    if isinstance(runner.pool_bytes, memoryview):
        return HostMemory(runner.pool_bytes)
    # Imported late, since they load Triton.
    from disagg_worker.executor.gpu_runner import GPUModelRunner
    from disagg_worker.kv_transfer.staging import DeviceMemory

    assert isinstance(runner, GPUModelRunner)
    direct = runner.pool_bytes.is_cuda and transport.name != "tcp"
    return DeviceMemory(runner.device, runner.pool_bytes, direct=direct)


# Beyond about this many tokens a CPU step is compute-bound, and drafts stop being free.
CPU_MAX_SPEC_TOKENS = 64
CPU_INTERACTIVE_TOKENS = 8


def assemble(own: LoadedRank, pod: Pod, followers: Sequence[Follower]) -> LoadedModel:
    runner, others = own.runner, None
    operations = runner.model.ops.kernel_names()
    if own.peers is not None:
        from disagg_worker.executor.multi_rank import Followers  # It brings in torch.

        others = Followers(own.peers.mesh)
        if own.settings.shard.topology.tensor > 1:
            operations["all_reduce"] = own.peers.collectives.all_reduce_name(runner.sizing.dtype)
    executor = Executor(runner, own.settings, own.thread, others, own.offloader)
    identity, ops = runner.model.identity, runner.model.ops
    folder = identity.folder
    tokenizer_files = pack(folder)
    source = pb.ModelSource(
        weights=identity.weights,
        tokenizer=tokenizer_digest(folder),
        commit=commit_of(folder),
        loaded_at=time.time(),
    )
    remote = [remote_agent(follower.agent) for follower in followers]
    return LoadedModel(
        adapter_agents=[own.adapters, *remote] if own.adapters else (),
        source=source,
        tokenizer_files=tokenizer_files,
        run_step=executor.run_step,
        run_swaps=executor.run_swaps,
        config=_scheduler_config(runner, own.settings, pod),
        layout=runner.sizing.layout,
        agents=[own.agent, *(follower.agent for follower in followers)],
        transport=own.agent.transport.name,
        fingerprint=identity.fingerprint,
        device=str(ops.device),
        kernels=ops.backend.name,
        operations=operations,
        follower_pids=[follower.pid for follower in followers],
        prepare=Grammars(tokenizer_files).prepare,
        takes_both_roles=pod.spec.takes_both_roles(pod.role),
        disk=disk_setup(pod.engine.kv_cache.disk, runner, own.disk, [f.agent for f in followers]),
    )


def _scheduler_config(runner: ModelRunner, settings: RuntimeSettings, pod: Pod) -> SchedulerConfig:
    layout, engine = runner.sizing.layout, pod.engine
    config = SchedulerConfig(
        block_counts=tuple(runner.sizing.block_counts),
        attention_windows=layout.groups,
        dp_size=layout.topology.dp_size,
        host_blocks=KVCacheConfig(settings, layout).host_blocks,
        block_tokens=layout.block_tokens,
        vocab_size=runner.sizing.architecture.vocab_size,
        max_seq_len=runner.sizing.max_seq_len,
        max_batch_size=engine.max_batch_size,
        max_batch_tokens=settings.max_batch_tokens,
        max_transfers=engine.max_transfers,
        max_outputs=runner.sizing.max_outputs,
        draft_tokens=engine.speculation.most_drafts,
        drafts_on_host=engine.speculation.method == "ngram",
        looks_ahead=engine.speculation.looks_ahead,
        batch_gate=engine.batch_gate if pod.role == "decode" else None,
        prefix_reuse=engine.kv_cache.prefix_reuse,
        reserve=engine.admission == "reserve",
        chunking=CHUNKING[engine.chunking],
        overlap=engine.overlap,
        step_target_s=engine.stall_timeout_s / 4,
        time_between_tokens_s=engine.time_between_tokens_s,
        roles_round_alike=pod.spec.roles_round_alike,
        adapter_slots=settings.lora.slots if settings.lora else 0,
    )
    if pod.device == "cuda":
        return config
    return replace(
        config,
        max_spec_tokens=CPU_MAX_SPEC_TOKENS,
        interactive_tokens=CPU_INTERACTIVE_TOKENS,
        replays_answers=True,
    )
