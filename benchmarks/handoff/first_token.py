"""What the hand-off adds to the time to first token: end to end, and from the request's phases."""

import json
import random
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import Finding, Spread, Table, Target, interleaved
from tests.support.deployment import Deployment, deploy

PROMPT_TOKENS = 2000
MOST_PERCENT = 3
_FURTHER_TOKENS = 8
_WARM_UP_TOKENS = 64
_TOKEN_IDS = range(1000, 40000)


class Times(NamedTuple):
    first_token_ms: float
    # The part of the transfer that computing did not hide.
    transfer_ms: float
    # Decode runs the last prompt token in a step of its own.
    step_ms: float


def run(models: Mapping[str, Path], rounds: int) -> Iterator[Finding]:
    rows = []
    for name, model in models.items():
        with deploy(model, wait=False) as split, deploy(model, prefill=0, wait=False) as unsplit:
            turns = {}
            for title, deployment in {"split": split, "unsplit": unsplit}.items():
                deployment.wait_until_ready()
                _ask(deployment, model, _WARM_UP_TOKENS, count(-1))
                turns[title] = partial(_ask, deployment, model, PROMPT_TOKENS, count())
            times = interleaved(rounds, turns)
        first, transfer, step = map(Spread, zip(*times["split"], strict=True))
        if not all(transfer.values):
            raise SystemExit("a request to the split deployment had no hand-off")
        alone = Spread.of(each.first_token_ms for each in times["unsplit"])
        added = Spread.of(100 * (ratio - 1) for ratio in (first / alone).values)
        direct = Spread.of(
            100
            * (each.transfer_ms + each.step_ms)
            / (each.first_token_ms - each.transfer_ms - each.step_ms)
            for each in times["split"]
        )
        title = f"{name}: added to the first token at {PROMPT_TOKENS:,} tokens"
        yield Target(f"{title}, split against unsplit", added, "at most", MOST_PERCENT, "%")
        yield Target(f"{title}, by the request's own phases", direct, "at most", MOST_PERCENT, "%")
        rows.append((name, alone, first, transfer, step))
    yield Table(
        f"Milliseconds to the first token after {PROMPT_TOKENS:,} prompt tokens.",
        ("Model", "Unsplit", "Split", "Of which transfer", "Of which decode's own step"),
        rows,
    )


def _ask(deployment: Deployment, model: Path, prompt_tokens: int, seeds: Iterator[int]) -> Times:
    body = {
        "model": str(model),
        "prompt": random.Random(str(next(seeds))).choices(_TOKEN_IDS, k=prompt_tokens),
        "max_tokens": 1 + _FURTHER_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "return_stats": True,
    }
    with deployment.open_completion(body) as reply:
        phases = json.load(reply)["stats"]["phases"]
    ms = {phase: stretch["us"] / 1000 for phase, stretch in phases.items()}
    decode_ms, _ = ms.pop("decode"), ms.pop("reply", 0)
    return Times(sum(ms.values()), ms.get("transfer", 0), decode_ms / _FURTHER_TOKENS)
