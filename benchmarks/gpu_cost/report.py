"""A phase's launches, summed into figures."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from benchmarks.gpu_cost import cases
from benchmarks.gpu_cost.cards import GPUS, Gpu
from benchmarks.gpu_cost.device import Tally

# A launch is hot if, with its repeats, it takes this share of its phase's roofline time.
HOT_SHARE = 0.01


def measure(case: cases.Case, max_batch_tokens: int = cases.MAX_BATCH_TOKENS) -> dict[str, Any]:
    """Each figure's name starts with its phase's."""
    return {
        f"{phase}_{name}": value
        for phase, tally in cases.run(case, max_batch_tokens)
        for name, value in figures(tally, case.gpu).items()
    }


def figures(tally: Tally, gpu: Gpu) -> dict[str, Any]:
    counted = [(launch, count) for (launch, _), count in tally.launches.items()]

    def total(field: str) -> int:
        return round(sum(getattr(launch, field) * count for launch, count in counted))

    flop, seconds, by_grid = Counter(), Counter(), Counter()
    for launch, count in counted:
        flop[launch.precision] += round(launch.flop * count)
        seconds[launch.kernel] += launch.seconds(gpu) * count
        by_grid[launch.kernel, launch.programs] += launch.seconds(gpu) * count
    hot = HOT_SHARE * seconds.total()
    fills: dict[str, float] = {}
    for (kernel, programs), took in by_grid.most_common():
        if took >= hot and programs is not None:
            fill = round(programs / gpu.multiprocessors, 2)
            fills[kernel] = min(fill, fills.get(kernel, fill))
    attention = (launch.flop * n for (launch, within), n in tally.launches.items() if within)
    return {
        "flop": dict(+flop),
        "attention_flop": round(sum(attention)),
        "bytes": total("memory_bytes"),
        "kv_bytes": total("kv_bytes"),
        "split_kv_partial_bytes": total("partial_bytes"),
        "launches": tally.launches.total(),
        "host_launches": tally.host_launches,
        "host_waits": tally.host_waits,
        "collectives": sum(count for launch, count in counted if launch.link_bytes),
        "collective_bytes": total("link_bytes"),
        "programs_per_sm": fills,
        "roofline_s": {
            each.name: _rounded(sum(launch.seconds(each) * count for launch, count in counted))
            for each in GPUS
        },
        "roofline_s_by_kernel": {k: _rounded(s) for k, s in seconds.most_common() if s >= hot},
    }


def lines(case: cases.Case, max_batch_tokens: int) -> Iterator[str]:
    yield f"{case.name}: rank 0 of {case.topology.ranks}, tiled for {case.gpu.name}"
    for phase, tally in cases.run(case, max_batch_tokens):
        yield f"  {phase}"
        for name, value in figures(tally, case.gpu).items():
            parts = value.items() if isinstance(value, dict) else [("", value)]
            shown = ", ".join(f"{key} {number:.4g}".strip() for key, number in parts)
            yield f"    {name:24}{shown}"


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.3g}")
