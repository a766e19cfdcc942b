"""Sizing while each role does some of the other's work."""

import random

import pytest

from disagg_api.load import Work, parse_load
from disagg_operator.autoscaler.readings import Readings
from tests.autoscaling import fleet
from tests.autoscaling.fleet import Fleet, when_idle
from tests.autoscaling.test_policy import replicas, run_of, steady

LENGTHS = (3000, 800)


def by_chance(prompts, answers):
    """This share of prompts is computed on decode, and of answers on prefill."""
    draw = random.Random(0)

    def choose(_, prefill, decode):
        if draw.random() < answers:
            return prefill, prefill
        return decode if draw.random() < prompts else prefill, decode

    return choose


def settled(choose=None, start=(8, 6), local_tokens=0, lengths=LENGTHS):
    run = run_of(*start)
    run.fleet.choose, run.fleet.local_tokens = choose or run.fleet.choose, local_tokens
    run.serve(steady(4, lengths, 0, 2400))
    return run


@pytest.fixture(scope="module")
def uncrossed():
    return replicas(settled())


@pytest.mark.parametrize(("prompts", "answers"), [(0.5, 0), (0, 0.3), (0.4, 0.2)])
def test_each_role_is_as_large_as_if_no_work_had_crossed(uncrossed, prompts, answers):
    assert replicas(settled(by_chance(prompts, answers))) == pytest.approx(uncrossed, abs=1)


@pytest.mark.parametrize("start", [(1, 12), (20, 1)])
def test_a_role_grows_though_the_other_covers_for_it(uncrossed, start):
    run = settled(when_idle, start)
    assert replicas(run) == pytest.approx(uncrossed, abs=1)
    run.fleet.missed = 0
    assert run.whole_day(steady(4, LENGTHS, 2400, 3300)).met > 0.99


def test_decode_has_room_for_the_prompts_that_it_is_told_to_keep():
    lengths = (1500, 800)
    handed_off, kept = (settled(local_tokens=most, lengths=lengths) for most in (0, 3000))
    assert replicas(kept)[0] == 1
    assert replicas(kept)[1] > replicas(handed_off)[1]


def test_a_prompts_cost_is_told_from_that_of_the_answers_beside_it():
    workers, readings = Fleet({"prefill": 1, "decode": 1}), Readings()
    workers.choose = lambda _, prefill, decode: (prefill, prefill)
    for end_s in (60, 120):
        for time in range(int(workers.now), end_s, 2):
            workers.arrive(time, 2000, 300)
        workers.run_until(end_s)
        rates = readings.rates([*map(parse_load, workers.figures())], end_s, late_s=1)
    prefill = rates.roles["prefill"]
    assert prefill.busy_s == pytest.approx(1, rel=0.05)
    assert prefill.prompt_s == pytest.approx(fleet.prefill_s(2000) * 0.95 / 2, rel=0.02)


def test_workers_that_do_not_say_what_their_steps_held_do_not_look_idle():
    def spoil(poll):
        for worker in (worker for load in poll.loads for worker in load.workers):
            worker.work = Work(steps=1 + worker.work.steps)
        return poll

    run = run_of(8, 8)
    run.spoil = spoil
    run.serve(steady(1, LENGTHS, 0, 900))
    assert replicas(run) == (8, 8)
