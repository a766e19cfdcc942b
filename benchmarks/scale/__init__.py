"""What a worker's bookkeeping costs as batches, pools and prompts grow, and what its tier saves."""

from collections.abc import Iterator

from benchmarks.figures import Finding, Options
from benchmarks.scale import growth, host_tier, long_prompt, planning


def run(options: Options) -> Iterator[Finding]:
    yield from planning.run(options.rounds)
    yield from growth.run(options.rounds)
    yield from long_prompt.run()
    yield from host_tier.run(*next(iter(options.models.items())), options.rounds)
