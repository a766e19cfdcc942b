"""Scaling to zero: the policy on simulated traffic, and the look for requests between polls."""

import asyncio
from dataclasses import replace

import pytest

from disagg_api.load import RouterLoad, Traffic
from disagg_operator.autoscaler import service
from disagg_operator.autoscaler.policy import Policy, Reason
from tests.autoscaling.fleet import START_UP_S, Router
from tests.autoscaling.test_policy import READING, messages, replicas, run_of, steady
from tests.operator.test_on_demand import asleep
from tests.router.virtual import VirtualLoop

ZERO = {"minReplicas": 0}


def quiet_until(run, time):
    run.poll_until(time)
    return replicas(run)


def busy_run(**fields):
    run = run_of(3, 2, **{"prefill": ZERO, "decode": ZERO} | fields)
    run.serve(steady(1, READING, 0, 300))
    return run


def test_workers_go_after_the_quiet_time_and_a_request_brings_them_back():
    run = busy_run()
    assert min(quiet_until(run, 590)) >= 1
    assert quiet_until(run, 630) == quiet_until(run, 5000) == (0, 0)
    assert messages(run, Reason.SCALED_DOWN)[-1].endswith("to 0, as no request has come for 5m")

    run.serve([(5001, 100, 10)])
    assert quiet_until(run, 5030) == quiet_until(run, 5300 + START_UP_S) == (1, 1)
    assert not any(router.open for router in run.fleet.routers)
    assert quiet_until(run, 5700 + START_UP_S) == (0, 0)
    assert {note.reason for _, note in run.outcome.notes} == {Reason.SCALED_UP, Reason.SCALED_DOWN}


def test_a_trickle_keeps_one_worker_of_each_role():
    run = run_of(2, 2, prefill=ZERO, decode=ZERO)
    run.serve([(time, 100, 10) for time in range(0, 3000, 280)])
    assert run.outcome.reversals() == 0
    assert replicas(run) == (1, 1)


def test_prefill_sleeps_alone_and_wakes_for_a_request_that_decode_has_served():
    run = busy_run(decode={"minReplicas": 1})
    assert quiet_until(run, 2000) == (0, 1)
    run.serve([(2001, 100, 10)])
    assert quiet_until(run, 2030) == (1, 1)


def test_a_new_operator_or_router_wakes_nothing_and_a_held_request_does_at_the_first_poll():
    run = busy_run()
    quiet_until(run, 1000)
    run.policy, run.fleet.routers[1] = Policy(), Router("restarted")
    assert quiet_until(run, 2000) == (0, 0)
    run.serve([(2001, 100, 10)])
    run.policy = Policy()
    assert quiet_until(run, 2010) == (1, 1)


def test_the_requests_of_a_router_that_has_gone_still_count():
    run = run_of(1, 1, prefill=ZERO, decode=ZERO)
    run.serve([(250, 100, 10)])
    quiet_until(run, 280)
    del run.fleet.routers[0]
    assert quiet_until(run, 540) == (1, 1)
    assert quiet_until(run, 600) == (0, 0)


def test_a_start_is_not_cut_short_because_the_client_gave_up():
    run = busy_run(scaleDownAfter="1m")
    quiet_until(run, 1000)
    run.fleet.routers[0].last_request_at = 1000
    assert quiet_until(run, 1000 + START_UP_S + 30) == (1, 1)
    assert quiet_until(run, 1000 + START_UP_S + 120) == (0, 0)


def silent(poll):
    return poll._replace(loads=poll.loads[:1], silent=["no answer"])


@pytest.mark.parametrize(
    "spoil",
    [
        silent,
        lambda poll: poll._replace(is_rolling=True),
        lambda poll: poll._replace(loads=[poll.loads[0], replace(poll.loads[-1], on_demand=[])]),
    ],
    ids=["a router is silent", "a rollout", "a router would not hold requests"],
)
def test_it_stays_awake(spoil):
    run = busy_run()
    run.spoil = lambda poll: spoil(poll) if poll.loads else poll
    assert min(quiet_until(run, 1500)) >= 1


def test_it_wakes_during_a_rollout():
    run = busy_run()
    quiet_until(run, 1000)
    run.spoil = lambda poll: poll._replace(is_rolling=True)
    run.serve([(1001, 100, 10)])
    assert quiet_until(run, 1030) == (1, 1)


def test_it_wakes_for_a_router_that_stays_silent():
    run = busy_run()
    quiet_until(run, 1000)
    run.spoil = silent
    assert quiet_until(run, 1030) == (0, 0)
    assert quiet_until(run, 1090) == (1, 1)
    assert "may be held unseen: no answer" in messages(run, Reason.SCALED_UP)[-1]


def test_a_request_between_two_polls_wakes_the_workers_within_a_second(monkeypatch):
    cluster, loop, asked_at, woken_at = asleep(), VirtualLoop(), 63.2, {}

    for item in cluster.objects.values():
        item["metadata"]["resourceVersion"] = "1"

    async def read_routers(*_):
        return [RouterLoad("router", 0, Traffic(), [], 0 if loop.now > asked_at else None)], []

    class ApiServer:
        async def request(self, method, path, body, **_):
            if method == "PATCH":
                assert body["spec"] == {"replicas": 1}
                woken_at.setdefault(path.split("/")[-2], loop.now)

    async def main():
        service.Autoscaler(ApiServer()).note("team", "chat", cluster.plan().autoscaler_input)
        await asyncio.sleep(80)

    monkeypatch.setattr(service, "read_routers", read_routers)
    monkeypatch.setattr(service, "time", type("Clock", (), {"monotonic": loop.time}))
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(main())
    assert woken_at == {"chat-decode": 64, "chat-prefill": 64}
