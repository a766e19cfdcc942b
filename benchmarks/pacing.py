"""The time between one stream's tokens, first alone and then while long prompts arrive."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count, pairwise
from statistics import median
from typing import NamedTuple

import uvloop

from benchmarks.figures import Finding, Options, Plot, Spread, Table, Target, interleaved
from benchmarks.serving.client import Server, checked, p99, requests, settle
from benchmarks.serving.servers import DEFAULT, Disagg, Servers, Setup
from disagg_cli.bench import target
from disagg_cli.bench.workload import as_text
from tests.support import http_load

LONG_PROMPT_TOKENS = 1024
LONG_PROMPTS = 2
IDLE_GAPS = 256
# What one set-up's spec asks for, over the idle median.
ASKED = 1.3
_STREAM_PROMPT_TOKENS = 32
_STREAM_TOKENS = 4096
_UNMEASURED_TOKENS = 8


class Gaps(NamedTuple):
    idle_s: list[float]
    loaded_s: list[float]


def measure(server: Server, seed: str) -> Gaps:
    settle()
    return uvloop.run(_measure(server, seed))


async def _measure(server: Server, seed: str) -> Gaps:
    (short,) = requests(1, _STREAM_PROMPT_TOKENS, _STREAM_TOKENS, f"stream {seed}")
    body = http_load.body(server.model, as_text(short.prompt), short.output_tokens)
    async with http_load.connect(server) as http:
        tokens = http_load.stream(http, body)

        async def next_token_at() -> float:
            await anext(tokens)
            return time.perf_counter()

        async def send_long_prompts() -> None:
            for request in requests(LONG_PROMPTS, LONG_PROMPT_TOKENS, 1, f"long {seed}"):
                checked(await target.Target(http, "", server.model).ask(request))

        idle = [await next_token_at() for _ in range(_UNMEASURED_TOKENS + IDLE_GAPS + 1)]
        arriving, loaded = asyncio.create_task(send_long_prompts()), idle[-1:]
        while not arriving.done():
            loaded.append(await next_token_at())
        await arriving
        await tokens.aclose()
    return Gaps(*([b - a for a, b in pairwise(at)] for at in (idle[_UNMEASURED_TOKENS:], loaded)))


def run(options: Options) -> Iterator[Finding]:
    for name, model in options.models.items():
        with Servers(model) as servers:
            idle_ms = 1000 * median(measure(servers[DEFAULT], "idle").idle_s)
            bounds = {
                DEFAULT: 2.0,
                Disagg(time_between_tokens_ms=ASKED * idle_ms): ASKED,
                Disagg(split="always"): None,
                Disagg(prefill=0, step_tokens=2048): None,
            }
            yield from compare(name, servers, bounds, options.rounds)


def compare(
    model: str, servers: Servers, setups: Mapping[Setup, float | None], rounds: int
) -> Iterator[Finding]:
    """Each set-up may have a bound on its p99 over the idle one."""

    def turn(setup: Setup, turns: Iterator[int]) -> Gaps:
        return measure(servers[setup], str(next(turns)))

    runs = interleaved(rounds, {str(each): partial(turn, each, count()) for each in setups})
    idle, loaded = "Idle, p99", "With long prompts, p99"
    figures = {
        "Idle, median": lambda gaps: median(gaps.idle_s),
        idle: lambda gaps: p99(gaps.idle_s),
        "With long prompts, median": lambda gaps: median(gaps.loaded_s),
        loaded: lambda gaps: p99(gaps.loaded_s),
        "The prompts took": lambda gaps: sum(gaps.loaded_s),
    }
    ms = {
        title: {name: Spread.of(map(figure, each)) * 1000 for name, each in runs.items()}
        for title, figure in figures.items()
    }
    ratios = {name: ms[loaded][name] / ms[idle][name] for name in runs}
    for setup, bound in setups.items():
        if bound:
            name = f"{model}: p99 time between tokens under long prompts, over idle ({setup})"
            yield Target(name, ratios[str(setup)], "at most", bound)
    yield Table(
        f"{model}: milliseconds between the tokens of one stream.",
        ("Set-up", *ms, "p99 over idle"),
        [(name, *(column[name] for column in ms.values()), ratios[name]) for name in runs],
    )
    title, series = f"Time between tokens, {model}", {each: ms[each] for each in (idle, loaded)}
    yield Plot(f"between-tokens-{model}", title, "", "Milliseconds", series, log_y=True)
