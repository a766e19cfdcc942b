"""What a real deployment with default settings costs: its workers' memory, and its CPU at rest."""

import asyncio
import re
import time
from pathlib import Path

import psutil

from tests.support import traffic
from tests.support.deployment import deploy

_IDLE_S = 10


def report(model: Path, prompts: list[list[int]], block_bytes: int) -> None:
    with deploy(model) as deployment:
        asyncio.run(traffic.all_at_once(deployment, [traffic.arguments(model, p) for p in prompts]))
        deployment.wait_for(lambda: not any(w["kv"]["held"] for w in deployment.workers()))
        print(f"\n`disagg serve` after {len(prompts)} requests at once (limit: 1000 MB a worker)")
        for worker in deployment.workers():
            # The pool takes room only where it has been written, so only that is taken off.
            pool_bytes = worker["kv"]["cached"] * block_bytes
            now_bytes, peak_bytes = (_status_bytes(worker["pid"], f) for f in ("VmRSS", "VmHWM"))
            print(
                f"  {worker['role']:8}{(now_bytes - pool_bytes) / 1e6:.0f} MB beyond its KV pool; "
                f"peak {peak_bytes / 1e6:.0f} MB with the pool's {pool_bytes / 1e6:.0f} MB in use"
            )
        processes = [psutil.Process(deployment.process.pid), *deployment.processes()]
        before_s = _cpu_s(processes)
        time.sleep(_IDLE_S)
        share = (_cpu_s(processes) - before_s) / _IDLE_S
        print(f"  idle    {share:.1%} of a core over all {len(processes)} processes (limit: 5%)")


def _status_bytes(pid: int, field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) << 10


def _cpu_s(processes: list[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (p.cpu_times() for p in processes))
