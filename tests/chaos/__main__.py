"""`make chaos`: exits 1 on a failed request, a changed token, a held block or a lost bystander."""

import argparse
import asyncio
import sys

from tests.chaos.run import run
from tests.support.models import REAL_MODEL

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--model", default=REAL_MODEL)
parser.add_argument("--requests", type=int, default=5000)
parser.add_argument("--faults", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--split", choices=("auto", "always"), default="auto")
options = parser.parse_args()


def show(report):
    print(
        f"{report.requests} requests, {report.faults.total()} faults: "
        f"{len(report.failed)} failed, {len(report.changed)} changed",
        flush=True,
    )


report = asyncio.run(
    run(
        options.model,
        requests=options.requests,
        fault_count=options.faults,
        seed=options.seed,
        split=options.split,
        progress=show,
    )
)
show(report)
print(", ".join(f"{count} {fault}" for fault, count in sorted(report.faults.items())))
print(
    f"{report.retries} attempts retried, {report.migrations} of them in mid-answer; no block held"
)
print(", ".join(f"{count:g} {name}" for name, count in report.disk.items()), "in the last workers")
print(f"{report.moves} answers moved with their KV; {report.fetched_tokens}+ tokens fetched")
problems = [*report.failed, *(f"changed: {request}" for request in report.changed)]
problems += [f"worker {pid} ended with no fault of its own" for pid in report.bystanders_lost]
print(*problems[:20], sep="\n")
sys.exit(bool(problems))
