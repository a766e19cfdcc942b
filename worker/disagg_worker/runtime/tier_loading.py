"""Reserves the host tier behind a loaded runner's pool."""

from disagg_api.errors import ConfigError
from disagg_api.sizes import format_bytes
from disagg_worker.runtime.allotment import Allotment
from disagg_worker.runtime.loading import LoadedRunner
from disagg_worker.runtime.memory import machine_memory_bytes
from disagg_worker.runtime.settings import RuntimeSettings
from disagg_worker.runtime.sizing import PROCESS_BYTES
from disagg_worker.runtime.tier import HostTier, Tier, TierLayout


def load_tier(runner: LoadedRunner, settings: RuntimeSettings, ranks_here: int = 1) -> Tier | None:
    if not (host_blocks := Allotment(settings, runner.layout).host_blocks):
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
