"""Divides this machine's cores among the workers, so that a prompt cannot take decode's."""

import os
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from disagg_api.errors import ConfigError
from disagg_api.sizes import ceil_div
from disagg_api.spec import ROLES, RoleName, Spec
from disagg_worker.utils.cores import usable_cores

Cores: TypeAlias = dict[tuple[RoleName, int], frozenset[int]]

_CPUS = Path("/sys/devices/system/cpu")


def cores_to_divide(cpus: Path = _CPUS) -> list[int]:
    """By socket and physical core, so that a worker gets both of a core's hardware threads."""
    if sys.platform != "linux":
        raise ConfigError("--own-cores needs Linux; leave it out")

    def place(core: int) -> list[int]:
        files = (cpus / f"cpu{core}/topology/{each}_id" for each in ("physical_package", "core"))
        return [*(int(file.read_text()) for file in files if file.exists()), core]

    return sorted(os.sched_getaffinity(0), key=place)[: usable_cores()]


def divide(spec: Spec, cores: Sequence[int]) -> Cores:
    """For each CPU worker, by role and index: its `engine.threads`, or a like share of the rest."""
    asked = {
        (role, index): spec.engine_for(role).threads
        for role in ROLES
        if spec.device_for(role) == "cpu"
        for index in range(spec.role(role).replicas)
    }
    if not asked:
        raise ConfigError("--own-cores: no worker computes on the CPU; leave it out")
    if (needed := sum(threads or 1 for threads in asked.values())) > len(cores):
        raise ConfigError(
            f"--own-cores: the workers need {needed} cores, and there are {len(cores)}; "
            "start fewer workers, lower engine.threads, or leave it out"
        )
    counts = {worker: threads for worker, threads in asked.items() if threads}
    for worker in [each for each in asked if each not in counts]:
        counts[worker] = ceil_div(len(cores) - sum(counts.values()), len(asked) - len(counts))
    left = iter(cores)
    return {worker: frozenset(islice(left, counts[worker])) for worker in asked}
