"""The `cpu` section: prefill and decode beside llama.cpp, int8 weights, and a worker's footprint.

The engines get the same weights, prompts and cores, and take turns within each round.
"""

import math
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

from tokenizers import Tokenizer

from benchmarks import footprint, llama_cpp
from benchmarks.engines import Disagg, EngineProcess, LlamaCpp, Tokens, settings_for
from benchmarks.figures import Finding, Options, Plot, Spread, Table, Target, interleaved
from disagg_worker.loader.model_config import ModelConfig
from disagg_worker.loader.sizing import ANY_MEMORY_BYTES, Sizing, estimate
from disagg_worker.ops.cpu.build import compiler
from disagg_worker.ops.cpu.native import usable_paths
from disagg_worker.utils.resources import usable_cores

OURS, MEMORY = "disagg", "memory"
FLASH_ATTENTION = {"on": True, "off": False}
SCORED_TOKENS = 1024


@dataclass(frozen=True)
class Workload:
    batch: int
    prompt_tokens: int
    steps: int

    def prompts(self, text: list[int]) -> Tokens:
        length = self.prompt_tokens
        return [text[i * length : (i + 1) * length] for i in range(self.batch)]

    def bytes_per_step(self, sizing: Sizing) -> float:
        """What a decode step must read: every weight, and each sequence's KV."""
        context = self.prompt_tokens + self.steps / 2
        blocks = self.batch * context / sizing.layout.block_tokens
        return sizing.weight_bytes + blocks * _block_bytes(sizing)


SINGLE, BATCHED, LONG = Workload(1, 128, 24), Workload(16, 32, 8), Workload(1, 2000, 12)


@dataclass(frozen=True)
class Race:
    """Tokens a second, beside llama.cpp in its faster mode."""

    step: str
    workload: Workload
    ours: Spread
    theirs: Spread
    mode: str
    # What memory allows, where that is the limit.
    limit: Spread | None = None

    @classmethod
    def of(cls, step: str, workload: Workload, speeds: Mapping[str, list[float]]) -> "Race":
        spreads = {name: Spread.of(values) for name, values in speeds.items()}
        ours, limit = spreads.pop(OURS), spreads.pop(MEMORY, None)
        mode = max(spreads, key=lambda name: spreads[name].median)
        return cls(step, workload, ours, spreads[mode], mode, limit)

    @property
    def ratio(self) -> Spread:
        return self.ours / self.theirs

    def __str__(self) -> str:
        tokens, batch = f"{self.workload.prompt_tokens:,} tokens", self.workload.batch
        if self.step == "decode":
            return f"decode at batch {batch} after {tokens}"
        return f"prefill of {tokens}" if batch == 1 else f"prefill of {batch} x {tokens}"


@dataclass(frozen=True)
class Bench:
    model: Path
    rounds: int
    shim: Path
    bandwidth_probe: Path

    @property
    def text(self) -> list[int]:
        """Prose with some code, from Python's own manual."""
        tokenizer = Tokenizer.from_file(str(self.model / "tokenizer.json"))
        return list(tokenizer.encode(topics["compound"]).ids)

    def sizing(self, quantization: str = "none") -> Sizing:
        settings = settings_for(self.model, usable_cores(), quantization)
        blueprint = ModelConfig.read(settings.speculation, self.model)
        return estimate(settings, blueprint, ANY_MEMORY_BYTES)

    @contextmanager
    def engines(self, quantization: str, gguf_type: str) -> Iterator[dict[str, EngineProcess]]:
        gguf, threads = llama_cpp.convert(self.model, gguf_type), usable_cores()
        makers = {OURS: partial(Disagg, self.model, threads, quantization)} | {
            mode: partial(LlamaCpp, self.shim, gguf, threads, is_on)
            for mode, is_on in FLASH_ATTENTION.items()
        }
        with ExitStack() as stack, ThreadPoolExecutor() as starter:
            engines = {name: stack.enter_context(EngineProcess(m)) for name, m in makers.items()}
            prompt = self.text[:4]
            # Loads them, and pages their weights in.
            list(starter.map(lambda engine: engine.prefill([prompt], 1), engines.values()))
            yield engines

    def races(
        self, engines: Mapping[str, EngineProcess], workload: Workload, sizing: Sizing
    ) -> tuple[Race, Race]:
        prompts, steps = workload.prompts(self.text), workload.steps
        prefills = {name: partial(each.prefill, prompts, steps) for name, each in engines.items()}
        # Prefill takes most of the time, so the slower mode is left out after one round.
        first = interleaved(1, prefills)
        kept = (Race.of("prefill", workload, first).mode, OURS)
        rest = interleaved(self.rounds - 1, {name: prefills[name] for name in kept})
        prefill = Race.of("prefill", workload, {name: first[name] + rest[name] for name in kept})
        decodes: dict[str, Callable[[], float]] = {
            name: partial(each.decode, steps) for name, each in engines.items()
        }
        if workload.batch == 1:
            decodes[MEMORY] = lambda: self._bandwidth() / workload.bytes_per_step(sizing)
        return prefill, Race.of("decode", workload, interleaved(self.rounds, decodes))

    def _bandwidth(self) -> float:
        return float(subprocess.check_output([self.bandwidth_probe, str(usable_cores())]))


def run(options: Options) -> Iterator[Finding]:
    plain: dict[str, list[Race]] = {}
    int8: dict[str, list[Race]] = {}
    accuracy = []
    with tempfile.TemporaryDirectory() as folder:
        tools = llama_cpp.build_shim(), _build_bandwidth_probe(Path(folder))
        benches = {name: Bench(m, options.rounds, *tools) for name, m in options.models.items()}
        for name, bench in benches.items():
            text, plain[name], agreed = bench.text[: SCORED_TOKENS + 1], [], []
            with bench.engines("none", "bf16") as engines:
                for workload in (SINGLE, BATCHED, LONG):
                    plain[name] += bench.races(engines, workload, bench.sizing())
                    firsts = (engines[each].first_tokens() for each in (OURS, "off"))
                    agreed += [ours == theirs for ours, theirs in zip(*firsts, strict=True)]
                exact = engines[OURS].predict(text)
            with bench.engines("int8", "q8_0") as engines:
                int8[name] = [*bench.races(engines, SINGLE, bench.sizing("int8"))]
                rounded = engines[OURS].predict(text)
            same = fmean(a.best_token == b.best_token for a, b in zip(exact, rounded, strict=True))
            perplexities = (math.exp(-fmean(p.logprob for p in each)) for each in (exact, rounded))
            cells = (*(f"{value:.3f}" for value in perplexities), f"{same:.1%}")
            accuracy.append([name, f"{sum(agreed)} of {len(agreed)}", *cells])
    yield from _targets(plain)
    yield _speeds(f"bfloat16 on the `cpu-{usable_paths()[0]}` kernels", plain)
    yield Plot(
        "cpu",
        "Speed over llama.cpp's, in bfloat16",
        "",
        "times as fast",
        {name: {_short(race): race.ratio for race in races} for name, races in plain.items()},
    )
    yield _speeds("`model.quantization: int8`, beside llama.cpp's Q8_0", int8)
    yield Table(
        f"Accuracy. Perplexity and best tokens are over {SCORED_TOKENS:,} tokens of text",
        [
            "Model",
            "First token as llama.cpp's",
            "Perplexity, bfloat16",
            "Perplexity, int8",
            "int8's best token as bfloat16's",
        ],
        accuracy,
    )
    name, bench = next(iter(benches.items()))
    prompts = LONG.prompts(bench.text) + BATCHED.prompts(bench.text[::-1])
    yield from footprint.report(name, bench.model, prompts, _block_bytes(bench.sizing()))


def _targets(races: Mapping[str, list[Race]]) -> Iterator[Target]:
    for model, own in races.items():
        for race in own:
            label = f"{model}: {race}"
            if race.limit is not None:
                # Either will do, so the second is shown only where it alone is met.
                rival = Target(f"{label}, over llama.cpp", race.ratio, "at least", 1.3)
                share = race.ours / race.limit * 100
                memory = Target(f"{label}, of memory's limit", share, "at least", 90, "%")
                yield memory if memory.is_met and not rival.is_met else rival
            elif race.step == "decode" or race.workload == LONG:
                yield Target(f"{label}, over llama.cpp", race.ratio, "at least", 1.5)


def _speeds(caption: str, races: Mapping[str, list[Race]]) -> Table:
    return Table(
        f"Tokens a second: {caption}",
        ["Model", "Step", OURS, "llama.cpp", "Flash attention", "Ratio", "% of memory's limit"],
        [
            [
                *(model, str(race), race.ours, race.theirs, race.mode, race.ratio),
                "" if race.limit is None else race.ours / race.limit * 100,
            ]
            for model, own in races.items()
            for race in own
        ],
    )


def _short(race: Race) -> str:
    return f"{race.step} {race.workload.batch}x{race.workload.prompt_tokens}"


def _block_bytes(sizing: Sizing) -> int:
    return sum(sizing.layout.ranks[0].block_bytes)


def _build_bandwidth_probe(folder: Path) -> Path:
    program, source = folder / "bandwidth", Path(__file__).with_name("bandwidth.cpp")
    subprocess.run(
        [*compiler(), "-std=c++17", "-O2", "-pthread", source, "-o", program], check=True
    )
    return program
