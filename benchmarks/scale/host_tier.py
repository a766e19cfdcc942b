"""The time to first token of a prompt that comes back after the pool has evicted it."""

import random
import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import Finding, Spread, Table, interleaved
from benchmarks.scale.client import complete
from tests.support.deployment import Deployment, deploy

PROMPT_TOKENS = 500
POOL_TOKENS = 512
_TOKEN_IDS = range(1000, 40000)


class Answer(NamedTuple):
    first_token_ms: float
    cached_tokens: int
    text: str


def run(name: str, model: Path, rounds: int) -> Iterator[Finding]:
    """Two prompts take turns in a pool that holds one."""
    prompts = [random.Random(seed).choices(_TOKEN_IDS, k=PROMPT_TOKENS) for seed in range(2)]
    small = {"engine.kvCache.maxTokens": POOL_TOKENS}
    tiered = small | {"engine.kvCache.hostTokens": 4 * POOL_TOKENS}
    start = partial(deploy, model, prefill=0, wait=False)
    with start(settings=small) as without, start(settings=tiered) as with_tier:
        turns = {}
        for title, deployment in {"No tier": without, "Host tier": with_tier}.items():
            deployment.wait_until_ready()
            turns[title] = partial(_ask, deployment, model, cycle(prompts))
        interleaved(len(prompts), turns)
        answers = interleaved(rounds, turns)
    if len({tuple(answer.text for answer in each) for each in answers.values()}) > 1:
        raise SystemExit("the host tier changed an answer")
    times = {title: Spread.of(a.first_token_ms for a in each) for title, each in answers.items()}
    yield Table(
        f"{name}: a prompt of {PROMPT_TOKENS} tokens that the pool has evicted comes back.",
        ("", "Cached tokens", "First token, ms", "Speed-up"),
        [
            (title, each[-1].cached_tokens, times[title], times["No tier"] / times[title])
            for title, each in answers.items()
        ],
    )


def _ask(deployment: Deployment, model: Path, prompts: Iterator[list[int]]) -> Answer:
    started = time.perf_counter()
    reply = complete(deployment, model, next(prompts))
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Answer((time.perf_counter() - started) * 1e3, cached, reply["choices"][0]["text"])
