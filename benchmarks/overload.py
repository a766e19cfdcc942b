"""Ten times the capacity, for minutes on end: refusals, throughput and memory.

First, rounds of a full batch with no queue take turns with rounds of overload, since a shared
machine's speed drifts by more than the difference between them. Then the overload goes on unbroken.
"""

import argparse
import asyncio
import random
import statistics
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import psutil

from tests.support.deployment import deploy
from tests.support.http_load import RefusedError, body, connect, stream
from tests.support.models import REAL_MODEL

PROMPT_TOKENS = 32
MEAN_ANSWER_TOKENS = 32
OVERLOAD = 10
# The default batch size. Half as many clients get less done.
CLIENTS = 64
WARM_UP_S = 8
ROUND_S = 16
# The pool fills within the first minute, so what grows after that is a leak.
SETTINGS = {"engine.kvCache.maxTokens": 8192, "router.maxQueue": 64}


@dataclass
class Load:
    http: object
    rng: random.Random
    tokens: int = 0
    served: int = 0
    refusal_times_s: list = field(default_factory=list)
    failures: list = field(default_factory=list)

    async def request(self):
        prompt = [self.rng.randrange(1000, 40000) for _ in range(PROMPT_TOKENS)]
        length = self.rng.randint(MEAN_ANSWER_TOKENS // 2, MEAN_ANSWER_TOKENS * 3 // 2)
        started = time.monotonic()
        try:
            async for _ in stream(self.http, body(REAL_MODEL, prompt, length)):
                self.tokens += 1
            self.served += 1
        except RefusedError as error:
            if error.status == 429 and error.retry_after:
                self.refusal_times_s.append(time.monotonic() - started)
            else:
                self.failures.append(str(error))

    async def client(self):
        while True:
            await self.request()

    async def arrivals(self, per_second):
        due = time.monotonic()
        async with asyncio.TaskGroup() as requests:
            while True:
                due += self.rng.expovariate(per_second)
                await asyncio.sleep(due - time.monotonic())
                requests.create_task(self.request())

    async def tokens_per_s(self, over_s):
        before, started = self.tokens, time.monotonic()
        await asyncio.sleep(over_s)
        return (self.tokens - before) / (time.monotonic() - started)


@asynccontextmanager
async def running(*work):
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.sleep(WARM_UP_S)
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def one_round(load, fleet, *work):
    """Tokens a second, and the cores that the router and this load generator took meanwhile."""
    others = (psutil.Process(fleet.router_pid()), psutil.Process())
    async with running(*work):
        for process in others:
            process.cpu_percent()
        rate = await load.tokens_per_s(ROUND_S)
        return rate, *(process.cpu_percent() / 100 for process in others)


async def compare(load, fleet, rounds):
    """Returns the requests a second that make the overload."""
    results = {"peak": [], "overload": []}
    for _ in range(rounds):
        results["peak"].append(
            await one_round(load, fleet, *(load.client() for _ in range(CLIENTS)))
        )
        offered = OVERLOAD * max(rate for rate, *_ in results["peak"]) / MEAN_ANSWER_TOKENS
        results["overload"].append(await one_round(load, fleet, load.arrivals(offered)))
    means = {}
    for name, measured in results.items():
        means[name], router, generator = map(statistics.mean, zip(*measured, strict=True))
        each = ", ".join(f"{rate:.0f}" for rate, *_ in measured)
        print(
            f"{name}: {means[name]:.0f} tokens/s ({each}); "
            f"cores for the router {router:.2f}, and for the load {generator:.2f}"
        )
    share = means["overload"] / means["peak"]
    print(f"at {offered:.0f} requests/s, {share:.0%} of the peak (target 90%)", flush=True)
    return offered


def memory_mb(fleet):
    found = {worker["pid"]: worker["role"] for worker in fleet.workers()}
    found[fleet.router_pid()] = "router"
    return {found[p.pid]: p.memory_info().rss / 1e6 for p in fleet.processes() if p.pid in found}


async def main(minutes, rounds):
    with deploy(REAL_MODEL, settings=SETTINGS) as fleet:
        async with connect(fleet) as http:
            load, pids = Load(http, random.Random(0)), {p.pid for p in fleet.processes()}
            async with running(load.arrivals(await compare(load, fleet, rounds))):
                for minute in range(1, minutes + 1):
                    rate = await load.tokens_per_s(60)
                    memory = ", ".join(f"{k} {mb:.1f} MB" for k, mb in memory_mb(fleet).items())
                    print(f"minute {minute}: {rate:.0f} tokens/s; {memory}", flush=True)
            assert pids == {p.pid for p in fleet.processes()}, "a process was restarted"

    cuts_ms = [1000 * cut for cut in statistics.quantiles(load.refusal_times_s, n=100)]
    print(f"{load.served} served, {len(load.failures)} failed")
    print(
        f"{len(load.refusal_times_s)} got 429 with Retry-After, in {cuts_ms[49]:.1f} ms at the "
        f"median and {cuts_ms[98]:.1f} ms at p99"
    )
    assert not load.failures, load.failures[:5]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    asyncio.run(main(options.minutes, options.rounds))
