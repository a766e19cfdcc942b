"""Sizes, loads and warms up a model runner. Cheap checks come first, so that they fail fast.

Every rank of a worker loads at once, and they come to the same sizes and the same refusals.
"""

import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from disagg_api.errors import ConfigError
from disagg_api.model_files import Progress, fetch, fetch_drafter
from disagg_api.sizes import format_bytes
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.sequence import ForwardMode, SamplingContext, SamplingParams, ScheduledSeq
from disagg_worker.distributed.interface import Peers
from disagg_worker.executor.offload import CPUOffloader, GPUOffloader, Offloader, OffloadLayout
from disagg_worker.loader.audit import audit
from disagg_worker.loader.memory_budget import KVCacheConfig
from disagg_worker.loader.model_config import ModelConfig, check_tokenizers
from disagg_worker.loader.sizing import (
    CUDA_CONTEXT_BYTES,
    PROCESS_BYTES,
    Sizing,
    estimate,
    gpu_overhead_bytes,
)
from disagg_worker.utils import cuda_driver
from disagg_worker.utils.device_failures import device_failures
from disagg_worker.utils.process_setup import import_torch
from disagg_worker.utils.resources import machine_memory_bytes, memory_bytes_of

if TYPE_CHECKING:
    from disagg_worker.executor.cpu_runner import CPUModelRunner
    from disagg_worker.executor.gpu_runner import GPUModelRunner

logger = logging.getLogger(__name__)

ModelRunner: TypeAlias = "CPUModelRunner | GPUModelRunner"

# More than this is probably not the CUDA context, NCCL and UCX alone.
_USUAL_OVERHEAD_BYTES = 6 << 30


def load(
    settings: RuntimeSettings,
    progress: Progress,
    peers: Peers,
    find: Callable[..., list[Path]] | None = None,
) -> ModelRunner:
    """`find(weights=...)` gives the folders of the model and its drafter."""
    find = find or partial(_find, settings, progress)
    share_bytes = memory_bytes_of(settings.device) // settings.neighbours
    memory_bytes = min(share for (share,) in peers.gather([share_bytes])) * settings.neighbours
    if settings.kernels == "triton":
        _prepare_triton(interpreted=settings.interpreted)
    progress("finding the model's files")
    # A GPU's peak is not known yet. Until it is measured, sizes are the most that they could be.
    least = (0, CUDA_CONTEXT_BYTES) if settings.device == "cuda" else (None, None)
    # A model that cannot run is refused before its weights are downloaded.
    folders = find(weights=False)
    model_config = ModelConfig.read(settings.speculation, *folders)
    sizing = estimate(settings, model_config, memory_bytes, *least)
    if len(folders) > 1:
        check_tokenizers(settings.speculation, *folders)
    folders = find(weights=True)
    model_config = ModelConfig.read(settings.speculation, *folders).with_tensors()
    audits = audit(model_config, sizing.kv_dtype)
    sizing = estimate(settings, model_config, memory_bytes, *least)

    def resize(peak_bytes: int) -> Sizing:
        overhead = gpu_overhead_bytes(settings.shard.topology, _measure_overhead(settings))
        own = [max(1, peak_bytes - sizing.weight_bytes), overhead]
        step_bytes, overhead_bytes = map(max, zip(*peers.gather(own), strict=True))
        return estimate(settings, model_config, memory_bytes, step_bytes, overhead_bytes)

    progress("loading torch")
    import_torch()
    from disagg_worker.loader.load_model import load_model

    load_with = partial(load_model, settings, sizing, audits, peers, progress)
    runner: ModelRunner
    if settings.kernels == "triton":
        from disagg_worker.executor.gpu_startup import load_on_gpu

        runner = load_on_gpu(settings, sizing, load_with, resize, progress)
    else:
        from disagg_worker.executor.cpu_runner import CPUModelRunner
        from disagg_worker.ops.selection import select_backend
        from disagg_worker.ops.table import Ops

        with device_failures():
            model = load_with(Ops(select_backend(settings.kernels, settings.threads)))
            runner = CPUModelRunner(settings, sizing, model)
    progress("warming up")
    _warm_up(runner, settings)
    if settings.shard.rank == 0:
        notes = (note for each in audits for note in each.notes)
        _log(runner.sizing, notes, runner.model.ops.backend.name)
    return runner


def _measure_overhead(settings: RuntimeSettings) -> int | None:
    """Returns the GPU memory in use outside torch's allocator, after the trial step has made NCCL
    allocate its buffers. On a shared GPU that would include the neighbours' own shares."""
    import torch

    if settings.neighbours > 1:
        return None
    try:
        overhead_bytes = cuda_driver.used_memory_bytes() - torch.cuda.memory_reserved()
    except OSError:
        return None
    if overhead_bytes > _USUAL_OVERHEAD_BYTES:
        logger.warning(
            "%s of the GPU's memory is in use outside torch's allocator, and the KV pool is "
            "smaller for it; look for other programs with nvidia-smi",
            format_bytes(overhead_bytes),
        )
    return overhead_bytes


def _find(settings: RuntimeSettings, progress: Progress, *, weights: bool) -> list[Path]:
    folders = [fetch(settings.model, settings.revision, weights=weights, progress=progress)]
    if name := settings.speculation.model:
        revision = settings.speculation.revision
        folders.append(fetch_drafter(name, revision, weights=weights, progress=progress))
    return folders


def _prepare_triton(*, interpreted: bool) -> None:
    """Selects Triton's interpreter or compiler, which must happen before it is imported."""
    if importlib.util.find_spec("triton") is None:
        raise ConfigError(
            "engine.kernels: the triton kernels need Triton, which is not installed; install a "
            "CUDA build of torch, which brings it, or run the cpu kernels on engine.device cpu"
        )
    if "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = str(int(interpreted))


def _log(sizing: Sizing, notes: Iterable[str], kernels_name: str) -> None:
    for note in (*sizing.notes, *notes):
        logger.warning("%s", note)
    logger.info(
        "Loaded %s of %s weights on the %s kernels; the KV pool holds %d tokens in %s%s",
        format_bytes(sizing.weight_bytes),
        sizing.precision,
        kernels_name,
        sizing.pool_tokens,
        format_bytes(sizing.pool_bytes),
        " (sizes are this rank's)" if sizing.layout.topology.ranks > 1 else "",
    )


def _warm_up(runner: ModelRunner, settings: RuntimeSettings) -> None:
    """Runs every layer of the model and its drafter. No request has the first blocks yet."""
    from disagg_worker.executor.cpu_runner import CPUModelRunner

    sizing = runner.sizing
    length = min(sizing.layout.block_tokens, settings.max_batch_tokens, sizing.max_seq_len)
    tokens = [token % sizing.architecture.vocab_size for token in range(length)]
    seq = ScheduledSeq(tokens, 0, [[0]] * len(sizing.layout.groups), SamplingParams(1, top_p=0.9))
    seq.context = SamplingContext(tokens, length)
    if isinstance(runner, CPUModelRunner):
        is_finite = bool(np.isfinite(runner.forward(ForwardMode.TARGET, [seq])).all())
        for mode in list(ForwardMode)[1:]:
            runner.forward(mode, [seq])
    else:
        (step := runner.execute([seq])).wait()
        is_finite = settings.shard.rank > 0 or bool(step.outputs()[0].tokens)
    if not is_finite:
        raise ConfigError(
            f"model.name: {settings.model!r} gives logits that are not finite, so its weights "
            "are damaged; replace them"
        )


def load_offloader(
    runner: ModelRunner, settings: RuntimeSettings, ranks_here: int = 1
) -> Offloader | None:
    if not (host_blocks := KVCacheConfig(settings, runner.sizing.layout).host_blocks):
        return None
    layout = OffloadLayout(
        runner.sizing.layout, settings.shard.rank, runner.sizing.block_counts, host_blocks
    )
    # Imported late, since they load torch and, for the GPU runner, Triton.
    if isinstance(runner.pool_bytes, memoryview):
        from disagg_worker.executor.kv_pool import reserve_on_host

        memory = reserve_on_host(layout.size_bytes, "engine.kvCache.hostTokens")
        return CPUOffloader(layout, runner.pool_bytes, memoryview(memory))
    from disagg_worker.executor.gpu_runner import GPUModelRunner

    assert isinstance(runner, GPUModelRunner)
    share_bytes = machine_memory_bytes() // ranks_here
    if layout.size_bytes + PROCESS_BYTES > share_bytes:
        raise ConfigError(
            f"engine.kvCache.hostTokens: the tier takes {format_bytes(layout.size_bytes)}, and "
            f"each rank has {format_bytes(share_bytes)} of host memory for it and for itself; "
            "lower it, or give the worker more memory"
        )
    return GPUOffloader(layout, runner.pool_bytes, runner.device, runner.stream)
