"""How much memory this process and its neighbours may use."""

from pathlib import Path

import psutil

from disagg_worker.utils import cgroups, cuda_driver


def memory_bytes_of(device: str) -> int:
    """Raises ConfigError for a GPU that is not there."""
    return cuda_driver.total_memory_bytes() if device == "cuda" else machine_memory_bytes()


def machine_memory_bytes(root: Path = Path("/")) -> int:
    """The least of physical memory and the limit of every cgroup above this process.

    It is not the memory that is free now, which depends on which neighbour loaded first.
    """
    limits = cgroups.limits(root, "memory", "memory.max", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])
