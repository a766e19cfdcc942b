"""A greedy client alone, on this code and on an earlier commit's."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import uvloop

from benchmarks.figures import Finding, Spread, Table, Target, interleaved
from benchmarks.isolation import loads
from benchmarks.isolation.loads import Body
from benchmarks.serving.client import settle
from tests.support.deployment import deploy
from tests.support.earlier import REPO, python_path, source_of

LOADS: dict[str, Callable[[], list[Body]]] = {
    "3 prompts of 2,000 tokens": lambda: [loads.prompt(2000) for _ in range(3)],
    "A chat with n 128, of 24 tokens each": lambda: [loads.many_choices(24)],
    "128 requests of 16 tokens in and out": lambda: [loads.prompt(16, 16) for _ in range(128)],
}


def run(model: Path, rounds: int, baseline: str) -> Iterator[Finding]:
    settings = {"router.requestLog": "none", "router.split": None}
    serve, rows = partial(deploy, model, settings=settings), []
    with (
        source_of(baseline, REPO / ".cache/baseline") as source,
        serve(env={"PYTHONPATH": python_path(source)}) as earlier,
        serve() as present,
    ):
        urls = {"now": present.url, baseline: earlier.url}
        for url in urls.values():
            _tokens_per_s(url, lambda: [loads.prompt(1800), loads.many_choices(2)])
        for name, bodies in LOADS.items():
            rivals = {key: partial(_tokens_per_s, url, bodies) for key, url in urls.items()}
            now, before = map(Spread.of, interleaved(rounds, rivals).values())
            rows.append((name, now, before, now / before))
    name, *_, ratio = min(rows, key=lambda row: row[-1].median)
    yield Target(
        f"A lone client's throughput over {baseline}'s, at worst ({name})", ratio, "at least", 0.95
    )
    yield Table("Tokens a second, in and out.", ("Load", "Now", f"At {baseline}", "Ratio"), rows)


def _tokens_per_s(url: str, bodies: Callable[[], list[Body]]) -> float:
    async def offer() -> float:
        async with loads.session(url) as http:
            began = time.monotonic()
            replies = await asyncio.gather(*(loads.post(http, *loads.encoded(b)) for b in due))
            return sum(reply["usage"]["total_tokens"] for _, reply in replies) / (
                time.monotonic() - began
            )

    due = bodies()
    settle()
    return uvloop.run(offer())
