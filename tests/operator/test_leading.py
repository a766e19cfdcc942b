"""The Lease, the probes and the backlog."""

import asyncio
import copy

import pytest

from disagg_api.kubernetes_client import ApiError
from disagg_operator.controller import election
from disagg_operator.controller.election import LEASE_S, Election
from disagg_operator.controller.loop import BATCH_DEPLOYMENTS, WorkQueue
from disagg_operator.controller.monitoring import Health


class LeaseStore:
    """One Lease, with the API server's check of versions, and a clock."""

    def __init__(self):
        self.lease = None
        self.version = 0
        self.now_s = 0.0
        self.is_down = False

    async def find(self, path):
        lease = copy.deepcopy(self.lease)
        await asyncio.sleep(0)
        if self.is_down:
            raise ApiError(None, "no answer")
        return lease

    async def request(self, method, path, body):
        if body["metadata"].get("resourceVersion", 0) != self.version:
            raise ApiError(409, "conflict")
        self.version += 1
        self.lease = body | {"metadata": {"resourceVersion": self.version}}


@pytest.fixture
def store():
    return LeaseStore()


@pytest.fixture
def pair(store):
    return [Election(store, "home", name, clock=lambda: store.now_s) for name in ("a", "b")]


async def test_of_two_operators_that_start_together_one_leads(pair):
    assert await asyncio.gather(*(each.claim() for each in pair)) == [True, False]


async def test_a_standby_takes_over_only_once_the_renewals_have_stopped(store, pair):
    leader, standby = pair
    for _ in range(3):
        store.now_s += LEASE_S + 1
        assert await leader.claim()
        assert not await standby.claim()
    store.now_s += LEASE_S + 1
    assert await standby.claim()
    assert not await leader.claim()


async def test_a_released_lease_is_taken_at_once_and_only_its_holder_can_release_it(pair):
    leader, standby = pair
    await leader.claim()
    await standby.release()
    assert not await standby.claim()
    await leader.release()
    assert await standby.claim()


async def test_a_leader_that_cannot_renew_stops_leading(store, pair, monkeypatch):
    assert election.RENEW_WITHIN_S < LEASE_S
    monkeypatch.setattr(election, "RENEW_WITHIN_S", 0.05)
    monkeypatch.setattr(election, "RETRY_S", 0.01)
    await pair[0].claim()
    store.is_down = True
    done, _ = await asyncio.wait([asyncio.create_task(pair[0].hold())], timeout=60)
    assert [task.result() for task in done] == [None]


async def test_an_operator_that_has_stopped_relisting_fails_its_liveness(store):
    health = Health(limit_s=100, clock=lambda: store.now_s)

    async def probes():
        return (await health.livez(None)).status, (await health.readyz(None)).status

    assert await probes() == (200, 503)
    health.note_progress()
    assert await probes() == (200, 200)
    store.now_s += 101
    assert await probes() == (503, 503)


def test_a_busy_namespace_cannot_starve_another():
    backlog = WorkQueue()
    names = [f"d{index}" for index in range(BATCH_DEPLOYMENTS)]
    for name in names * 2:
        backlog.add("busy", name)
    backlog.add("quiet", "chat")
    backlog.add("quiet", "Not_A_Name")
    assert backlog.take() == ("busy", names)
    backlog.add("busy", "d0")
    assert [backlog.take(), backlog.take()] == [("quiet", ["chat"]), ("busy", ["d0"])]
    assert not backlog
