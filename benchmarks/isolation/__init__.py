"""What a greedy client costs a small one, and what fairness costs the greedy one."""

from collections.abc import Iterator

from benchmarks.figures import Finding, Options
from benchmarks.isolation import memory, throughput, victims


def run(options: Options) -> Iterator[Finding]:
    model = next(iter(options.models.values()))
    yield from victims.run(model, options.rounds)
    yield from throughput.run(model, options.rounds, options.baseline)
    yield from memory.run(model)
