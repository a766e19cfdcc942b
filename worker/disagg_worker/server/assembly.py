"""Joins the loaded ranks into the one model that a `Worker` starts with."""

import time
from collections.abc import Sequence
from dataclasses import replace

from disagg_api.model_files.hub import commit_of
from disagg_api.model_files.tokenizer_files import pack, tokenizer_digest
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.scheduler_config import CHUNKING, SchedulerConfig
from disagg_worker.executor.executor import Executor
from disagg_worker.executor.startup import ModelRunner
from disagg_worker.loader.kv_cache_config import KVCacheConfig
from disagg_worker.sampling.grammars import Grammars
from disagg_worker.server.pod import Pod
from disagg_worker.server.rank_group import Follower
from disagg_worker.server.rank_loading import LoadedRank
from disagg_worker.server.worker import LoadedModel

# Beyond about this many tokens a CPU step is compute-bound, and drafts stop being free.
CPU_MAX_SPEC_TOKENS = 64
CPU_INTERACTIVE_TOKENS = 8


def assemble(own: LoadedRank, pod: Pod, followers: Sequence[Follower]) -> LoadedModel:
    runner, others = own.runner, None
    if own.mesh is not None:
        from disagg_worker.executor.multi_rank import Followers  # It brings in torch.

        others = Followers(own.mesh)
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
    return LoadedModel(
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
        operations=ops.kernel_names(),
        follower_pids=[follower.pid for follower in followers],
        prepare=Grammars(tokenizer_files).prepare,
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
        max_batch_tokens=engine.max_batch_tokens,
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
    )
    if pod.device == "cuda":
        return config
    return replace(
        config,
        max_spec_tokens=CPU_MAX_SPEC_TOKENS,
        interactive_tokens=CPU_INTERACTIVE_TOKENS,
        replays_answers=True,
    )
