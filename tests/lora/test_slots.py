"""The scheduler's adapter slots."""

import random

from disagg_worker.core.adapters import Adapter
from disagg_worker.core.request import Finish, State
from tests.worker.driving import PREFILL, begin, grant, request_for, scheduler, sevens, step

A, B, C, D = (Adapter(name, name, "1") for name in "abcd")


def add(to, adapter, new=4, **wanted):
    request = request_for(5, new, **wanted)
    request.adapter = adapter
    to.add(request)
    return request


def finish_loads(of, loads=None):
    of.admit()
    loads = of.adapters.take_loads() if loads is None else loads
    for slot, _ in loads:
        of.adapters.loaded(slot, has_failed=False)
    of.readmit()
    return loads


def test_others_run_while_an_adapter_loads():
    of = scheduler(32, adapter_slots=1)
    adapted, plain = add(of, A), add(of, None)
    assert [seq.adapter for seq in step(of)] == [-1]
    assert finish_loads(of) == [(0, A)]
    assert [seq.adapter for seq in step(of)] == [-1, 0]
    assert adapted.state is plain.state is State.RUNNING


def test_the_least_recently_used_makes_room():
    of, loads = scheduler(32, adapter_slots=2), []
    for adapter in (A, B, A, C, A, B):
        request = add(of, adapter, new=1)
        loads += finish_loads(of)
        step(of)
        assert request.outcome is Finish.LENGTH
    assert loads == [(0, A), (1, B), (1, C), (1, B)]


def test_a_slot_is_not_filled_while_a_step_of_a_cancelled_request_reads_it():
    of = scheduler(32, adapter_slots=1)
    first, _ = add(of, A), add(of, B)
    finish_loads(of)
    running = begin(of)
    of.end(first, Finish.CANCELLED)
    assert finish_loads(of) == []
    of.complete(running, [sevens(seq) for seq in running.seqs])
    assert finish_loads(of) == [(0, B)]


def test_a_busy_adapter_does_not_starve_another():
    of = scheduler(64, adapter_slots=1)
    add(of, A)
    finish_loads(of)
    step(of)
    other = add(of, B)
    for _ in range(10):
        add(of, A)
        finish_loads(of)
        step(of)
    assert other.outcome is Finish.LENGTH


def test_a_request_that_waits_for_a_prefill_worker_holds_no_slot():
    """Two workers that compute each other's prompts could otherwise wait for ever."""
    of = scheduler(32, adapter_slots=1)
    grant(of, add(of, A, prefill=PREFILL))
    assert finish_loads(of) == [(0, A)]
    add(of, B, new=0)
    assert finish_loads(of) == [(0, B)]
    assert [seq.adapter for seq in step(of)] == [0]


def test_under_preemption_and_slow_loads_every_step_reads_its_own_adapters():
    for seed in range(20):
        rng, of = random.Random(seed), scheduler(8, adapter_slots=2, max_batch_size=4)
        requests = [add(of, rng.choice([A, B, C, D, None]), rng.randint(1, 12)) for _ in range(16)]
        held, loading = {-1: None}, []
        for _ in range(600):
            begun = begin(of)
            for load in of.adapters.take_loads():
                held[load[0]] = "half written"
                loading.append(load)
            assert [held[seq.adapter] for seq in begun.seqs] == [r.adapter for r in begun.requests]
            of.complete(begun, [sevens(seq) for seq in begun.seqs])
            if loading and rng.random() < 0.4:
                held.update(finish_loads(of, [loading.pop()]))
        assert {request.outcome for request in requests} == {Finish.LENGTH}, seed
