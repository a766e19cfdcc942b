"""The policy, on minutes of simulated traffic with one thing wrong or changed."""

import random
from itertools import product

import pytest

from disagg_api.load import parse_load
from disagg_api.spec import ROLES
from disagg_operator.autoscaler.budget import GpuRequest, allocate_gpus
from disagg_operator.autoscaler.demand import Forecast
from disagg_operator.autoscaler.policy import Policy, Reason
from disagg_operator.autoscaler.readings import Readings
from tests.autoscaling import fleet
from tests.autoscaling.day import Run, settings
from tests.autoscaling.fleet import Fleet, Router

READING, WRITING = (4000, 200), (400, 1500)


def steady(per_s, lengths, start_s, end_s):
    draw, time, requests = random.Random(start_s), start_s, []
    while (time := time + draw.expovariate(per_s)) < end_s:
        requests.append((time, *(round(mean * draw.uniform(0.5, 1.5)) for mean in lengths)))
    return requests


def run_of(prefill, decode, /, **fields):
    return Run(
        settings(**{"scaleDownAfter": "5m"} | fields), {"prefill": prefill, "decode": decode}
    )


def replicas(run):
    return tuple(len(run.fleet.wanted(role)) for role in ROLES)


def messages(run, reason):
    return [note.message for _, note in run.outcome.notes if note.reason is reason]


def test_it_learns_what_a_worker_can_do_and_says_so():
    run = run_of(3, 2)
    run.serve(steady(2, (2000, 1000), 0, 600) + steady(4, (2000, 1000), 600, 1200))
    prefill, decode = (
        next(each for each in reversed(messages(run, Reason.SCALED_UP)) if each.startswith(role))
        for role in ROLES
    )
    assert float(prefill.split()[-1]) == pytest.approx(2000 / fleet.prefill_s(2000), rel=0.06)
    batch = int(decode.split("a batch of ")[1].split()[0])
    assert fleet.step_s(batch, batch * 2500) == pytest.approx(fleet.BETWEEN_TOKENS_S, rel=0.15)
    assert decode.endswith("(limited by timeBetweenTokens)")


def test_a_small_pool_limits_the_batch_before_latency_does(monkeypatch):
    monkeypatch.setattr(fleet, "KV_TOKENS", 20_000)
    run = run_of(2, 1)
    run.serve(steady(1, WRITING, 0, 1500))
    assert "(limited by the KV pool)" in messages(run, Reason.SCALED_UP)[-1]
    run.fleet.missed = 0
    assert run.whole_day(steady(1, WRITING, 1500, 2400)).met > 0.99


def test_decode_has_room_for_requests_whose_prompts_are_being_computed(monkeypatch):
    monkeypatch.setattr(fleet, "KV_TOKENS", 16_000)
    run = run_of(6, 4)
    assert run.whole_day(steady(2, (4000, 4), 0, 1200)).met > 0.99


def test_refused_requests_count_as_load(monkeypatch):
    monkeypatch.setattr(fleet, "MAX_QUEUE", 1)
    monkeypatch.setattr(fleet, "MAX_BATCH", 8)
    run = run_of(1, 1)
    # One worker serves a third of this, and none of those that are added is ready by the end.
    run.serve(steady(1, WRITING, 0, 290))
    assert run.fleet.missed > 100
    assert replicas(run)[1] >= 3


def test_workers_that_are_starting_are_not_asked_for_again():
    run = run_of(1, 2)
    run.serve(steady(1.5, READING, 0, 290))
    assert len(run.fleet.serving["prefill"]) == 1
    # The load keeps 2.1 workers busy, and the queue that has built up is worth one more.
    assert 3 <= replicas(run)[0] <= 6


def test_an_idle_fleet_shrinks_in_steps_to_its_minimum_and_not_early():
    run = run_of(8, 8, decode={"minReplicas": 2})
    run.serve([(900, 100, 10)])
    assert replicas(run) == (1, 2)
    assert run.outcome.changes["prefill"][0][0] > 300
    assert min(change for _, change in run.outcome.changes["prefill"]) == -2


@pytest.mark.parametrize(("growth", "flaps"), [(1.35, 0), (3, 1)])
def test_a_worker_that_has_just_gone_comes_back_for_a_rush_and_not_for_a_forecast(growth, flaps):
    run = run_of(8, 7, prefill={"minReplicas": 8})
    run.serve(steady(4, WRITING, 0, 450))
    assert replicas(run) == (8, 6)
    run.serve(steady(4 * growth, WRITING, 450, 900))
    assert run.outcome.reversals() == flaps
    assert flaps or run.fleet.missed == 0


@pytest.mark.parametrize(
    "spoil",
    [
        lambda poll: poll._replace(loads=poll.loads[:1], silent=["no answer"]),
        lambda poll: poll._replace(loads=[]),
        lambda poll: [each.workers.clear() for each in poll.loads] and poll,
    ],
    ids=["one router is silent", "no router is there", "the routers see no worker"],
)
def test_missing_figures_never_look_like_no_load(spoil):
    run = run_of(8, 8)
    run.spoil = spoil
    run.serve(steady(0.1, READING, 0, 1200))
    assert replicas(run) == (8, 8)
    assert messages(run, Reason.BLIND)


def test_it_still_grows_while_a_router_is_silent():
    run = run_of(2, 2)
    run.serve(steady(0.3, READING, 0, 220))
    run.spoil = lambda poll: poll._replace(loads=poll.loads[:1], silent=["no answer"])
    run.serve(steady(3, READING, 220, 500))
    assert replicas(run)[0] > 3


def test_a_role_that_was_scaled_to_zero_comes_back_though_it_gives_no_figures():
    run = run_of(1, 0)
    run.serve([(400, 100, 10)])
    assert replicas(run) == (1, 1)
    assert "within its bounds" in messages(run, Reason.SCALED_UP)[0]
    assert not messages(run, Reason.BLIND)


def test_it_holds_during_a_rollout():
    run = run_of(1, 8)
    run.spoil = lambda poll: poll._replace(is_rolling=True)
    run.serve(steady(1, READING, 0, 600))
    assert replicas(run) == (1, 8)
    assert messages(run, Reason.HELD)


def test_a_new_operator_changes_nothing_in_a_fleet_that_fits():
    run = run_of(4, 4)
    run.serve(steady(2, (2000, 1000), 0, 1500))
    run.policy = Policy()
    run.serve(steady(2, (2000, 1000), 1500, 1790))
    assert max(at for each in run.outcome.changes.values() for at, _ in each) < 1500


def test_gpus_move_between_roles_within_the_budget():
    run = run_of(6, 2, gpuBudget=10, scaleDownAfter="1h")
    run.serve(steady(3, READING, 0, 600) + steady(3, WRITING, 600, 1800))
    assert replicas(run) == (2, 4)
    assert run.outcome.most_gpus == 10
    assert "gpuBudget of 10" in messages(run, Reason.SCALED_DOWN)[0]
    assert run.outcome.reversals() == 0


def test_too_small_a_budget_is_told_and_moves_nothing_back_and_forth():
    run = run_of(4, 3, gpuBudget=10)
    run.serve(steady(3, (4000, 1200), 0, 1800))
    assert run.outcome.most_gpus == 10
    assert "raise autoscaling.gpuBudget" in messages(run, Reason.LIMITED)[-1]
    assert run.outcome.reversals() == 0


def test_a_bound_is_told():
    run = run_of(1, 2, prefill={"maxReplicas": 2})
    run.serve(steady(2, READING, 0, 200))
    assert replicas(run)[0] == 2
    assert "raise autoscaling.prefill.maxReplicas" in messages(run, Reason.LIMITED)[-1]


def test_targets_that_no_fleet_meets_are_told_and_do_not_eat_the_budget():
    run = run_of(2, 2, timeToFirstToken="100ms", timeBetweenTokens="1ms")
    run.serve(steady(0.5, READING, 0, 900))
    told = " ".join(messages(run, Reason.UNREACHABLE))
    assert "autoscaling.timeToFirstToken" in told
    assert "autoscaling.timeBetweenTokens" in told
    assert run.outcome.most_gpus <= 12


def test_rates_survive_missed_polls_and_restarts_and_count_a_worker_once():
    workers, readings = Fleet({"prefill": 2, "decode": 2}), Readings()

    def rates_at(end_s, answering=slice(None)):
        for time in range(int(workers.now), end_s):
            workers.arrive(time + 0.5, 300 + time % 2, 10)
        workers.run_until(end_s)
        return readings.rates([*map(parse_load, workers.figures()[answering])], end_s, late_s=1)

    assert rates_at(10).routers == 0
    assert rates_at(20, slice(1)).started == pytest.approx(0.5)
    assert rates_at(30).started == pytest.approx(1)
    workers.routers[0] = Router("restarted")
    rates = rates_at(40)
    assert (rates.routers, rates.started) == (1, pytest.approx(0.5))
    assert rates.roles["prefill"].prompt_tokens == pytest.approx(300.5)


def test_a_forecast_follows_a_ramp_and_not_noise():
    ramp, noise, draw = Forecast(), Forecast(), random.Random(0)
    for now in range(0, 600, 15):
        ramp.add(now, 100 + now / 10, window_s=600)
        noise.add(now, draw.gauss(100, 20), window_s=600)
    assert ramp.after(300) == pytest.approx(100 + 88.5)
    assert noise.after(300) == pytest.approx(100, rel=0.1)


def test_shares_keep_to_budget_and_bounds_and_are_stable():
    draw = random.Random(0)
    for _, sizes in product(range(200), product((1, 2, 8), repeat=2)):
        claims = {}
        for role, size in zip(ROLES, sizes, strict=True):
            least = draw.randint(1, 2)
            has, goal = (least + draw.randrange(8) for _ in range(2))
            claims[role] = GpuRequest(size, least, has, goal, need=goal * draw.uniform(0.2, 1))

        def cost(numbers, claims=claims):
            return sum(numbers[role] * claims[role].gpus_each for role in ROLES)

        goals = {role: claim.goal for role, claim in claims.items()}
        budget = cost({role: claim.least for role, claim in claims.items()}) + draw.randrange(60)
        shares = allocate_gpus(claims, budget)
        assert cost(shares) <= budget
        assert all(claims[role].least <= shares[role] <= goals[role] for role in ROLES)
        assert shares == goals or cost(goals) > budget
        settled = {role: claim._replace(has=shares[role]) for role, claim in claims.items()}
        assert allocate_gpus(settled, budget) == shares
