"""Prefill and decode speed beside llama.cpp and transformers, and a deployment's footprint.

All engines get the same bfloat16 weights, prompts and cores. They take turns within each round, so
that a slow spell of the machine falls on all of them.
"""

import argparse
import re
import subprocess
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import psutil
from tokenizers import Tokenizer

from benchmarks import footprint, llama_cpp
from benchmarks.engines import (
    Disagg,
    EngineProcess,
    LlamaCpp,
    Measurement,
    Tokens,
    Transformers,
    settings_for,
)
from disagg_api.model_files import fetch
from disagg_worker.kernels.cores import usable_cores
from disagg_worker.kernels.cpu.build import compiler
from disagg_worker.runtime.blueprint import Blueprint
from disagg_worker.runtime.sizing import Sizing, estimate


@dataclass(frozen=True)
class Workload:
    batch: int
    prompt_tokens: int
    steps: int

    def __str__(self) -> str:
        return f"batch {self.batch}, {self.prompt_tokens}-token prompts, {self.steps} decode steps"

    def prompts(self, text: list[int]) -> Tokens:
        tokens = [text[i % len(text)] for i in range(self.batch * self.prompt_tokens)]
        return [
            tokens[i : i + self.prompt_tokens] for i in range(0, len(tokens), self.prompt_tokens)
        ]

    def bytes_per_step(self, sizing: Sizing) -> float:
        """What a decode step must read: every weight, and each sequence's KV."""
        context = self.prompt_tokens + self.steps / 2
        blocks = self.batch * context / sizing.layout.block_tokens
        return sizing.weight_bytes + blocks * _block_bytes(sizing)


SINGLE, BATCHED, LONG = Workload(1, 256, 64), Workload(16, 64, 32), Workload(1, 2000, 32)
# Without bfloat16 instructions transformers would take many minutes, so it gets these, once.
SHORT = (Workload(1, 32, 8), Workload(16, 4, 4))

Results = dict[str, list[Measurement]]  # Each engine's rounds, with disagg first.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 21), metavar="1..20")
    options = parser.parse_args()

    model, threads = fetch(options.model, None, weights=True), usable_cores()
    settings = settings_for(model, threads)
    blueprint = Blueprint.read(settings.speculation, model)
    sizing = estimate(settings, blueprint, psutil.virtual_memory().total)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    text = tokenizer.encode(Path(argparse.__file__).read_text()).ids  # Any real text will do.
    print(f"Building llama.cpp {llama_cpp.VERSION} (minutes, the first time)", flush=True)
    make_llama = partial(LlamaCpp, llama_cpp.build_shim(), llama_cpp.convert(model), threads)
    print(f"{options.model} in bfloat16; {threads} cores of {_processor()}")
    print("Speeds are tokens a second: the median of the rounds (lowest-highest).")

    with ExitStack() as stack:
        probe = _build_bandwidth_probe(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        make_ours = partial(Disagg, model, threads)
        makers = (make_ours, make_ours, partial(make_llama, True), partial(make_llama, False))
        ours, twin, *peers, transformers = (
            stack.enter_context(EngineProcess(make))
            for make in (*makers, partial(Transformers, model, threads))
        )
        for engine in (ours, twin, *peers, transformers):
            engine.measure([text[:4]], 1).result()  # Loads it, and pages its weights in.
        plan = [(workload, peers, options.rounds) for workload in (SINGLE, BATCHED, LONG)]
        plan += [(workload, [transformers], 1) for workload in SHORT]
        for workload, others, rounds in plan:
            results: Results = defaultdict(list)
            bandwidth = 0.0
            for _ in range(rounds):
                bandwidth = max(bandwidth, float(subprocess.check_output([probe, str(threads)])))
                for engine in (ours, *others):
                    measurement = engine.measure(workload.prompts(text), workload.steps).result()
                    results[measurement.engine].append(measurement)
            print(f"\n{workload}; memory reads at up to {bandwidth / 1e9:.1f} GB/s")
            _print_table(workload, results, bandwidth / workload.bytes_per_step(sizing))
        _side_by_side([ours, twin], SINGLE.prompts(text), options.rounds)

    prompts = LONG.prompts(text) + BATCHED.prompts(text[::-1])
    footprint.report(model, prompts, _block_bytes(sizing))


def _block_bytes(sizing: Sizing) -> int:
    return sum(sizing.layout.ranks[0].block_bytes)


def _print_table(workload: Workload, results: Results, most_steps_per_s: float) -> None:
    print(f"  {'':32}{'prefill':>22}{'decode':>22}  bandwidth  same first token")
    medians, expected = [], next(iter(results.values()))[0].first_tokens
    for name, rounds in results.items():
        prefill, decode = [m.prefill_speed for m in rounds], [m.decode_speed for m in rounds]
        share = median(decode) / workload.batch / most_steps_per_s
        same = sum(a == b for a, b in zip(rounds[0].first_tokens, expected, strict=True))
        speeds = f"{_spread(prefill):>22}{_spread(decode):>22}"
        print(f"  {name:32}{speeds}{share:11.0%}  {same} of {workload.batch}")
        medians.append((median(prefill), median(decode)))
    ratios = (ours / max(others) for ours, *others in zip(*medians, strict=True))
    print(f"  {'disagg over the best other':32}", *(f"{r:20.2f}x" for r in ratios), flush=True)


def _side_by_side(engines: list[EngineProcess], prompts: Tokens, rounds: int) -> None:
    """Two workers that each want every core should together do as much as one does alone."""
    print(f"\nWorkers on the same cores, speeds added up: {SINGLE}")
    totals: dict[int, list[tuple[float, float]]] = {1: [], 2: []}
    for count in [*totals] * rounds:
        running = [engine.measure(prompts, SINGLE.steps) for engine in engines[:count]]
        done = [future.result() for future in running]
        totals[count].append(
            (sum(m.prefill_speed for m in done), sum(m.decode_speed for m in done))
        )
    for count, speeds in totals.items():
        cells = "".join(f"{_spread(list(column)):>22}" for column in zip(*speeds, strict=True))
        print(f"  {f'{count} busy':32}{cells}", flush=True)


def _spread(values: list[float]) -> str:
    return f"{median(values):.1f} ({min(values):.0f}-{max(values):.0f})"


def _build_bandwidth_probe(folder: Path) -> Path:
    program, source = folder / "bandwidth", Path(__file__).with_name("bandwidth.cpp")
    subprocess.run(
        [*compiler(), "-std=c++17", "-O2", "-pthread", source, "-o", program], check=True
    )
    return program


def _processor() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else "an unnamed processor"


if __name__ == "__main__":
    main()
