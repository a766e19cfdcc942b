"""Time to first token in conversations, placed by cache and load against in turn.

Each policy has a `disagg router` of its own, and the two share one set of real workers.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from benchmarks.figures import Plot, Spread, Table, Target, interleaved
from disagg_api.rpc import TOKEN_VARIABLE
from disagg_api.spec import Spec
from disagg_api.spec_file import Manifest
from disagg_cli.launcher.ports import Ports
from tests.support.deployment import DISAGG, Deployment
from tests.support.http_load import answer, body, connect, stream
from tests.support.workers import TOKEN, worker_process

# A fixed split, so that the policy is all that differs.
ROUTERS = {name: {"placement": name, "split": "always"} for name in ("cacheAndLoad", "roundRobin")}
ROLES = ["prefill"] * 4 + ["decode"] * 2
CONVERSATIONS, TURNS, AT_ONCE = 3, 8, 2
FIRST_MESSAGE_TOKENS, LATER_MESSAGE_TOKENS, ANSWER_TOKENS = (150, 250), (10, 30), 4
PASSER_BY = body("model", [1000], 1)


class Turn(NamedTuple):
    number: int
    first_token_s: float
    answer: list[int]


class Round(NamedTuple):
    turns: list[Turn]
    computed_tokens: int


FIGURES = {
    "First token, mean (ms)": lambda r: 1e3 * fmean(t.first_token_s for t in r.turns),
    "First token, median (ms)": lambda r: 1e3 * median(t.first_token_s for t in r.turns),
    "Tokens computed by prefill": lambda r: r.computed_tokens,
}


def run(options):
    results = {name: measure(folder, options.rounds) for name, folder in options.models.items()}

    def figure(name, model, policy):
        return Spread.of(map(FIGURES[name], results[model][policy]))

    def on_turn(number, model, policy):
        return Spread.of(
            1e3 * fmean(turn.first_token_s for turn in each.turns if turn.number == number)
            for each in results[model][policy]
        )

    runs = list(itertools.product(results, ROUTERS))
    yield Table(
        f"{CONVERSATIONS} conversations of {TURNS} turns, on {ROLES.count('prefill')} prefill and "
        f"{ROLES.count('decode')} decode workers",
        ["Model", "Policy", *FIGURES],
        [[*each, *(figure(name, *each) for name in FIGURES)] for each in runs],
    )
    yield Plot(
        "placement",
        "Time to first token, turn by turn",
        "Turn",
        "Mean (ms)",
        {", ".join(each): {n + 1: on_turn(n, *each) for n in range(TURNS)} for each in runs},
    )
    for model in results:
        mean = functools.partial(figure, "First token, mean (ms)", model)
        name = f"Mean time to first token in conversations, against round-robin, {model}"
        yield Target(name, mean("cacheAndLoad") / mean("roundRobin"), "at most", 0.5)


def measure(model, rounds):
    with routers_for(model) as routers:
        seeds = {policy: itertools.count() for policy in routers}

        def one_round(policy):
            return asyncio.run(converse(routers[policy], next(seeds[policy]), salt=policy))

        asyncio.run(warm_up(routers["roundRobin"]))
        results = interleaved(rounds, {p: functools.partial(one_round, p) for p in routers})
    ours, *others = ([[t.answer for t in r.turns] for r in each] for each in results.values())
    assert all(answers == ours for answers in others), "placement changed a token"
    return results


async def converse(router, seed, salt):
    """The turns come in a random order. Before each, a random number of one-token requests moves a
    rotation on, so that it is as likely to come back to a conversation's worker as to any other.
    The salt keeps one policy from finding what another has left in the caches."""
    rng = random.Random(seed)
    order = rng.sample(range(CONVERSATIONS), CONVERSATIONS * TURNS, counts=[TURNS] * CONVERSATIONS)
    sizes = [FIRST_MESSAGE_TOKENS] + [LATER_MESSAGE_TOKENS] * (TURNS - 1)
    messages = [[_text(rng, rng.randint(*s)) for s in sizes] for _ in range(CONVERSATIONS)]
    histories, turns = [[] for _ in messages], [[] for _ in messages]
    talking = [asyncio.Lock() for _ in messages]
    upcoming = iter([(who, rng.randrange(ROLES.count("prefill"))) for who in order])

    async def take_turns(http):
        for who, passers_by in upcoming:
            async with talking[who]:
                await asyncio.gather(*(answer(http, PASSER_BY) for _ in range(passers_by)))
                number = len(turns[who])
                histories[who] += messages[who][number]
                turns[who].append(await ask(http, number, histories[who], salt))
                histories[who] += turns[who][-1].answer

    async with connect(router) as http:
        before = await computed_by_prefill(http)
        await asyncio.gather(*(take_turns(http) for _ in range(AT_ONCE)))
        return Round(list(itertools.chain(*turns)), await computed_by_prefill(http) - before)


async def computed_by_prefill(http):
    async with http.get("/status/load") as response:
        workers = (await response.json())["workers"]
    prefills = (each["work"] for each in workers if each["role"] == "prefill")
    return sum(work["prompts"]["prompt_tokens"] for work in prefills)


async def warm_up(router):
    """In turn, so that every worker has run before anything is timed."""
    rng = random.Random("warm-up")
    async with connect(router) as http:
        await asyncio.gather(*(ask(http, 0, _text(rng, 32), "warm-up") for _ in ROLES))


async def ask(http, number, prompt, salt):
    request = body("model", prompt, ANSWER_TOKENS) | {"cache_salt": salt}
    started = time.perf_counter()
    arrivals = [(time.perf_counter(), token) async for token in stream(http, request)]
    return Turn(number, arrivals[0][0] - started, [token for _, token in arrivals])


def _text(rng, count):
    return [rng.randrange(1000, 40000) for _ in range(count)]


@contextlib.contextmanager
def routers_for(model):
    engine = {"threads": 1, "maxSeqLen": 1024, "kvCache": {"maxTokens": 8192}}
    spec = {"model": {"name": str(model), "servedName": "model"}, "engine": engine}
    quiet = {"DISAGG_LOG_LEVEL": "warning"}
    with contextlib.ExitStack() as stack:
        folder, flags = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for index, role in enumerate(ROLES):
            process = worker_process(folder / str(index), spec, flags=[f"--role={role}"], env=quiet)
            flags.append(f"--worker={role}={stack.enter_context(process).address}")
        routers = {
            name: stack.enter_context(_router(folder / name, spec | {"router": settings}, flags))
            for name, settings in ROUTERS.items()
        }
        for router in routers.values():
            router.wait_for(lambda router=router: router.status()["state"] == "ready")
        yield routers


@contextlib.contextmanager
def _router(path, spec, flags):
    file, log_path = path.with_suffix(".json"), path.with_suffix(".log")
    file.write_text(Manifest("bench", None, Spec.model_validate(spec)).as_json())
    with Ports() as ports, log_path.open("w") as log:
        port = ports.reserve("127.0.0.1")
        command = [*DISAGG, "router", f"-f{file}", f"--port={port}", *flags]
        environment = os.environ | {TOKEN_VARIABLE: TOKEN}
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:
            router = Deployment(process, log_path)
            router.url = f"http://127.0.0.1:{port}"
            try:
                yield router
            except BaseException:
                print(router.log)
                raise
            finally:
                process.kill()
