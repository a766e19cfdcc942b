"""The `cpu` section: our kernels beside OpenVINO GenAI, llama.cpp and the machine's limits.

The engines get the same weights, prompts and cores, and take turns within each round.
"""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from benchmarks.cpu import footprint, formats, race
from benchmarks.cpu.checkpoints import BFLOAT16, PRECISIONS, Precision, small_moe
from benchmarks.cpu.limits import Probe, Work
from benchmarks.cpu.race import BATCHED, LLAMA_CPP, LONG, OPENVINO, OURS, SINGLE, Race
from benchmarks.figures import Finding, Options, Plot, Spread, Table, Target
from disagg_worker.ops.cpu.native import usable_paths

_LEAST_RATIO, _LEAST_SHARE = 1.3, 90


def run(options: Options) -> Iterator[Finding]:
    name, smallest = next(iter(options.models.items()))
    models = {**options.models, **options.large_models, "MoE": small_moe(smallest)}
    # Prose with some code, from Python's own manual.
    text = Tokenizer.from_file(str(smallest / "tokenizer.json")).encode(topics["compound"]).ids
    rows: list[Race] = []
    with tempfile.TemporaryDirectory() as folder:
        probe = Probe(Path(folder))
        rates = zip(*(probe.measure() for _ in range(options.rounds)), strict=True)
        columns = ["Memory, GB", "Float multiply-adds, billions", "Byte multiply-adds, billions"]
        caption = f"The machine's limits in a second. It runs the `cpu-{usable_paths()[0]}` kernels"
        yield Table(caption, columns, [[Spread(each) * 1e-9 for each in rates]])
        medians = {}
        for precision in (each for each in PRECISIONS if each.gguf):
            races = {
                n: _races(m, precision, text, options.rounds, probe) for n, m in models.items()
            }
            yield _speeds(precision, races)
            rows += (each for own in races.values() for each in own)
            medians[precision.name] = {
                model: Spread.of(each.ratio.median for each in own) for model, own in races.items()
            }
    met = Spread((sum(map(_is_met, rows)),))
    goal = f"Rows at {_LEAST_RATIO} times the faster peer, or at {_LEAST_SHARE}% of a limit"
    yield Target(goal, met, "at least", len(rows), "")
    title = "Over the faster peer: the median, worst and best row"
    yield Plot("cpu", title, "", "times as fast", medians)
    yield from formats.report(options, text)
    prompts = LONG.prompts(text) + BATCHED.prompts(text[::-1])
    yield from footprint.report(name, smallest, prompts, Work.of(smallest, BFLOAT16).block_bytes)


def _races(
    plain: Path, precision: Precision, text: list[int], rounds: int, probe: Probe
) -> list[Race]:
    work = Work.of(precision.checkpoint(plain), precision)
    with race.rivals(plain, precision) as engines:
        race.warm_up(engines, text)
        return [
            each
            for workload in (SINGLE, BATCHED, LONG)
            for each in race.races(engines, workload, text, rounds, work, probe)
        ]


def _is_met(row: Race) -> bool:
    return row.ratio.median >= _LEAST_RATIO or max(s.median for s in row.shares) >= _LEAST_SHARE


def _speeds(precision: Precision, races: Mapping[str, list[Race]]) -> Table:
    limits = ("% of memory's limit", "% of arithmetic's")
    return Table(
        f"Tokens a second in {precision.name}",
        ["Model", "Batch x prompt", OURS, OPENVINO, LLAMA_CPP, "Over the faster", *limits, ""],
        [
            [
                *(model, row.name, row.ours.median, *map(row.speed_of, (OPENVINO, LLAMA_CPP))),
                *(row.ratio, *(f"{share.median:.0f}" for share in row.shares)),
                "met" if _is_met(row) else "**missed**",
            ]
            for model, own in races.items()
            for row in own
        ],
    )
