"""The time to first token of a long prompt that comes back after every worker has restarted."""

import os
import random
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

from benchmarks.figures import Finding, Options, Spread, Table, Target
from benchmarks.scale.client import complete
from tests.support.deployment import Deployment, deploy
from tests.support.traffic import metric

PROMPT_TOKENS = 4000
# Each round restarts the workers, and each prompt comes back once in each round.
PROMPTS = 4
# Not /tmp, which may be memory.
PARENT = Path(".cache")
_TOKEN_IDS = range(1000, 40000)


class Answer(NamedTuple):
    first_token_s: float
    cached_tokens: int
    text: str


def run(options: Options, prompt_tokens: int = PROMPT_TOKENS) -> Iterator[Finding]:
    name, model = next(iter(options.models.items()))
    prompts = [random.Random(seed).choices(_TOKEN_IDS, k=prompt_tokens) for seed in range(PROMPTS)]
    PARENT.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=PARENT.resolve()) as folder,
        deploy(model, settings={"engine.kvCache.disk.path": folder}) as fleet,
    ):
        computed, rounds = _ask_all(fleet, model, prompts), []
        fleet.wait_for(lambda: not _pending(fleet))
        for _ in range(options.rounds):
            _kill_all_workers(fleet)
            _drop_from_page_cache(Path(folder))
            rounds.append(_ask_all(fleet, model, prompts))
    if any([a.text for a in each] != [a.text for a in computed] for each in rounds):
        raise SystemExit("the disk tier changed an answer")
    computed_s = Spread.of(answer.first_token_s for answer in computed)
    restored_s = Spread.of(median(a.first_token_s for a in each) for each in rounds)
    speed_up = Spread.of(computed_s.median / each for each in restored_s.values)
    spread = (max(speed_up.values) - min(speed_up.values)) / speed_up.median
    every_s = [answer.first_token_s for each in rounds for answer in each]
    yield Target("First token from disk after a restart, sooner by", speed_up, "at least", 10)
    yield Target("Its spread over the rounds", Spread.of([100 * spread]), "at most", 10, "%")
    yield Table(
        f"{name}: {PROMPTS} prompts of {prompt_tokens} tokens are computed, and come back each "
        "time that both workers have been killed, and the files dropped from the page cache with "
        "posix_fadvise. A round's figure is the median of its prompts.",
        ("", "Fewest cached tokens", "First token, ms", "Its 90th percentile, ms"),
        [
            ("Computed", min(a.cached_tokens for a in computed), computed_s * 1e3, ""),
            (
                "From disk",
                min(answer.cached_tokens for each in rounds for answer in each),
                restored_s * 1e3,
                quantiles(every_s, n=10, method="inclusive")[-1] * 1e3,
            ),
        ],
    )


def _ask_all(fleet: Deployment, model: Path, prompts: list[list[int]]) -> list[Answer]:
    complete(fleet, model, random.choices(_TOKEN_IDS, k=8))  # A first request's one-off costs.
    answers = []
    for prompt in prompts:
        started = time.perf_counter()
        reply = complete(fleet, model, prompt)
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        answers.append(Answer(time.perf_counter() - started, cached, reply["choices"][0]["text"]))
    return answers


def _pending(fleet: Deployment) -> float:
    return sum(metric(w["probes"], "disagg_worker_disk_pending_blocks") for w in fleet.workers())


def _kill_all_workers(fleet: Deployment) -> None:
    old = {worker["pid"] for worker in fleet.workers()}
    for pid in old:
        os.kill(pid, signal.SIGKILL)

    def all_are_back() -> bool:
        status = fleet.status()
        new = {w["pid"] for w in status["workers"] if w["state"] == "ready"} - old
        return len(new) == len(old) and status["state"] == "ready"

    fleet.wait_for(all_are_back)


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file)  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
