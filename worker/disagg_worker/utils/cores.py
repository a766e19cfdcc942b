"""How many cores this process may keep busy."""

import os
import sys
from pathlib import Path

from disagg_api.sizes import ceil_div
from disagg_worker.utils import cgroups


def usable_cores(root: Path = Path("/")) -> int:
    """The least of the affinity mask and the CPU quota of every cgroup above this process."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    quotas = cgroups.limits(root, "cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([len(os.sched_getaffinity(0)), *(ceil_div(us, period) for us, period in quotas)])
