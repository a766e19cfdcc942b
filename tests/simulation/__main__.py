"""Runs a range of seeds and says what they reached, or replays one."""

import argparse
import multiprocessing
import sys
import time
from collections import Counter

from tests.simulation.disk import DiskFault, DiskPath
from tests.simulation.events import Fault, Path
from tests.simulation.run import rare_collections, simulate

PROGRESS_EVERY_S = 10.0


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--seeds", type=seed_range, metavar="A:B", help="from A to just before B")
    which.add_argument("--seed", type=int, metavar="N", help="one seed")
    parser.add_argument("--trace", action="store_true", help="print all that happens in --seed")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes for --seeds")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if options.seeds:
        if options.trace:
            parser.error("--trace follows one seed: use --seed N")
        return sweep(options.seeds, options.jobs)
    violation = simulate(options.seed, print if options.trace else None).violation
    print(f"seed {options.seed}: {violation or 'passed'}")
    return 1 if violation else 0


def seed_range(text):
    first, end = map(int, text.split(":"))
    if not 0 <= first < end:
        raise argparse.ArgumentTypeError("write A:B with 0 <= A < B, such as 0:1000")
    return range(first, end)


def sweep(seeds, jobs):
    hits, seeds_hit, failed, cpu_s = Counter(), Counter(), 0, 0.0
    reported_at = time.monotonic()
    with rare_collections(), multiprocessing.Pool(jobs) as pool:
        for done, (seed, result, took_s) in enumerate(pool.imap(timed, seeds, chunksize=25), 1):
            hits.update(result.hits)
            seeds_hit.update(result.hits.keys())
            cpu_s += took_s
            if result.violation:
                failed += 1
                print(f"seed {seed}: {result.violation}", flush=True)
            if time.monotonic() - reported_at > PROGRESS_EVERY_S:
                reported_at = time.monotonic()
                print(f"{done} of {len(seeds)} seeds, {failed} failed", file=sys.stderr)
    for title, events in (("Fault", [*Fault, *DiskFault]), ("Path", [*Path, *DiskPath])):
        print(f"\n{title:58}{'times':>10}{'seeds':>10}")
        for event in events:
            print(f"{event:58}{hits[event]:10}{seeds_hit[event]:10}")
    print(f"\n{len(seeds)} seeds, {failed} failed, {1000 * cpu_s / len(seeds):.1f} ms of CPU each")
    if failed:
        print("Replay one with: python -m tests.simulation --seed N --trace")
    return 1 if failed else 0


def timed(seed):
    started_at = time.process_time()
    result = simulate(seed)
    return seed, result, time.process_time() - started_at


if __name__ == "__main__":
    sys.exit(main())
