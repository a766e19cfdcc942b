"""One user's speed through the server with drafts and without, on the real SmolLM2 models.

Two deployments answer each prompt together, in short turns, so that they meet the same noise.
"""

import argparse
import asyncio
import contextlib
import statistics
import time
from typing import NamedTuple

import psutil

from tests.support import traffic
from tests.support.deployment import deploy
from tests.support.http_load import body, connect, stream
from tests.support.models import REAL_MODEL

TURN_S = 0.1
SMALL_POOL = {"engine.maxSeqLen": 1024, "engine.kvCache.maxTokens": 4096}
_REPORT = (
    "The harbour authority closed the northern pier on Tuesday after divers found a crack in one "
    "of its oldest supports. Ferries will leave from the fish market until the repair is finished, "
    "which engineers expect to take six weeks. Passengers with bicycles are asked to arrive twenty "
    "minutes early, since the temporary ramp is narrow and only one can be loaded at a time. "
    "Season tickets remain valid, and a free bus links the two piers every quarter of an hour."
)
_CODE = """def summarize(orders, minimum):
    totals = {}
    for order in orders:
        if order.amount < minimum or order.cancelled:
            continue
        key = (order.customer, order.placed.year)
        totals[key] = totals.get(key, 0) + order.amount
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [(customer, year, round(total, 2)) for (customer, year), total in ranked]
"""
_CONFIG = """{
  "name": "inventory",
  "port": 8143,
  "replicas": 3,
  "database": {"host": "db.internal", "user": "stock", "timeout": 30},
  "features": ["search", "export", "audit"],
  "limits": {"requests": 1200, "upload": "25MB"},
  "owner": "warehouse-team"
}
"""


class Task(NamedTuple):
    """The answer starts with `opening`, since models this small often ignore an instruction."""

    question: str
    opening: str = ""
    seed: int | None = None

    @property
    def prompt(self):
        turn = f"<|im_start|>user\n{self.question}<|im_end|>\n"
        return f"{turn}<|im_start|>assistant\n{self.opening}"


WORKLOADS = {
    "Copying": [
        Task(f"Repeat this text word for word.\n\n{_REPORT}", "The harbour"),
        Task(f"Rename this function to rank_customers.\n\n{_CODE}", "def rank_customers("),
        Task(f"Change the port to 9000 in this file.\n\n{_CONFIG}", "{\n"),
    ],
    "New text": [
        Task("Write a story about a lighthouse keeper who finds a map.", seed=1),
        Task("Explain why the sky is blue, and why sunsets are red.", seed=2),
        # Its answer takes up phrases of the text and then leaves them, so drafts come and fail.
        Task(f"Write an angry letter about this news.\n\n{_REPORT}", "Dear", seed=3),
    ],
}


class Server:
    """A deployment whose worker can be paused, and a clock that stands still meanwhile."""

    def __init__(self, deployment, http):
        self._http = http
        self._worker = psutil.Process(deployment.workers()[0]["pid"])
        self._paused_s, self._paused_at = 0.0, None

    def now(self):
        return (self._paused_at or time.perf_counter()) - self._paused_s

    def pause(self):
        self._worker.suspend()
        self._paused_at = self._paused_at or time.perf_counter()

    def resume(self):
        if self._paused_at:
            self._paused_s += time.perf_counter() - self._paused_at
            self._paused_at = None
        self._worker.resume()

    async def timed(self, request):
        """The answer, and the seconds from its first token to its last."""
        arrivals = [(token, self.now()) async for token in stream(self._http, request)]
        answer, times = zip(*arrivals, strict=True)
        return answer, times[-1] - times[0]


async def in_turns(servers, request):
    """The seconds that each of two servers takes."""
    answering = [asyncio.create_task(server.timed(request)) for server in servers]
    running, waiting = servers
    try:
        while not any(task.done() for task in answering):
            waiting.pause()
            running.resume()
            await asyncio.wait(answering, timeout=TURN_S, return_when=asyncio.FIRST_COMPLETED)
            running, waiting = waiting, running
    finally:
        for server in servers:
            server.resume()
    (one, other), seconds = zip(*await asyncio.gather(*answering), strict=True)
    assert one == other, "drafts changed the answer"
    return seconds


async def one_round(servers, model, tasks, tokens):
    """Tokens a second from each server."""
    pairs = [await in_turns(servers, body(model, t.prompt, tokens, t.seed)) for t in tasks]
    return [len(tasks) * (tokens - 1) / sum(side) for side in zip(*pairs, strict=True)]


def draft_counts(deployment):
    names = ("accepted_tokens", "drafted_tokens")
    counts = dict.fromkeys(names, 0)
    for name in names:
        with contextlib.suppress(AssertionError):  # There is no sample before the first draft.
            counts[name] = traffic.total(deployment, "decode", name)
    return counts.values()


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


async def main(model, drafter, draft_tokens, rounds, tokens):
    method = {"method": "draft", "model": drafter} if drafter else {"method": "ngram"}
    drafting = SMALL_POOL | {"engine.speculation": method | {"draftTokens": draft_tokens}}
    with (
        deploy(model, prefill=0, settings=SMALL_POOL, wait=False) as plain,
        deploy(model, prefill=0, settings=drafting) as fast,
    ):
        plain.wait_until_ready()
        print(f"{model}, {drafter or 'n-gram'}, {draft_tokens} drafts")
        print("| Prompts | Without drafts | With | Ratio | Drafts accepted |\n" + "|---" * 5 + "|")
        async with connect(plain) as without, connect(fast) as with_drafts:
            servers = Server(plain, without), Server(fast, with_drafts)
            for name, tasks in WORKLOADS.items():
                before = draft_counts(fast)
                speeds = [await one_round(servers, model, tasks, tokens) for _ in range(rounds)]
                accepted, drafted = (
                    (now - then) / rounds
                    for now, then in zip(draft_counts(fast), before, strict=True)
                )
                each = " | ".join(spread(side, ".1f") for side in zip(*speeds, strict=True))
                ratio = spread([new / old for old, new in speeds], ".2f")
                print(
                    f"| {name} | {each} | {ratio} | {accepted:.0f} of {drafted:.0f} |", flush=True
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--drafter", help="a small model, in place of n-gram lookup")
    parser.add_argument("--draft-tokens", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    asyncio.run(main(**vars(parser.parse_args())))
