"""Counts what real steps at real sizes ask of one rank's GPU. It needs no GPU, and times nothing.

A roofline time is the sum, over launches, of the longest of their arithmetic, memory traffic and
NVLink traffic at the card's published peaks. It is a floor, and no prediction.
"""

import argparse
import json

from benchmarks.gpu_cost import record, report
from benchmarks.gpu_cost.cases import CASES, MAX_BATCH_TOKENS


def main() -> None:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(prog="make gpu-cost ARGS=...", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(names))
    parser.add_argument("--json", action="store_true", help="print one object, by case")
    parser.add_argument("--max-batch-tokens", type=int, default=MAX_BATCH_TOKENS, metavar="N")
    parser.add_argument("--record", action="store_true", help="write the counts that CI allows")
    options = parser.parse_args()
    if unknown := set(options.cases).difference(names):
        parser.error(f"there is no case {min(unknown)!r}; choose from {', '.join(names)}")
    if not 1024 <= options.max_batch_tokens <= 65536:
        parser.error("--max-batch-tokens must be from 1024 to 65536")
    if options.record:
        record.write({case.name: report.measure(case) for case in CASES})
        return
    chosen = [case for case in CASES if case.name in (options.cases or names)]
    if options.json:
        counts = {case.name: report.measure(case, options.max_batch_tokens) for case in chosen}
        print(json.dumps(counts, indent=1))
        return
    for case in chosen:
        print(*report.lines(case, options.max_batch_tokens), sep="\n", flush=True)


if __name__ == "__main__":
    main()
