"""Who gets a place, a pause or a 429 at the router, in virtual time."""

from asyncio import sleep

import pytest

from disagg_api.errors import Code
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.fair_queue import Client
from disagg_router.dispatch.generation import EngineRequest
from tests.router.test_dispatch import is_right, refused_with
from tests.router.virtual import in_virtual_time

GREEDY, MODEST = Client(b"greedy"), Client(b"modest")


def send(cluster, client, n=1, length=3, max_tokens=50, priority=0):
    admission = cluster.admissions.enter_context(cluster.dispatcher.admit(n, client, priority))
    return cluster.dispatcher.start(
        admission, [EngineRequest([7] * length, max_tokens) for _ in range(n)]
    )


def running(generations, cluster):
    return sum(generation in cluster.dispatcher.attempts.running for generation in generations)


@pytest.mark.parametrize(("requests", "n", "victim"), [(20, 1, MODEST), (1, 20, GREEDY)])
@in_virtual_time
async def test_a_newcomer_gets_a_place_at_once_and_the_paused_answer_is_unchanged(
    cluster, requests, n, victim
):
    (worker,) = await cluster.start("d1")
    greedy = [each for _ in range(requests) for each in send(cluster, GREEDY, n)]
    await sleep(1)
    assert running(greedy, cluster) == 8
    (modest,) = send(cluster, victim, max_tokens=2)
    await sleep(0.3)
    assert modest.finish
    await sleep(20)
    assert all(map(is_right, greedy))
    assert (sum(g.pauses for g in greedy), cluster.dispatcher.attempts.migrations) == (1, 0)
    assert worker.most_running == 8


@in_virtual_time
async def test_a_worker_that_reserves_has_no_begun_answer_paused(cluster):
    cluster.spawn("d1", never_pauses=True)
    await cluster.start("d1")
    send(cluster, GREEDY, 8)
    await sleep(1)
    assert running(send(cluster, MODEST), cluster) == 0


@pytest.mark.parametrize(("ceiling", "slots"), [(None, 6), (-2, 6), (0, 4)])
@in_virtual_time
async def test_slots_go_by_priority_up_to_the_ceiling(cluster, ceiling, slots):
    await cluster.start("d1")
    send(cluster, GREEDY, 80, max_tokens=5)
    urgent = send(cluster, Client(b"urgent", ceiling), 80, max_tokens=5, priority=-2)
    await sleep(2.25)
    assert running(urgent, cluster) in (slots, slots + 1 - (ceiling == 0))


@in_virtual_time
async def test_a_short_prompt_takes_the_place_of_a_long_one_that_only_waits(cluster):
    (worker,) = await cluster.start("d1")
    worker.step_s = 30
    long = [each for _ in range(12) for each in send(cluster, GREEDY, length=500, max_tokens=1)]
    await sleep(1)
    assert running(send(cluster, GREEDY, max_tokens=1), cluster) == 1
    await sleep(70)
    assert all(map(is_right, long))


@in_virtual_time
async def test_a_full_queue_refuses_only_those_over_their_share(cluster):
    await cluster.start("d1", maxQueue=16)
    for _ in range(3):
        send(cluster, GREEDY, 8)
    assert refused_with(lambda: send(cluster, GREEDY, 8)).code is Code.OVERLOADED
    send(cluster, GREEDY)
    for _ in range(12):
        send(cluster, MODEST)
    assert refused_with(lambda: send(cluster, MODEST)).code is Code.OVERLOADED


@in_virtual_time
async def test_the_wait_on_a_worker_is_what_is_left_of_the_queue_s_timeout(cluster):
    cluster.spawn("d1", max_batch_size=1)
    (worker,) = await cluster.start("d1", queueTimeout="3s")
    send(cluster, GREEDY, max_tokens=10)
    (second,) = send(cluster, MODEST)
    await sleep(0.95)
    worker.hold_after = 0
    await sleep(2.06)
    assert worker.submits[1].queue_limit_s == pytest.approx(2, abs=0.01)
    worker.fail_all(Code.OVERLOADED, "it had no room")
    await sleep(0.01)
    assert "router.queueTimeout (3s)" in second.error.message
    assert len(worker.submits) == 2


@in_virtual_time
async def test_a_request_that_its_worker_stops_listing_is_retried(cluster):
    (worker,) = await cluster.start("d1")
    worker.hold_after = 2
    (generation,) = send(cluster, MODEST, max_tokens=4)
    for _ in range(20):
        await sleep(10)
        worker._frames.put_nowait(pb.WorkerFrame(alive_ids=[worker.submits[0].id]))
    assert len(worker.submits) == 1
    await sleep(75)
    assert is_right(generation)


@in_virtual_time
async def test_a_batch_that_is_making_progress_outlasts_the_queue_s_timeout(cluster):
    cluster.spawn("d1", max_batch_size=1)
    await cluster.start("d1", queueTimeout="3s")
    batch = send(cluster, GREEDY, 12, max_tokens=10)
    await sleep(15)
    assert all(map(is_right, batch))


@in_virtual_time
async def test_being_overtaken_does_not_restart_the_queue_s_timeout(cluster):
    cluster.spawn("d1", max_batch_size=1)
    (worker,) = await cluster.start("d1", queueTimeout="3s")
    worker.step_s = 30
    (long,) = send(cluster, GREEDY, length=500)
    await sleep(2)
    send(cluster, GREEDY)
    await sleep(1.1)
    assert "router.queueTimeout (3s)" in long.error.message
