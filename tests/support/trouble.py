"""Streams that are under way while a test makes trouble, and the checks that follow it."""

import asyncio
from contextlib import asynccontextmanager

from tests.support.traffic import client, one_by_one, total, wait_until_no_block_is_held


async def stream_through(fleet, requests, faults, trouble):
    """Calls `trouble()` once every stream has begun, and returns the streams' tokens."""
    answers = [[] for _ in requests]

    async def read(api, request, answer):
        async for chunk in await api.completions.create(**request, stream=True):
            answer += chunk.choices[0].token_ids

    async with client(fleet) as api, asyncio.TaskGroup() as tasks:
        with faults.order("delay_s", 0.2):
            for request, answer in zip(requests, answers, strict=True):
                tasks.create_task(read(api, request, answer))
            await until(fleet, lambda: all(answers) and busy(fleet, "decode"))
            await trouble()
    return answers


@asynccontextmanager
async def held_streams(fleet, faults, tokens, streams, choices=1):
    """Runs the streams on the one decode worker, holds them `tokens` in, and gives their future.

    They start together, since one that reached the hold alone would keep the others out.
    """
    (decode,) = fleet.workers("decode")

    def arrivals():
        if fleet.workers("prefill"):
            return total(fleet, "decode", "handoffs")
        return fleet.workers("decode")[0]["requests"]

    await asyncio.to_thread(wait_until_no_block_is_held, fleet)
    streams, before = list(streams), arrivals()
    with faults.order("hold", tokens):
        with faults.order("hold", 0, pid=decode["pid"]):
            running = asyncio.gather(*streams)
            await until(fleet, lambda: arrivals() == before + choices * len(streams))
        yield running


async def until(fleet, predicate):
    return await asyncio.to_thread(fleet.wait_for, predicate)


def busy(fleet, role):
    return next((worker for worker in fleet.workers(role) if worker["requests"]), None)


def is_gone(fleet, worker):
    return not any(w["id"] == worker["id"] and w["state"] == "ready" for w in fleet.workers())


async def check_recovery(fleet, request, expected):
    """No block is held, and a next request works through a hand-off."""

    def is_whole():
        # A deployment is ready while one of its workers drains, and has yet to start again.
        status = fleet.status()
        return all(each["state"] == "ready" for each in (status, *status["workers"]))

    fleet.wait_for(is_whole)
    wait_until_no_block_is_held(fleet)
    handoffs = total(fleet, "decode", "handoffs")
    assert await one_by_one(fleet, [request]) == [expected]
    assert total(fleet, "decode", "handoffs") == handoffs + 1
