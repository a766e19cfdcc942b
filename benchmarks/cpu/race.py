"""Times prefill and decode on engines that take turns."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.cpu import openvino_peer
from benchmarks.cpu.checkpoints import Precision
from benchmarks.cpu.engines import Disagg, EngineProcess, LlamaCpp, Tokens
from benchmarks.cpu.limits import Probe, Work
from benchmarks.figures import Spread, interleaved
from disagg_worker.utils.resources import usable_cores

OURS, OPENVINO, LLAMA_CPP = "disagg", "OpenVINO", "llama.cpp"
_FLASH_ATTENTION = {f"{LLAMA_CPP} with flash attention": True, f"{LLAMA_CPP} without": False}
_RATES = "rates"


@dataclass(frozen=True)
class Workload:
    batch: int
    prompt_tokens: int
    steps: int

    def prompts(self, text: list[int]) -> Tokens:
        length = self.prompt_tokens
        return [text[i * length : (i + 1) * length] for i in range(self.batch)]


SINGLE, BATCHED, LONG = Workload(1, 128, 24), Workload(16, 32, 8), Workload(1, 2000, 12)


@dataclass(frozen=True)
class Race:
    """Tokens a second. A peer that was left out after the first round has only that one."""

    name: str
    speeds: Mapping[str, Spread]
    memory_limit: Spread
    arithmetic_limit: Spread

    @property
    def ours(self) -> Spread:
        return self.speeds[OURS]

    @property
    def ratio(self) -> Spread:
        """Over the fastest peer."""
        rounds = len(self.ours.values)
        whole = (s for name, s in self.speeds.items() if name != OURS and len(s.values) == rounds)
        return self.ours / max(whole, key=lambda spread: spread.median)

    @property
    def shares(self) -> tuple[Spread, Spread]:
        """Percent of memory's limit, and of arithmetic's."""
        return self.ours / self.memory_limit * 100, self.ours / self.arithmetic_limit * 100

    def speed_of(self, peer: str) -> float:
        """In its faster mode."""
        return max(s.median for name, s in self.speeds.items() if name.startswith(peer))


def ours(plain: Path, precision: Precision) -> EngineProcess:
    model = precision.checkpoint(plain)
    return EngineProcess(partial(Disagg, model, usable_cores(), precision.quantization))


@contextmanager
def rivals(plain: Path, precision: Precision) -> Iterator[dict[str, EngineProcess]]:
    assert precision.gguf
    assert precision.openvino
    threads, shim = usable_cores(), llama_cpp.build_shim()
    gguf = llama_cpp.convert(plain, precision.gguf)
    exported = openvino_peer.export(plain, precision.openvino)
    makers = {OPENVINO: partial(openvino_peer.OpenVino, exported, threads, LONG.prompt_tokens)}
    makers |= {n: partial(LlamaCpp, shim, gguf, threads, on) for n, on in _FLASH_ATTENTION.items()}
    engines = {OURS: ours(plain, precision)} | {n: EngineProcess(m) for n, m in makers.items()}
    with ExitStack() as stack:
        yield {name: stack.enter_context(engine) for name, engine in engines.items()}


def warm_up(engines: Mapping[str, EngineProcess], text: list[int]) -> None:
    """Pages the weights in, and lets OpenVINO compile for a prompt and for a batch."""
    for engine in engines.values():
        engine.prefill([text[i : i + 2] for i in range(BATCHED.batch)], 2)
        engine.decode(2)


def races(
    engines: Mapping[str, EngineProcess],
    workload: Workload,
    text: list[int],
    rounds: int,
    work: Work,
    probe: Probe,
) -> tuple[Race, Race]:
    batch, length, steps = workload.batch, workload.prompt_tokens, workload.steps
    prompts, room = workload.prompts(text), steps * rounds
    prefills = {name: partial(each.prefill, prompts, room) for name, each in engines.items()}
    prefills[_RATES] = probe.measure
    prefills[OPENVINO]()  # It compiles by shape.
    if workload == LONG:
        # It takes most of the time, so only the fastest peer goes on after one round.
        prefilled = interleaved(1, prefills)
        fastest = max(set(engines) - {OURS}, key=prefilled.__getitem__)
        kept = {name: prefills[name] for name in (OURS, _RATES, fastest)}
        for name, later in interleaved(rounds - 1, kept).items():
            prefilled[name] += later
    else:
        prefilled = interleaved(rounds, prefills)
    decodes = {name: partial(each.decode, steps) for name, each in engines.items()}
    decoded = interleaved(rounds, decodes | {_RATES: probe.measure})

    def race(name: str, results: dict[str, list], new_tokens: int, context: float) -> Race:
        limits = (work.limits(each, batch, new_tokens, context) for each in results.pop(_RATES))
        speeds = {name: Spread.of(values) for name, values in results.items()}
        return Race(name, speeds, *map(Spread, zip(*limits, strict=True)))

    return (
        race(f"prefill {batch} x {length:,}", prefilled, length, 0),
        race(f"decode {batch} x {length:,}", decoded, 1, length + room / 2),
    )
