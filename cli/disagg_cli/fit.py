"""Whether a model fits in a worker's memory, by the arithmetic that the worker itself uses."""

from pathlib import Path

from disagg_api.model_files import format_bytes
from disagg_api.spec import ROLES, RoleName, Spec
from disagg_worker.runtime.settings import RuntimeSettings
from disagg_worker.runtime.sizing import estimate


def describe_fit(
    spec: Spec, role: RoleName, config: Path, memory_bytes: int, neighbours: int
) -> list[str]:
    """A summary, then any default that had to shrink. Raises ConfigError if it does not fit."""
    sizing = estimate(RuntimeSettings.from_spec(spec, role, neighbours), config, memory_bytes)
    summary = (
        f"fits in {format_bytes(memory_bytes / neighbours)} a worker: "
        f"weights {format_bytes(sizing.weight_bytes)} ({sizing.dtype}), "
        f"KV pool {format_bytes(sizing.pool_bytes)} ({sizing.pool_tokens} tokens), "
        f"running {format_bytes(sizing.working_bytes)}; "
        f"requests of up to {sizing.max_seq_len} tokens"
    )
    return [f"{role}: {line}" for line in (summary, *sizing.notes)]


def roles_in_use(spec: Spec) -> list[RoleName]:
    return [role for role in ROLES if spec.role(role).replicas]


def worker_count(spec: Spec) -> int:
    return sum(spec.role(role).replicas for role in ROLES)
