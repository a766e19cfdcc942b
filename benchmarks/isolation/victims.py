"""A running stream and a few small requests beside each load, all from the load's own address."""

import asyncio
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.figures import Finding, Spread, Table, Target
from benchmarks.isolation import loads
from benchmarks.isolation.loads import Body
from benchmarks.serving.client import settle
from disagg_api.spec.engine import DEFAULT_BATCH_TOKENS
from tests.support.deployment import deploy

USUAL_GAPS = 60
# When the small requests are sent, after the load. The stream is watched until the last's token.
VICTIMS_AT_S = (0.5, 2.0, 3.5)
CACHED = loads.prompt(1000)


def _hello() -> Body:
    return loads.chat("Hello", 1)


class Load(NamedTuple):
    name: str
    bodies: Callable[[], list[Body]]
    victim: Callable[[], Body] = _hello


LOADS = (
    Load("5 prompts of 8,000 tokens", lambda: [loads.prompt(8000, 100) for _ in range(5)]),
    Load("A chat with n 128", lambda: [loads.many_choices(4000)]),
    Load("3 chats with n 128", lambda: [loads.many_choices(4000) for _ in range(3)]),
    Load(
        "18 prompts of 2,000; a 5-token victim",
        lambda: [loads.prompt(2000) for _ in range(18)],
        lambda: loads.prompt(5),
    ),
    Load(
        "18 prompts of 2,000; a cached victim",
        lambda: [loads.prompt(2000) for _ in range(18)],
        lambda: CACHED,
    ),
    Load(
        "60 prompts of 30 tokens; a victim with another `user`",
        lambda: [loads.prompt(30) for _ in range(60)],
        lambda: _hello() | {"user": "victim"},
    ),
    Load("2 bodies of 128 prompts to truncate", lambda: [loads.truncated_prompts() for _ in "ab"]),
    Load(
        "12 slow regexes; a guided victim",
        lambda: [loads.slow_regex() for _ in range(12)],
        lambda: loads.chat("Hello", 1, guided_choice=["red", "green", str(time.time())]),
    ),
    Load("A refused body of 7 MB", lambda: [loads.chat(loads.words(7 << 20), 1)]),
    Load(
        "2 prompts of 2,000 to score",
        lambda: [loads.prompt(2000) | {"prompt_logprobs": 5} for _ in "ab"],
    ),
)


class Harm(NamedTuple):
    first_token_s: float
    usual_gap_s: float
    longest_gap_s: float


def run(model: Path, rounds: int) -> Iterator[Finding]:
    with deploy(
        model, settings={"router.requestLog": "none", "router.split": "auto"}
    ) as deployment:
        steps, *harms = zip(
            *(uvloop.run(_round(deployment.url)) for _ in range(rounds)), strict=True
        )
    step_s, rows = Spread.of(steps), []
    for load, each in zip(LOADS, harms, strict=True):
        first_s, usual_s, longest_s = map(Spread.of, zip(*each, strict=True))
        rows.append((load.name, first_s, usual_s * 1000, longest_s * 1000, longest_s / usual_s))
    name, first_s, *_ = max(rows, key=lambda row: row[1].median)
    yield Target(
        f"A victim's first token, at worst ({name})",
        first_s,
        "at most",
        round(1 + step_s.median, 2),
        "s",
    )
    name, *_, ratio = max(rows, key=lambda row: row[-1].median)
    yield Target(f"A stream's longest gap over its usual, at worst ({name})", ratio, "at most", 10)
    yield Table(
        f"Beside each load. A prefill step of a lone long prompt takes {step_s} s.",
        ("Load", "Slowest first token, s", "Usual gap, ms", "Longest gap, ms", "Ratio"),
        rows,
    )


async def _round(url: str) -> list[float | Harm]:
    async with loads.session(url) as http:
        for load in LOADS:
            await _first_token_s(http, load.victim())
        step_s = await _step_s(http, loads.prompt(DEFAULT_BATCH_TOKENS))
        return [step_s, *[await _beside(http, load) for load in LOADS]]


async def _step_s(http: aiohttp.ClientSession, body: Body) -> float:
    _, reply = await loads.post(http, *loads.encoded(body | {"return_stats": True}))
    # The last of its chunks is decode's, of one token.
    return reply["stats"]["phases"]["prefill"]["us"] / 1e6 / (reply["stats"]["chunks"] - 1)


async def _beside(http: aiohttp.ClientSession, load: Load) -> Harm:
    bodies, times = list(map(loads.encoded, load.bodies())), []
    await loads.until_idle(http)
    await _first_token_s(http, load.victim())
    settle()

    async def follow_stream() -> None:
        async for at in loads.chunk_times(http, loads.prompt(8, 4000)):
            times.append(at)

    async def victim(delay_s: float) -> float:
        await asyncio.sleep(delay_s)
        return await _first_token_s(http, load.victim())

    async with asyncio.TaskGroup() as tasks:
        background = [tasks.create_task(follow_stream())]
        while len(times) <= USUAL_GAPS:
            await asyncio.sleep(0.01)
        background += [tasks.create_task(loads.post(http, *body)) for body in bodies]
        first_s = max(await asyncio.gather(*map(victim, VICTIMS_AT_S)))
        gaps = [later - earlier for earlier, later in pairwise([*times, time.monotonic()])]
        for task in background:
            task.cancel()
    return Harm(first_s, median(gaps[:USUAL_GAPS]), max(gaps[USUAL_GAPS:]))


async def _first_token_s(http: aiohttp.ClientSession, body: Body) -> float:
    sent_at = time.monotonic()
    first_at, *_ = [at async for at in loads.chunk_times(http, body)]
    return first_at - sent_at
