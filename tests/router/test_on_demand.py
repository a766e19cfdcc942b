"""A router whose workers are scaled to zero: what it holds, what it reports, and when it errs."""

import asyncio
from asyncio import sleep
from functools import partial

import openai
import pytest

from disagg_api.errors import Code, RequestError
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.dispatcher import Dispatcher
from tests.router import conftest, virtual
from tests.router.test_dispatch import is_right
from tests.router.test_load import load_of
from tests.router.virtual import in_virtual_time
from tests.support.polling import until

BOTH = ["prefill", "decode"]


@pytest.fixture(autouse=True)
def on_a_cluster(monkeypatch):
    for module in (conftest, virtual):
        monkeypatch.setattr(module, "Dispatcher", partial(Dispatcher, on_cluster=True))


async def bring(cluster, *addresses, **info):
    for address in addresses:
        cluster.spawn(address, **info)
    await cluster.list(*cluster.workers)
    await sleep(1)


@in_virtual_time
async def test_a_request_is_held_through_a_start_far_longer_than_the_queue_timeout(cluster):
    await cluster.start(is_split=True, onDemand=BOTH)
    assert (cluster.state, cluster.dispatcher.quiet_s) == ("idle", None)
    generation = cluster.submit()
    await sleep(300)
    await bring(cluster, "d1", "p1", state=pb.WORKER_STATE_STARTING)
    await sleep(1200)
    assert (cluster.state, cluster.dispatcher.held, cluster.dispatcher.quiet_s) == ("waking", 1, 0)

    for address in ("d1", "p1"):
        cluster.workers[address].update(state=pb.WORKER_STATE_READY)
        await sleep(5)
        assert (cluster.state, is_right(generation)) == ("ready", True)
    assert cluster.workers["d1"].submits[0].queue_limit_s == pytest.approx(120, abs=1)
    assert cluster.dispatcher.fleet.times_degraded == 0


@in_virtual_time
async def test_held_requests_that_do_not_fit_at_once_then_get_a_whole_queue_timeout(cluster):
    await cluster.start(onDemand=["decode"])
    generations = [cluster.submit() for _ in range(3)]
    await sleep(600)
    await bring(cluster, "d1", max_batch_size=1)
    await sleep(10)
    assert all(map(is_right, generations))


@in_virtual_time
async def test_a_start_that_never_ends_gives_an_error_with_the_limit_and_the_cause(cluster):
    await cluster.start(onDemand=["decode"], wakeTimeout="10m")
    generation = cluster.submit()
    await bring(cluster, "d1", state=pb.WORKER_STATE_STARTING, detail="downloading")
    await sleep(598)
    assert generation.error is None
    await sleep(2)
    assert generation.error.code is Code.UNAVAILABLE
    assert "router.wakeTimeout (10m)" in generation.error.message
    assert "downloading" in generation.error.message


@pytest.mark.parametrize("after_s", [0, 0.35])
@in_virtual_time
async def test_a_request_that_the_last_worker_gives_back_waits_for_the_next(cluster, after_s):
    (last,) = await cluster.start("d1", onDemand=["decode"])
    generation = cluster.submit()
    await sleep(after_s + 0.01)
    last.update(state=pb.WORKER_STATE_DRAINING)
    last.fail_all(Code.DRAINING, "shutting down")
    await sleep(1)
    cluster.kill("d1")
    await sleep(1)
    assert (cluster.state, cluster.dispatcher.held) == ("idle", 1)
    await cluster.list()
    await sleep(900)
    await bring(cluster, "d2")
    await sleep(5)
    assert is_right(generation)


@in_virtual_time
async def test_a_worker_that_dies_is_a_fault_and_not_sleep(cluster):
    await cluster.start("d1", onDemand=["decode"])
    cluster.kill("d1")
    generation = cluster.submit()
    await sleep(121)
    assert cluster.state == "unavailable"
    assert "router.queueTimeout" in generation.error.message


@in_virtual_time
async def test_with_prefill_asleep_decode_serves_alone(cluster):
    await cluster.start("d1", is_split=True, onDemand=["prefill"])
    generation = cluster.submit()
    await sleep(2)
    assert (cluster.state, is_right(generation)) == ("ready", True)


@pytest.mark.parametrize("roles", [["decode"], BOTH])
@in_virtual_time
async def test_a_prefill_worker_that_may_decode_does_not_wait_for_decode(cluster, roles):
    await cluster.start(is_split=True, split="auto", onDemand=roles)
    generation = cluster.submit()
    await bring(cluster, "d1", state=pb.WORKER_STATE_STARTING)
    await bring(cluster, "p1", "p2", takes_both_roles=True)
    await sleep(2)
    assert (cluster.state, is_right(generation)) == ("ready", True)
    cluster.kill("p2")
    await sleep(1)
    assert cluster.state == "degraded"


@in_virtual_time
async def test_a_prefill_worker_that_may_not_decode_leaves_the_request_held(cluster):
    await cluster.start("p1", split="auto", onDemand=["decode"])
    cluster.submit()
    await sleep(200)
    assert (cluster.state, cluster.dispatcher.held) == ("idle", 1)


@pytest.mark.parametrize("roles", [["decode"], BOTH])
@in_virtual_time
async def test_decode_wakes_with_the_commit_that_prefill_has(cluster, roles):
    cluster.spawn("p1", source=pb.ModelSource(weights="old", commit="c1", loaded_at=1))
    await cluster.start("p1", onDemand=roles)
    await bring(cluster, "d1", state=pb.WORKER_STATE_STARTING)
    assert (cluster.workers["d1"].commit, cluster.workers["d1"].weight_peers) == ("c1", ["p1"])


@in_virtual_time
async def test_with_no_fallback_a_request_is_held_until_prefill_has_passed_its_trial(cluster):
    (decode,) = await cluster.start("d1", is_split=True, onDemand=["prefill"], fallback="never")
    generation = cluster.submit()
    await sleep(600)
    assert cluster.state == "idle"
    decode.trial_error = None
    await bring(cluster, "p1")
    assert (cluster.state, decode.submits) == ("waking", [])
    decode.trial_error = ""
    decode.end_trials()
    await sleep(2)
    assert (is_right(generation), decode.submits[0].prefill.address) == (True, "p1")


@in_virtual_time
async def test_a_request_that_finds_no_room_still_asks_for_workers(cluster):
    await cluster.start(onDemand=["decode"], maxQueue=0)
    with pytest.raises(RequestError, match="maxQueue"):
        cluster.submit()
    await sleep(7)
    assert cluster.dispatcher.quiet_s == pytest.approx(7)


@in_virtual_time
async def test_a_context_that_is_known_only_after_the_start_still_applies(cluster):
    await cluster.start(onDemand=["decode"])
    strict = cluster.submit(max_tokens=100)
    lenient = cluster.submit(max_tokens=100, stops_at_context=True)
    await bring(cluster, "d1", max_seq_len=10)
    await sleep(2)
    assert strict.error.code is Code.CONTEXT_LENGTH_EXCEEDED
    assert (len(lenient.tokens), lenient.finish) == (7, pb.FINISH_LENGTH)


async def test_a_new_router_that_cannot_reach_the_workers_does_not_join(start_router, worker):
    stranger = await start_router(worker, token="not the workers'", onDemand=["decode"])
    await until(lambda: "not reachable" in stranger.dispatcher.health.detail)
    assert (await stranger.http.get("/readyz")).status == 503


async def test_an_idle_router_is_healthy_and_only_a_real_request_asks_for_workers(start_router):
    router = await start_router(token="no worker to wait for", onDemand=["decode"])
    await until(lambda: router.dispatcher.health.is_holding)
    for path in ("/readyz", "/health", "/livez", "/v1/models", "/metrics", "/status"):
        assert (await router.http.get(path)).status == 200
    assert (await router.http.post("/tokenize", json={"prompt": "Hi"})).status == 200
    assert (await router.http.post("/v1/completions", data="not JSON")).status == 400
    with pytest.raises(openai.NotFoundError):
        await router.client.completions.create(model="another", prompt="Hi")
    load = await load_of(router)
    assert (load.quiet_s, load.on_demand) == (None, ["decode"])

    asking = asyncio.create_task(router.client.completions.create(model="org/model", prompt="Hi"))
    await until(lambda: router.dispatcher.held)
    assert (await load_of(router)).quiet_s == 0
    assert "disagg_requests_held 1.0" in await (await router.http.get("/metrics")).text()
    asking.cancel()
    await until(lambda: router.dispatcher.quiet_s)
