"""Reserves the host tier behind a loaded runner's pool."""

from disagg_api.errors import ConfigError
from disagg_api.sizes import format_bytes
from disagg_worker.config import RuntimeSettings
from disagg_worker.executor.offload import CPUOffloader, Offloader, OffloadLayout
from disagg_worker.executor.startup import ModelRunner
from disagg_worker.loader.kv_cache_config import KVCacheConfig
from disagg_worker.loader.sizing import PROCESS_BYTES
from disagg_worker.utils.resources import machine_memory_bytes


def load_offloader(
    runner: ModelRunner, settings: RuntimeSettings, ranks_here: int = 1
) -> Offloader | None:
    if not (host_blocks := KVCacheConfig(settings, runner.sizing.layout).host_blocks):
        return None
    layout = OffloadLayout(
        runner.sizing.layout, settings.shard.rank, runner.sizing.block_counts, host_blocks
    )
    # These bring in torch, and the second Triton, which such a runner has loaded by now.
    if isinstance(runner.pool_bytes, memoryview):
        from disagg_worker.executor.kv_pool import reserve_on_host

        memory = reserve_on_host(layout.size_bytes, "engine.kvCache.hostTokens")
        return CPUOffloader(layout, runner.pool_bytes, memoryview(memory))
    from disagg_worker.executor.gpu_offload import GPUOffloader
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
