"""KV that is not computed twice: a stream's pause when its worker drains, and conversations."""

import asyncio
import itertools
import os
import random
import signal
import time
from statistics import median

from benchmarks.figures import Spread, Table, Target
from tests.support.deployment import deploy
from tests.support.http_load import answer, body, connect, stream
from tests.support.traffic import metric, total

CONTEXT_TOKENS = 6000
# A round's pause is the median of so many drains.
DRAINS = 3
TOKENS_BEFORE_DRAIN, STREAM_TOKENS = 4, 40
CONVERSATIONS, TURNS = 4, 5
MESSAGE_TOKENS, ANSWER_TOKENS = (80, 160), (64, 128)
# The drain's length decides only when a move begins.
SETTINGS = {"engine.drainTimeout": "200ms", "engine.kvCache.maxTokens": 16384}


def run(options):
    name, model = next(iter(options.models.items()))
    with deploy(model, decode=2, settings=SETTINGS) as fleet:
        rounds = range(options.rounds)
        twice = Spread.of(asyncio.run(computed_twice(fleet, model, n)) for n in rounds)
        drains = [asyncio.run(drained(fleet, model, n)) for n in rounds]
    computing, pause, gap = map(Spread.of, zip(*drains, strict=True))
    yield Table(
        f"A stream with a {CONTEXT_TOKENS:,}-token context whose worker drains, on 1 prefill and "
        "2 decode workers",
        ["Model", "Computing the context (s)", "Longest pause (s)", "Usual gap (s)"],
        [[name, computing, pause, gap]],
    )
    yield Target(
        f"Pause on draining, against computing the context, {name}",
        pause / computing,
        "at most",
        0.1,
    )
    yield Target(
        f"Tokens computed twice in {CONVERSATIONS} conversations of {TURNS} turns, {name}",
        twice * 100,
        "at most",
        5,
        "%",
    )


async def drained(fleet, model, seed):
    """Returns the time to compute a context, and a drained stream's longest and usual gap."""
    prompt = _text(random.Random(seed), CONTEXT_TOKENS)
    request, answers, pauses, gaps = body(model, prompt, STREAM_TOKENS), [], [], []
    async with connect(fleet) as http:
        started = time.perf_counter()
        await answer(http, body(model, prompt, 1))
        computing_s = time.perf_counter() - started
        for _ in range(DRAINS):
            tokens, times = await _through_a_drain(fleet, http, request)
            between = [later - earlier for earlier, later in itertools.pairwise(times)]
            answers.append(tokens)
            pauses.append(max(between))
            gaps += between
        assert answers == [await answer(http, request)] * DRAINS, "a move changed a token"
    return computing_s, median(pauses), median(gaps)


async def _through_a_drain(fleet, http, request):
    tokens, times, workers = [], [], fleet.workers("decode")
    fetched = {w["id"]: metric(w["probes"], "disagg_worker_fetched_tokens_total") for w in workers}
    async for token in stream(http, request):
        tokens.append(token)
        times.append(time.perf_counter())
        if len(tokens) == TOKENS_BEFORE_DRAIN:
            workers = await asyncio.to_thread(fleet.workers, "decode")
            heir, victim = sorted(workers, key=lambda worker: worker["requests"])
            os.kill(victim["pid"], signal.SIGTERM)
    moved = metric(heir["probes"], "disagg_worker_fetched_tokens_total") - fetched[heir["id"]]
    assert moved > 0.99 * CONTEXT_TOKENS, f"the successor fetched {moved:g} tokens"

    def is_whole():
        status = fleet.status()
        is_ready = all(each["state"] == "ready" for each in (status, *status["workers"]))
        return is_ready and all(each["pid"] != victim["pid"] for each in status["workers"])

    await asyncio.to_thread(fleet.wait_for, is_whole)
    return tokens, times


async def computed_twice(fleet, model, seed):
    """Returns the share of all computed tokens that some worker had computed before."""

    async def converse(http, number):
        # Every round has the same lengths, and other tokens.
        lengths, words, history = random.Random(number), random.Random(f"{seed} {number}"), []
        for _ in range(TURNS):
            history += _text(words, lengths.randint(*MESSAGE_TOKENS))
            history += await answer(http, body(model, history, lengths.randint(*ANSWER_TOKENS)))
        return len(history) - 1  # The last token is never computed.

    before = total(fleet, None, "computed_tokens")
    async with connect(fleet) as http:
        distinct = await asyncio.gather(*(converse(http, n) for n in range(CONVERSATIONS)))
    return 1 - sum(distinct) / (total(fleet, None, "computed_tokens") - before)


def _text(rng, count):
    return [rng.randrange(1000, 40000) for _ in range(count)]
