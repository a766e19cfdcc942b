"""`--gpu-memory-utilization` as vLLM means it: the share of a GPU for weights, steps and cache.

The spec's `memoryFraction` is the cache's share of what the rest leaves. So once the GPU's size is
known, the flag becomes a count of tokens, which other programs on that GPU do not change.
"""

import logging
from collections.abc import Callable
from pathlib import Path

from disagg_api.errors import ConfigError
from disagg_api.sizes import format_bytes
from disagg_api.spec import RoleName, Spec, merged
from disagg_cli.launcher.devices import GpuAssignment
from disagg_cli.preflight import FROM_ANYWHERE, FindDrafter, find_config, roles_in_use, size_role
from disagg_worker.utils import cuda_driver

log = logging.getLogger(__name__)


def within_share(
    spec: Spec,
    share: float | None,
    config: Path,
    gpu_bytes: int,
    neighbours: Callable[[RoleName], int],
    find_drafter: FindDrafter = FROM_ANYWHERE,
) -> Spec:
    """Takes a spec whose `memoryFraction` is the flag's value. Raises ConfigError."""
    for role in _roles_with(spec, share):
        share_bytes = int(gpu_bytes * spec.engine_for(role).kv_cache.memory_fraction)
        flag = f"--gpu-memory-utilization {share} is {format_bytes(share_bytes)} of each GPU"
        spec = _with_cache(spec, role, memoryFraction=1)
        try:
            _, sizing = size_role(spec, role, config, share_bytes, neighbours(role), find_drafter)
        except ConfigError as error:
            raise ConfigError(f"{error}\n{flag}.") from None
        tokens = sizing.block_counts[0] * sizing.layout.block_tokens
        spec = _with_cache(spec, role, maxTokens=tokens)
        log.info(
            "%s: %s, so engine.kvCache has maxTokens %d and memoryFraction 1", role, flag, tokens
        )
    return spec


def within_share_here(spec: Spec, share: float | None) -> Spec:
    if not _roles_with(spec, share):
        return spec
    neighbours = GpuAssignment(spec).neighbours
    config = find_config(spec.model.name, spec.model.revision, fetch=True)
    assert config is not None
    return within_share(spec, share, config, cuda_driver.total_memory_bytes(), neighbours)


def _roles_with(spec: Spec, share: float | None) -> list[RoleName]:
    """Leaves out a role whose pool has been sized in another way, which wins."""
    caches = {role: spec.engine_for(role).kv_cache for role in roles_in_use(spec)}
    return [
        role
        for role, cache in caches.items()
        if spec.device_for(role) == "cuda"
        and (cache.memory_fraction, cache.max_tokens) == (share, None)
    ]


def _with_cache(spec: Spec, role: RoleName, **fields: int) -> Spec:
    return Spec.model_validate(merged(spec.as_written(), {role: {"engine": {"kvCache": fields}}}))
