"""Real processes die, freeze, hang and drain under real requests.

Each test ends with the same checks: the undisturbed run's tokens or a clear error, no block held,
and a next request that works through a hand-off.
"""

import asyncio
import contextlib
import os
import signal

import openai
import pytest

from tests.support.deployment import deploy
from tests.support.traffic import (
    all_at_once,
    arguments,
    client,
    metric,
    one_by_one,
    tokens,
    total,
    wait_until_no_block_is_held,
)
from tests.support.trouble import busy, check_recovery, is_gone, stream_through, until

SETTINGS = {"engine.stallTimeout": "5s", "engine.drainTimeout": "300ms"}
POISON = 1


@pytest.fixture(scope="module")
def shared_fleet(model, faults):
    with deploy(model, decode=2, settings=SETTINGS, env=faults.env) as deployment:
        yield deployment


@pytest.fixture
async def fleet(shared_fleet, plain, model):
    yield shared_fleet
    after = arguments(model, "And afterwards?")
    await check_recovery(shared_fleet, after, *await one_by_one(plain, [after]))


def thaw(worker):
    # If it has been frozen for long, the launcher has killed it.
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker["pid"], signal.SIGCONT)


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
async def test_a_stream_is_unchanged_when_its_decode_worker_dies_freezes_or_drains(
    fleet, plain, faults, long_requests, signum
):
    expected = await all_at_once(plain, long_requests)
    migrations = metric(fleet.url, "disagg_migrations_total")

    async def trouble():
        victim = busy(fleet, "decode")
        os.kill(victim["pid"], signum)
        await until(fleet, lambda: metric(fleet.url, "disagg_migrations_total") > migrations)
        if signum == signal.SIGSTOP:
            thaw(victim)

    assert await stream_through(fleet, long_requests, faults, trouble) == expected


async def test_incident_b_a_hung_step_is_reported_fails_liveness_and_its_requests_move(
    fleet, plain, faults, long_requests
):
    async def trouble():
        victim = busy(fleet, "decode")
        with faults.order("hang", pid=victim["pid"]):
            await until(fleet, lambda: is_gone(fleet, victim))

    answers = await stream_through(fleet, long_requests, faults, trouble)
    assert answers == await all_at_once(plain, long_requests)
    fleet.wait_for(lambda: "hang_in_the_model" in fleet.log)
    report = fleet.log[fleet.log.index("a step has not returned for 5 s") :]
    for part in ("pool:", "queue:", "transfers in flight:", "last steps", "hang_in_the_model"):
        assert part in report


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
async def test_decode_prefills_for_itself_when_prefill_goes_in_mid_hand_off(
    fleet, plain, faults, long_requests, signum
):
    expected = await all_at_once(plain, long_requests)
    (victim,) = fleet.workers("prefill")
    decodes = [worker["id"] for worker in fleet.workers("decode")]
    local = metric(fleet.url, "disagg_local_prefill_fallbacks_total")
    with faults.order("hold", 0, pid=victim["pid"]):
        answers = asyncio.create_task(all_at_once(fleet, long_requests))
        await until(fleet, lambda: busy(fleet, "prefill"))
        os.kill(victim["pid"], signum)
        await until(fleet, lambda: fleet.status()["state"] == "degraded")
        assert await answers == expected
    if signum == signal.SIGSTOP:
        thaw(victim)
    assert metric(fleet.url, "disagg_local_prefill_fallbacks_total") > local
    assert [worker["id"] for worker in fleet.workers("decode")] == decodes


async def test_with_every_worker_killed_streams_wait_for_workers_restarted_at_the_same_address(
    fleet, plain, faults, long_requests
):
    async def trouble():
        for worker in fleet.workers():
            os.kill(worker["pid"], signal.SIGKILL)

    addresses = {worker["address"] for worker in fleet.workers()}
    answers = await stream_through(fleet, long_requests, faults, trouble)
    assert answers == await all_at_once(plain, long_requests)
    assert {worker["address"] for worker in fleet.workers()} == addresses


async def test_requests_cancelled_in_mid_hand_off_let_go_of_their_blocks_on_both_sides(
    fleet, faults, long_requests
):
    handoffs = total(fleet, "decode", "handoffs")
    with faults.order("hold", 0):
        answers = asyncio.create_task(all_at_once(fleet, long_requests))
        await until(fleet, lambda: fleet.workers("prefill")[0]["requests"] == len(long_requests))
        answers.cancel()
        await until(fleet, lambda: not busy(fleet, "decode"))
    wait_until_no_block_is_held(fleet)
    assert total(fleet, "decode", "handoffs") == handoffs


async def test_a_step_that_runs_out_of_memory_is_retried_in_smaller_pieces(
    fleet, plain, faults, long_requests
):
    workers = [worker["id"] for worker in fleet.workers()]
    with faults.order("fitting_tokens", 20):
        assert await all_at_once(fleet, long_requests) == await all_at_once(plain, long_requests)
    fleet.wait_for(lambda: "ran out of memory" in fleet.log)
    assert [worker["id"] for worker in fleet.workers()] == workers


@pytest.mark.long
async def test_a_request_that_keeps_killing_workers_is_failed_and_the_others_finish(
    fleet, plain, faults, model, long_requests
):
    with faults.order("poison_token", POISON):
        bystanders = asyncio.create_task(all_at_once(fleet, long_requests))
        async with client(fleet) as api:
            with pytest.raises(openai.InternalServerError) as failure:
                await tokens(api, arguments(model, [POISON, 5, 6]))
        assert await bystanders == await all_at_once(plain, long_requests)
    assert failure.value.code == "too_many_worker_deaths"


async def test_a_draining_router_finishes_its_streams(fleet, plain, faults, long_requests):
    router = fleet.router_pid()

    async def trouble():
        os.kill(router, signal.SIGTERM)
        await until(fleet, lambda: fleet.status()["state"] == "draining")

    answers = await stream_through(fleet, long_requests, faults, trouble)
    assert answers == await all_at_once(plain, long_requests)
    fleet.wait_for(lambda: fleet.status()["state"] == "ready")
