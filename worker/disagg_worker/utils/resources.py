"""The cores and memory that this process may use, within its cgroup limits."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from disagg_api.sizes import ceil_div
from disagg_worker.utils import cuda_driver


def usable_cores(root: Path = Path("/")) -> int:
    """Returns the smaller of the affinity mask's size and any enclosing cgroup's CPU quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    quotas = _cgroup_limits(root, "cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([len(os.sched_getaffinity(0)), *(ceil_div(us, period) for us, period in quotas)])


def _cgroup_limits(
    root: Path, controller: str, v2_file: str, *v1_files: str
) -> Iterator[list[int]]:
    """Yields the numbers in those files, for each enclosing cgroup that sets a limit."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        base, files = (mount / controller, v1_files) if controllers else (mount, (v2_file,))
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            words = [word for file in files for word in _read(base / folder / file).split()]
            # No limit reads as "max" or "-1".
            if words and words[0].isdigit():
                yield [int(word) for word in words]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def memory_bytes_of(device: str) -> int:
    """Raises ConfigError for a GPU that is not there."""
    return cuda_driver.total_memory_bytes() if device == "cuda" else machine_memory_bytes()


def machine_memory_bytes(root: Path = Path("/")) -> int:
    """The least of physical memory and the limit of every cgroup above this process.

    It is not the memory that is free now, which depends on which neighbour loaded first.
    """
    limits = _cgroup_limits(root, "memory", "memory.max", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])
