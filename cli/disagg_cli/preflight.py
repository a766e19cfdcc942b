"""Checks made before any process starts: the model's fit in memory, and the chat settings."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from disagg_api import model_files
from disagg_api.errors import ConfigError
from disagg_api.model_files import fetch_drafter
from disagg_api.security.keys import api_keys
from disagg_api.sizes import format_bytes
from disagg_api.spec import ROLES, RoleName, Spec
from disagg_api.spec.speculation import Speculation
from disagg_router.text.chat_template import load_template
from disagg_router.text.tokenizer import sampling_defaults
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.topology import Shard
from disagg_worker.kv_disk.capacity import describe_disk
from disagg_worker.loader.memory_budget import KVCacheConfig
from disagg_worker.loader.model_config import ModelConfig
from disagg_worker.loader.sizing import ANY_MEMORY_BYTES, Sizing, describe_layout, estimate

# Besides the longest request, the report counts how many of this length fit.
TYPICAL_TOKENS = 4096

FindDrafter = Callable[[str, str | None], Path | None]
FROM_ANYWHERE = partial(fetch_drafter, weights=False)


def find_config(
    name: str,
    revision: str | None,
    *,
    fetch: bool = False,
    get: Callable[..., Path] = model_files.fetch,
) -> Path | None:
    """Returns the folder with a model's config. Without `fetch`, it uses no network."""
    # Unlike Path's, these two never raise: the name may be anything.
    if fetch or os.path.isdir(os.path.expanduser(name)):  # noqa: PTH111, PTH112
        return get(name, revision, weights=False)
    return model_files.cached_config(name, revision)


def size_role(
    spec: Spec,
    role: RoleName,
    config: Path,
    memory_bytes: int | None,
    neighbours: int,
    find_drafter: FindDrafter,
) -> tuple[RuntimeSettings, Sizing]:
    """Sizes a worker as it would itself, but with no drafter if that has no config."""
    settings = RuntimeSettings.from_spec(spec, role, neighbours)
    drafts, configs = settings.speculation, [config]
    if drafts.model and (found := find_drafter(drafts.model, drafts.revision)):
        configs.append(found)
    elif drafts.model:
        settings = replace(settings, speculation=Speculation.model_validate({}))
    model_config = ModelConfig.read(settings.speculation, *configs)
    try:
        return settings, estimate(
            settings, model_config, ANY_MEMORY_BYTES if memory_bytes is None else memory_bytes
        )
    except ConfigError as error:
        separator = "." if str(error).startswith("parallel:") else ": "
        raise ConfigError(f"{role}{separator}{error}") from None


def describe_fit(
    spec: Spec,
    role: RoleName,
    config: Path,
    memory_bytes: int | None,
    neighbours: int,
    find_drafter: FindDrafter = FROM_ANYWHERE,
) -> list[str]:
    """Returns a summary, then any default that had to change. Raises ConfigError if it cannot run.

    Without `memory_bytes` it skips the memory check.
    """
    settings, sizing = size_role(spec, role, config, memory_bytes, neighbours, find_drafter)
    lines, drafter = [], spec.engine_for(role).speculation.model
    if drafter and not settings.speculation.model:
        lines.append(f"this is without the drafter: {drafter!r} has no config on this machine")
    if memory_bytes is None:
        lines += ["the fit in memory was not checked: give its GPU's memory with --memory"]
    else:
        lines += [_requests(settings, sizing)]
        lines.insert(0, _memory(settings, sizing, memory_bytes))
    if settings.kv_host_tokens:
        lines += [_host_tier(settings, sizing)]
    if disk := spec.engine_for(role).kv_cache.disk:
        lines += [describe_disk(disk, sizing.layout)]
    return [f"{role}: {line}" for line in (_model(settings, sizing), *lines, *sizing.notes)]


def _model(settings: RuntimeSettings, sizing: Sizing) -> str:
    model_config, topology = sizing.model_config, settings.shard.topology
    whole = model_config.count_weights(Shard(), sizing.dtype).parameters
    own = replace(model_config, drafter=None).count_weights(Shard(), sizing.dtype).parameters
    drafter = f" and {_format_count(whole - own)} to draft" if model_config.drafter else ""
    layout = f" on {topology.ranks} ranks ({describe_layout(topology)})" * (topology.ranks > 1)
    weights = _span(stage.weight_bytes for stage in sizing.stages)
    return (
        f"{_format_count(own)} parameters{drafter}{layout}; each {_unit(settings)} holds "
        f"{weights} of weights ({sizing.precision}) and {_kv(settings, sizing)}"
    )


def _kv(settings: RuntimeSettings, sizing: Sizing) -> str:
    layout = sizing.layout
    per_token = _span(stage.kv.block_bytes[0] / layout.block_tokens for stage in sizing.stages)
    text = f"{per_token} of KV a token ({sizing.kv_dtype})"
    if len(layout.groups) == 1:
        return text
    _, *windows = KVCacheConfig(settings, layout).for_request(sizing.max_seq_len)
    most_bytes = max(stage.kv.pool_bytes((0, *windows)) for stage in sizing.stages)
    if not layout.is_recurrent:
        return f"{text}, plus up to {format_bytes(most_bytes)} a request in windows"
    state = _span(sum(c.size_bytes for c in s.kv.caches if c.spec.is_state) for s in sizing.stages)
    return (
        f"{text}, plus {format_bytes(most_bytes)} a request for two recurrent states of {state} "
        "and their recent inputs"
    )


def _memory(settings: RuntimeSettings, sizing: Sizing, memory_bytes: int) -> str:
    counts, longest = sizing.block_counts, sizing.max_seq_len
    stage = max(sizing.stages, key=lambda each: each.weight_bytes + each.kv.pool_bytes(counts))
    return (
        f"fits in {format_bytes(memory_bytes / settings.neighbours)} a {_unit(settings)}: "
        f"weights {format_bytes(stage.weight_bytes)}, "
        f"KV pool {format_bytes(stage.kv.pool_bytes(counts))}, "
        f"running {format_bytes(stage.working_bytes(longest))}"
    )


def _requests(settings: RuntimeSettings, sizing: Sizing) -> str:
    kv_config, longest = KVCacheConfig(settings, sizing.layout), sizing.max_seq_len

    def held(tokens: int) -> int:
        return kv_config.requests(sizing.block_counts, tokens)

    typical = f", or {held(TYPICAL_TOKENS)} of {TYPICAL_TOKENS}" * (longest > TYPICAL_TOKENS)
    return (
        f"the KV pool holds {sizing.pool_tokens} tokens: {held(longest)} "
        f"request{'s' * (held(longest) != 1)} of up to {longest} tokens{typical}"
    )


def _host_tier(settings: RuntimeSettings, sizing: Sizing) -> str:
    layout, blocks = sizing.layout, KVCacheConfig(settings, sizing.layout).host_blocks
    return (
        f"the host tier holds {layout.topology.dp_size * blocks * layout.block_tokens} tokens, in "
        f"{_span(stage.kv.offload_bytes(blocks) for stage in sizing.stages)} more of host "
        f"memory for each {_unit(settings)}"
    )


def _unit(settings: RuntimeSettings) -> str:
    if settings.device == "cuda":
        return "GPU"
    return "rank" if settings.shard.topology.ranks > 1 else "worker"


def _span(sizes: Iterator[float]) -> str:
    """Formats the range of sizes over the pipeline stages."""
    ordered = sorted(sizes)
    return " to ".join(dict.fromkeys(map(format_bytes, (ordered[0], ordered[-1]))))


def _format_count(count: int) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= size:
            return f"{count / size:.4g}{unit}"
    return str(count)


def roles_in_use(spec: Spec) -> list[RoleName]:
    return [role for role in ROLES if spec.role(role).replicas]


def check_chat_settings(spec: Spec, folder: Path | None) -> None:
    """Raises ConfigError for a chat template or sampling defaults that a router would refuse."""
    if template := load_template(folder, spec.router):
        template.check()
    # On a cluster, the path is in the router's pod.
    if (keys := spec.security.api_keys) and keys.path and Path(keys.path).exists():
        api_keys(keys)
    if folder is not None:
        sampling_defaults(folder, spec.router.sampling)
