"""Each quantized format beside our own bfloat16: its speed, and what rounding costs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from benchmarks.cpu import race
from benchmarks.cpu.checkpoints import BFLOAT16, INT8, PRECISIONS, Precision
from benchmarks.cpu.engines import Disagg
from benchmarks.cpu.race import BATCHED, LONG, SINGLE
from benchmarks.figures import Finding, Options, Spread, Table, Target, interleaved
from disagg_worker.utils.resources import usable_cores

WINDOWS, WINDOW_TOKENS = 4, 512


def report(options: Options, text: list[int]) -> Iterator[Finding]:
    name, model = list(options.models.items())[-1]
    yield from _speeds(name, model, text, options.rounds)
    rows = []
    for name, model in options.models.items():
        measured = PRECISIONS if not rows else (BFLOAT16, INT8)
        scores = {each: _score(model, each, text) for each in measured}
        cost = Spread((100 * (scores[INT8][1] / scores[BFLOAT16][1] - 1),))
        yield Target(f"{name}: int8's perplexity over bfloat16's", cost, "at most", 1, "%")
        rows += [
            [name, each.name, f"{exact:.3f}", f"{rounded:.3f}", f"{error:.2%}", f"{same:.1%}"]
            for each, (exact, rounded, error, same) in scores.items()
        ]
    yield Table(
        f"What rounding activations costs, over {WINDOWS * WINDOW_TOKENS:,} tokens",
        [
            "Model",
            "Weights",
            "Perplexity in float32",
            "As served",
            "Logit error",
            "Same best token",
        ],
        rows,
    )


def _speeds(name: str, model: Path, text: list[int], rounds: int) -> Iterator[Finding]:
    ratios: dict[str, dict[str, Spread]] = {}
    with ExitStack() as stack:
        engines = {each.name: stack.enter_context(race.ours(model, each)) for each in PRECISIONS}
        race.warm_up(engines, text)
        for workload in (SINGLE, BATCHED, LONG):
            prompts, steps = workload.prompts(text), workload.steps
            calls = {"prefill": lambda e, p=prompts, s=steps: e.prefill(p, s * rounds)}
            if workload != LONG:
                calls["decode"] = lambda engine, steps=steps: engine.decode(steps)
            for step, call in calls.items():
                speeds = interleaved(rounds, {n: partial(call, e) for n, e in engines.items()})
                plain = Spread.of(speeds.pop(BFLOAT16.name))
                label = f"{step} {workload.batch} x {workload.prompt_tokens:,}"
                ratios[label] = {each: Spread.of(own) / plain for each, own in speeds.items()}
    prefills = {label: own[INT8.name] for label, own in ratios.items() if "prefill" in label}
    for label, ratio in prefills.items():
        yield Target(f"{name}: int8 over bfloat16, {label}", ratio, "at least", 1.5)
    cells = ((r, f"{each}, {label}") for label, own in ratios.items() for each, r in own.items())
    worst, where = min(cells, key=lambda cell: cell[0].median)
    yield Target(f"{name}: the slowest format over bfloat16 ({where})", worst, "at least", 1)
    yield Table(
        f"Speed over our own bfloat16, on {name}",
        ["Weights", *ratios],
        [[each, *(f"{own[each].median:.2f}" for own in ratios.values())] for each in speeds],
    )


def _score(plain: Path, precision: Precision, text: list[int]) -> tuple[float, float, float, float]:
    """Perplexity with float32 activations and as served, the logit error, and agreement."""
    load = partial(Disagg, precision.checkpoint(plain), usable_cores(), precision.quantization)
    engines = load(dtype="float32"), load()
    losses: tuple[list[float], list[float]] = ([], [])
    errors, same = [], []
    for start in range(0, WINDOWS * WINDOW_TOKENS, WINDOW_TOKENS):
        *given, last = text[start : start + WINDOW_TOKENS + 1]
        exact, rounded = both = [engine.logits(given) for engine in engines]
        following = torch.tensor([*given[1:], last])
        for own, logits in zip(losses, both, strict=True):
            own.append(float(cross_entropy(torch.from_numpy(logits).double(), following)))
        errors.append(float(np.abs(rounded - exact).max() / np.abs(exact).max()))
        same.append(float((rounded.argmax(1) == exact.argmax(1)).mean()))
    return math.exp(fmean(losses[0])), math.exp(fmean(losses[1])), max(errors), fmean(same)
