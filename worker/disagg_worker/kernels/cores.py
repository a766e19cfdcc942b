"""How many cores this process may keep busy."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The least of the affinity mask and the CPU quota of every cgroup above this process."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *(math.ceil(quota) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                words = _read(mount / folder / "cpu.max").split()
            elif "cpu" in controllers.split(","):  # cgroup v1
                files = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
                words = [_read(mount / "cpu" / folder / file).strip() for file in files]
            else:
                break
            # No limit reads as "max" or "-1".
            if words and words[0].isdigit():
                yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
