"""How long a stream pauses when its decode worker is killed or frozen, with a spare at hand."""

import argparse
import asyncio
import itertools
import os
import random
import signal
import statistics
import time

from tests.support.deployment import deploy
from tests.support.http_load import body, connect, stream
from tests.support.models import REAL_MODEL

PROMPT_TOKENS = 128
TOKENS_BEFORE_FAULT = 16
TARGETS_S = {signal.SIGKILL: 1.0, signal.SIGSTOP: 5.0}


async def one_round(fleet, http, rng, signum):
    """The longest gap in the stream, and the time that its prompt took to compute at first."""
    prompt = [rng.randrange(1000, 40000) for _ in range(PROMPT_TOKENS)]
    times, victim = [time.monotonic()], None
    async for _ in stream(http, body(REAL_MODEL, prompt, 4 * TOKENS_BEFORE_FAULT)):
        times.append(time.monotonic())
        if len(times) > TOKENS_BEFORE_FAULT and victim is None:
            (victim,) = (worker["pid"] for worker in fleet.workers("decode") if worker["requests"])
            os.kill(victim, signum)
    if signum == signal.SIGSTOP:
        os.kill(victim, signal.SIGCONT)
    fleet.wait_for(lambda: fleet.status()["state"] == "ready")
    first, *gaps = (later - earlier for earlier, later in itertools.pairwise(times))
    return max(gaps), first


async def main(rounds):
    rng, results = random.Random(0), {signum: [] for signum in TARGETS_S}
    # With no prefix reuse, the spare must have the whole context computed again.
    with deploy(REAL_MODEL, decode=2, settings={"engine.kvCache.prefixReuse": False}) as fleet:
        async with connect(fleet) as http:
            for _, signum in itertools.product(range(rounds), TARGETS_S):
                await asyncio.sleep(rng.random())  # So that faults fall anywhere between two pings.
                results[signum].append(await one_round(fleet, http, rng, signum))
    print("| Fault | Pause, median | Pause, worst | Computing the prompt | Target |")
    print("|---|---|---|---|---|")
    for signum, measured in results.items():
        pauses, prefills = zip(*measured, strict=True)
        print(
            f"| {signum.name} | {statistics.median(pauses):.2f} s | {max(pauses):.2f} s "
            f"| {statistics.median(prefills):.2f} s | {TARGETS_S[signum]:g} s plus the prompt |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    asyncio.run(main(parser.parse_args().rounds))
