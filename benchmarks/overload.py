"""Ten times the capacity, for minutes on end: refusals, throughput and memory.

Capacity is the best rate over several fixed numbers of clients, before the overload and after it.
"""

import argparse
import asyncio
import random
import statistics
import time
from dataclasses import dataclass, field

from tests.support.deployment import deploy
from tests.support.http_load import RefusedError, body, connect, stream
from tests.support.models import REAL_MODEL

PROMPT_TOKENS = 32
MEAN_ANSWER_TOKENS = 32
OVERLOAD = 10
CLIENT_COUNTS = (32, 64)
WARM_UP_S = 10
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


async def stop(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def peak_tokens_per_s(load, over_s):
    rates = []
    for count in CLIENT_COUNTS:
        clients = [asyncio.create_task(load.client()) for _ in range(count)]
        await asyncio.sleep(WARM_UP_S)
        rates.append(await load.tokens_per_s(over_s))
        await stop(clients)
        print(f"{count} clients: {rates[-1]:.0f} tokens/s", flush=True)
    return max(rates)


def memory_mb(fleet):
    found = {worker["pid"]: worker["role"] for worker in fleet.workers()}
    found[fleet.router_pid()] = "router"
    return {found[p.pid]: p.memory_info().rss / 1e6 for p in fleet.processes() if p.pid in found}


async def main(minutes, peak_s):
    with deploy(REAL_MODEL, settings=SETTINGS) as fleet:
        async with connect(fleet) as http:
            load, pids = Load(http, random.Random(0)), {p.pid for p in fleet.processes()}
            peak = await peak_tokens_per_s(load, peak_s)
            offered = OVERLOAD * peak / MEAN_ANSWER_TOKENS
            flood = asyncio.create_task(load.arrivals(offered))
            await asyncio.sleep(WARM_UP_S)
            rates, sizes = [], []
            for minute in range(1, minutes + 1):
                rates.append(await load.tokens_per_s(60))
                sizes.append(memory_mb(fleet))
                memory = ", ".join(f"{name} {size:.1f} MB" for name, size in sizes[-1].items())
                print(f"minute {minute}: {rates[-1]:.0f} tokens/s; {memory}", flush=True)
            await stop([flood])
            peak = max(peak, await peak_tokens_per_s(load, peak_s))
            assert pids == {p.pid for p in fleet.processes()}, "a process was restarted"

    cuts_ms = [1000 * cut for cut in statistics.quantiles(load.refusal_times_s, n=100)]
    print(f"offered {offered:.0f} requests/s; {load.served} served, {len(load.failures)} failed")
    print(
        f"{len(load.refusal_times_s)} got 429 with Retry-After, in {cuts_ms[49]:.1f} ms at the "
        f"median and {cuts_ms[98]:.1f} ms at p99"
    )
    mean = statistics.mean(rates)
    print(f"throughput {mean:.0f} tokens/s, {mean / peak:.0%} of the peak, {peak:.0f} (target 90%)")
    for name, size in sizes[-1].items():
        print(f"{name}: {sizes[0][name]:.1f} MB after one minute, {size:.1f} MB at the end")
    assert not load.failures, load.failures[:5]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument("--peak-seconds", type=float, default=30)
    options = parser.parse_args()
    asyncio.run(main(options.minutes, options.peak_seconds))
