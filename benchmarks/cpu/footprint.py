"""What a real deployment with default settings costs: its workers' memory, and its CPU at rest."""

import asyncio
import re
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.figures import Finding, Spread, Table, Target
from tests.support import traffic
from tests.support.deployment import deploy

_IDLE_S = 10


def report(name: str, model: Path, prompts: list[list[int]], block_bytes: int) -> Iterator[Finding]:
    with deploy(model) as deployment:
        asyncio.run(traffic.all_at_once(deployment, [traffic.arguments(model, p) for p in prompts]))
        deployment.wait_for(lambda: not any(w["kv"]["held"] for w in deployment.workers()))
        rows = []
        for worker in deployment.workers():
            # The pool takes room only where it has been written, so only that is taken off.
            pool_bytes = worker["kv"]["cached"] * block_bytes
            now_bytes, peak_bytes = (_status_bytes(worker["pid"], f) for f in ("VmRSS", "VmHWM"))
            sizes = (now_bytes - pool_bytes, peak_bytes, pool_bytes)
            rows.append([worker["role"], *(size / 1e6 for size in sizes)])
        processes = [psutil.Process(deployment.process.pid), *deployment.processes()]
        before_s = _cpu_s(processes)
        time.sleep(_IDLE_S)
        share = (_cpu_s(processes) - before_s) / _IDLE_S
    yield Table(
        f"Memory of `disagg serve` with {name} in MB, after {len(prompts)} requests at once",
        [
            "Worker",
            "Resident, beyond the KV pool",
            "Peak, loading and pool included",
            "Pool in use",
        ],
        rows,
    )
    yield Target(
        "An idle deployment's share of a core", Spread.of([100 * share]), "at most", 5, "%"
    )


def _status_bytes(pid: int, field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) << 10


def _cpu_s(processes: list[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (p.cpu_times() for p in processes))
