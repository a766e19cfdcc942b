"""A router behind a Service: what it tells the kubelet and the operator, and how it leaves."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from disagg_api.errors import Code, RequestError
from disagg_api.v1 import worker_pb2 as pb
from disagg_operator.router_client import read_readiness
from disagg_router.discovery import Endpoint
from disagg_router.http import membership
from tests.router.scripted import make_spec
from tests.support.polling import until
from tests.support.ports import reserved_port


async def status_of(router, path):
    async with router.http.get(path) as response:
        return response.status


async def test_a_router_that_has_never_served_is_not_ready(start_router, worker):
    stranger = await start_router(worker, token="not the workers'")
    assert await status_of(stranger, "/readyz") == 503


async def test_a_router_that_has_served_stays_ready_with_no_worker(router, worker):
    assert await status_of(router, "/readyz") == 200
    worker.update(state=pb.WORKER_STATE_DRAINING)
    await until(lambda: not router.dispatcher.health.is_serving)
    assert [await status_of(router, path) for path in ("/readyz", "/health")] == [200, 503]


async def test_the_operator_hears_of_workers_that_cannot_hand_off(start_router, start_worker):
    decode, prefill = await start_worker(), await start_worker(role="prefill")
    prefill.endpoint = Endpoint("prefill", prefill.endpoint.address)
    router = await start_router(decode, prefill, prefills=1)
    address = f"127.0.0.1:{router.port}"
    assert (await read_readiness(address)).handoff_failure is None

    decode.trial_error = "no route"
    decode.end_trials()
    await until(lambda: "no route" in router.dispatcher.health.detail)
    failure = (await read_readiness(address)).handoff_failure
    assert failure.endswith(f"{prefill.endpoint.address}: no route")

    prefill.update(fingerprint="model-b")
    await until(lambda: "differ" in router.dispatcher.health.detail)
    assert "different weights" in (await read_readiness(address)).handoff_failure

    with pytest.raises(ConnectionError):
        await read_readiness(f"127.0.0.1:{reserved_port()}")


@pytest.fixture
async def leaver(router, monkeypatch):
    """A server whose answers end when the test says so, its client, and its membership."""
    monkeypatch.setattr(membership, "ROUTER_PAUSE_S", 0.02)
    monkeypatch.setattr(membership, "QUIET_S", 0.01)
    may_end = asyncio.Event()

    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await may_end.wait()
        return response

    app, member = web.Application(), membership.Membership(router.dispatcher)
    app.router.add_post("/", answer)
    member.install(app)
    async with TestClient(TestServer(app)) as client:
        yield member, client, may_end
        may_end.set()


async def test_a_leaving_router_answers_asks_clients_to_reconnect_and_waits_for_them(leaver):
    member, client, may_end = leaver
    early = await client.post("/")
    leaving = asyncio.create_task(member.leave(make_spec().router))
    assert not (await asyncio.wait([leaving], timeout=0.1))[0]
    late = await client.post("/")
    assert [each.headers.get("Connection") for each in (early, late)] == [None, "close"]
    assert (late.status, (await client.get("/readyz")).status) == (200, 503)

    may_end.set()
    await leaving


async def test_a_leaving_router_fails_what_outlasts_its_longer_limit(leaver, router):
    member, client, _ = leaver
    with router.dispatcher.admit(1) as admission:
        async with client.post("/"):
            await member.leave(make_spec(drainTimeout="1ms", maxDrainTimeout="5ms").router)
        with pytest.raises(RequestError, match="maxDrainTimeout") as failure:
            router.dispatcher.start(admission, [])
    assert failure.value.code is Code.DRAINING
