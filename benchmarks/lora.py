"""What LoRA adapters cost on the CPU, against a worker that has none."""

import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.cpu.engines import Disagg, EngineProcess
from benchmarks.figures import Finding, Options, Spread, Table, Target, interleaved
from disagg_api.spec.lora import Lora
from disagg_worker.core.adapters import LoraLimits
from disagg_worker.core.sequence import NONE, ForwardMode, ScheduledSeq
from disagg_worker.utils.resources import usable_cores
from tests.support.adapters import load_adapters, random_adapter

ADAPTERS, RANK, BATCH = 8, 16, 16
PROMPT_TOKENS, STEPS = 128, 16
# Within a round, the cases take turns this many times.
TURNS = 5
PLAIN, MIXED = "No `model.adapters`", f"{ADAPTERS} adapters"


class Adapted(Disagg):
    """Sequences take the adapters in turn. With none, the slots are there and stay empty."""

    def __init__(self, model: Path, threads: int, adapters: Sequence[Path]) -> None:
        usual = Lora.model_validate({})
        super().__init__(model, threads, lora=LoraLimits(usual.slots, usual.max_rank))
        load_adapters(self._runner, adapters)
        self._slots = range(len(adapters)) or [NONE]
        count = len(self._slots)
        self.begin(count + 1, 1)
        *seqs, last = self.scheduled([[3]] * (count + 1), 0)
        logits = self._runner.forward(ForwardMode.TARGET, [*seqs, replace(last, adapter=NONE)])
        if len({row.tobytes() for row in logits}) != len(adapters) + 1:
            raise RuntimeError("the adapters do not each give logits of their own")

    def scheduled(self, tokens: list[list[int]], start: int) -> list[ScheduledSeq]:
        seqs, slots = super().scheduled(tokens, start), self._slots
        return [replace(seq, adapter=slots[i % len(slots)]) for i, seq in enumerate(seqs)]


def run(options: Options, prompt_tokens: int = PROMPT_TOKENS) -> Iterator[Finding]:
    name, model = next(iter(options.models.items()))
    threads, rng = usable_cores(), random.Random(0)
    prompts = [rng.choices(range(3, 256), k=prompt_tokens) for _ in range(BATCH)]
    with tempfile.TemporaryDirectory() as parent, ExitStack() as stack:
        folders = [
            random_adapter(model, Path(parent, str(seed)), RANK, seed, gain=0.1)
            for seed in range(ADAPTERS)
        ]
        makers = {
            PLAIN: partial(Disagg, model, threads),
            "Slots, and no adapter in use": partial(Adapted, model, threads, []),
            "One adapter": partial(Adapted, model, threads, folders[:1]),
            MIXED: partial(Adapted, model, threads, folders),
        }
        engines = {case: stack.enter_context(EngineProcess(make)) for case, make in makers.items()}
        prefills = {c: partial(each.prefill, prompts, TURNS * STEPS) for c, each in engines.items()}
        decodes = {case: partial(each.decode, STEPS) for case, each in engines.items()}
        interleaved(1, prefills)  # The first pass touches its memory.
        rounds = [
            (interleaved(1, prefills), interleaved(TURNS, decodes)) for _ in range(options.rounds)
        ]
    prefill, decode = (
        {case: Spread.of(median(each[case]) for each in phase) for case in makers}
        for phase in zip(*rounds, strict=True)
    )

    def cost(speeds: dict[str, Spread], case: str) -> Spread:
        return Spread.of(100 * (1 - share) for share in (speeds[case] / speeds[PLAIN]).values)

    title = f"Decode throughput lost to {ADAPTERS} adapters in a batch of {BATCH}"
    yield Target(title, cost(decode, MIXED), "at most", 20, "%")
    yield Table(
        f"{name} in bfloat16 on {threads} threads, with {BATCH} prompts of {prompt_tokens} tokens. "
        f"Each adapter has rank {RANK} in every attention and MLP projection.",
        ("", "Decode, tokens/s", "Lost, %", "Prefill, tokens/s", "Lost, %"),
        [(c, decode[c], cost(decode, c), prefill[c], cost(prefill, c)) for c in makers],
    )
