"""Prints the table in docs/autoscaling.md. A case is SHAPE:SEED, and then any :FIELD=NUMBER,
and :crossing for roles that take each other's work."""

import argparse
from concurrent.futures import ProcessPoolExecutor

from tests.autoscaling.day import FLAP_S, Run, gpus, settings, smallest_fixed_fleet
from tests.autoscaling.fleet import when_idle
from tests.autoscaling.traffic import SHAPES, requests

REPORTED = ["office:101", "two-peaks:202", "clumped:101", "step:101", "office:101:crossing"]
HEADER = """\
| Day | Requests | Met | GPU-hours | Most GPUs | Fixed fleet | Its GPU-hours | Saved | Changes | Reversals | Flaps |
|---|---|---|---|---|---|---|---|---|---|---|"""  # noqa: E501


def row(case):
    shape, seed, *fields = case.removesuffix(":crossing").split(":")
    overrides = {name: int(value) for name, value in (each.split("=") for each in fields)}
    day = requests(SHAPES[shape], int(seed))
    run = Run(settings(**overrides), seed=int(seed))
    if case.endswith(":crossing"):
        run.fleet.choose = when_idle
    outcome = run.whole_day(day)
    fixed = smallest_fixed_fleet(day, {role: most * 3 // 4 for role, most in outcome.most.items()})
    cells = [
        f"`{case}`",
        f"{len(day):,}",
        f"{outcome.met:.2%}",
        f"{outcome.gpu_hours:.0f}",
        outcome.most_gpus,
        "{prefill} + {decode}".format_map(fixed),
        24 * gpus(fixed),
        f"{1 - outcome.gpu_hours / (24 * gpus(fixed)):.0%}",
        sum(map(len, outcome.changes.values())),
        outcome.reversals(),
        outcome.reversals(FLAP_S),
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=REPORTED, help=f"shapes: {', '.join(SHAPES)}")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    print(HEADER)
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for line in pool.map(row, arguments.cases):
            print(line, flush=True)


if __name__ == "__main__":
    main()
