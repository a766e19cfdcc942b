"""Joins the loaded ranks into the one model that a `Worker` starts with."""

import time
from collections.abc import Sequence
from dataclasses import replace

from disagg_api.model_files.hub import commit_of
from disagg_api.model_files.tokenizer_files import pack, tokenizer_digest
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.scheduler_config import CHUNKING, SchedulerConfig
from disagg_worker.executor.executor import run_steps, run_swaps
from disagg_worker.executor.interface import ModelRunner
from disagg_worker.executor.startup import LoadedRunner
from disagg_worker.loader.kv_cache_config import KVCacheConfig
from disagg_worker.sampling.grammars import Grammars
from disagg_worker.server.followers import Member
from disagg_worker.server.pod import Pod
from disagg_worker.server.rank_loading import LoadedRank
from disagg_worker.server.worker import LoadedModel

# Beyond about this many rows a step on the CPU is bound by arithmetic, and drafts stop being free.
CHEAP_ROWS_ON_CPU = 64
SHARED_ROWS_ON_CPU = 8


def assemble(own: LoadedRank, pod: Pod, followers: Sequence[Member]) -> LoadedModel:
    runner, tier = own.runner, own.tier
    passes: ModelRunner = runner
    if own.mesh is not None:
        from disagg_worker.executor.multi_rank import LeaderRunner

        passes = group = LeaderRunner(runner, own.mesh, tier)
        tier = None if tier is None else group
    folder = runner.identity.folder
    tokenizer_files = pack(folder)
    source = pb.ModelSource(
        weights=runner.identity.weights,
        tokenizer=tokenizer_digest(folder),
        commit=commit_of(folder),
        loaded_at=time.time(),
    )
    return LoadedModel(
        source=source,
        tokenizer_files=tokenizer_files,
        run_step=run_steps(passes, own.thread, own.settings, runner.layout),
        run_swaps=None if tier is None else run_swaps(tier, own.thread),
        limits=_limits(runner, own.settings, pod),
        layout=runner.layout,
        ports=[own.port, *(member.port for member in followers)],
        transport=own.port.transport.name,
        fingerprint=runner.identity.fingerprint,
        device=runner.device,
        kernels=runner.kernels_name,
        follower_pids=[member.pid for member in followers],
        prepare=Grammars(tokenizer_files).prepare,
    )


def _limits(runner: LoadedRunner, settings: RuntimeSettings, pod: Pod) -> SchedulerConfig:
    layout, engine = runner.layout, pod.engine
    limits = SchedulerConfig(
        block_counts=tuple(runner.block_counts),
        attention_windows=layout.groups,
        dp_size=layout.topology.dp_size,
        host_blocks=KVCacheConfig(settings, layout).host_blocks,
        block_tokens=layout.block_tokens,
        vocab_size=runner.vocab_size,
        max_seq_len=runner.max_seq_len,
        max_batch_size=engine.max_batch_size,
        max_batch_tokens=engine.max_batch_tokens,
        max_transfers=engine.max_transfers,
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
    if pod.device == "cuda":
        return limits
    return replace(
        limits, cheap_rows=CHEAP_ROWS_ON_CPU, shared_rows=SHARED_ROWS_ON_CPU, replays_answers=True
    )
