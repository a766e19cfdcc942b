import itertools

import pytest

from disagg_api.errors import Code, RequestError
from disagg_worker.core.limits import Limits
from disagg_worker.core.plan import Sampling, with_carried
from disagg_worker.core.request import Finish, Generation, Peer, Request, State
from disagg_worker.core.scheduler import Scheduler

PREFILL = Peer("127.0.0.1:1", "life")
_distinct = itertools.count(100)


def scheduler(blocks=8, **limits):
    sizes = {"max_seq_len": blocks * 4, "max_batch_size": 8, "max_batch_tokens": 64}
    return Scheduler(Limits(blocks, 4, vocab_size=10**6, **(sizes | limits)))


def add(to, prompt, new=4, **wanted):
    tokens = [next(_distinct)] * prompt if isinstance(prompt, int) else list(prompt)
    request = Request(tokens, Generation(len(tokens) + new, **wanted) if new else None)
    to.add(request)
    return request


def begin(of, budget=64):
    of.make_room()
    of.admit()
    step = of.plan(budget)
    of.begin(step)
    return step


def run(of, budget=64, token=7):
    step = begin(of, budget)
    of.complete(step, [token if chunk.sampling else None for chunk in step.chunks])
    return [(chunk.start, chunk.end) for chunk in step.chunks]


def finish(of):
    for _ in range(200):
        if not run(of):
            return
    raise AssertionError("still running")


def test_a_long_prompt_is_chunked_behind_the_requests_that_generate():
    s = scheduler()
    add(s, 2)
    run(s)
    long = add(s, 10)
    assert [run(s, 5) for _ in range(3)] == [[(2, 3), (0, 4)], [(3, 4), (4, 8)], [(4, 5), (8, 10)]]
    assert long.tokens[10:] == [7]


def test_planning_a_step_that_does_not_run_changes_nothing():
    s = scheduler()
    add(s, 4)
    run(s)
    first = begin(s)
    s.abandon(first)
    usage = s.pool.usage
    for _ in range(100):
        again = begin(s)
        s.abandon(again)
        assert (again, s.pool.usage) == (first, usage)


def test_a_repeated_prompt_computes_only_its_last_block():
    s = scheduler()
    add(s, range(8))
    finish(s)
    again = add(s, range(8))
    assert run(s) == [(4, 8)]
    assert again.cached == 4


def test_without_prefix_reuse_nothing_stays_cached():
    s = scheduler(prefix_reuse=False)
    add(s, range(9))
    finish(s)
    assert s.pool.usage.free == 8


def test_a_burst_with_one_prefix_computes_it_once():
    s = scheduler(16)
    for last in range(3):
        add(s, [*range(8), 50 + last], new=1)
    finish(s)
    assert s.totals.computed_tokens == 8 + 3


@pytest.mark.parametrize(("shared", "state"), [(4, State.RECEIVING), (36, State.WAITING)])
def test_a_prompt_waits_for_another_s_hand_off_only_if_they_share_most_of_it(shared, state):
    s = scheduler(32)
    add(s, range(40), prefill=PREFILL)
    second = add(s, [*range(shared), 77, 78], prefill=PREFILL)
    s.admit()
    assert second.state is state


def test_a_full_pool_preempts_the_newest_request_and_all_finish():
    s = scheduler(6)
    old, new = add(s, 4, new=16), add(s, 4, new=16)
    finish(s)
    assert (old.preemptions, new.preemptions) == (0, 1)
    assert old.outcome is new.outcome is Finish.LENGTH
    assert len(new.tokens) == 20
    assert s.pool.usage.held == 0


def test_reserving_admission_waits_and_never_preempts():
    s = scheduler(6, reserve=True)
    add(s, 4, new=16)
    new = add(s, 4, new=16)
    run(s)
    assert new.state is State.WAITING
    finish(s)
    assert (new.outcome, s.totals.preemptions) == (Finish.LENGTH, 0)


def test_a_short_prompt_does_not_overtake_a_long_one_that_waits_for_blocks():
    s = scheduler()
    add(s, 12)
    long, short = add(s, 24), add(s, 1)
    run(s)
    assert s.waiting == [long, short]


def test_stop_tokens_are_banned_until_the_minimum_length():
    s = scheduler()
    request = add(s, 2, new=9, min_length=3, stop_tokens=(7,))
    step = begin(s)
    assert step.chunks[0].banned_tokens == (7,)
    s.complete(step, [1])
    step = begin(s)
    assert step.chunks[0].banned_tokens == ()
    s.complete(step, [7])
    assert request.outcome is Finish.STOP


def test_after_a_hand_off_decode_computes_only_the_last_prompt_token():
    s = scheduler()
    request = add(s, 10, prefill=PREFILL)
    assert run(s) == []
    assert s.pool.match(request.hashes) == [], "unconfirmed blocks must not be reused"
    s.received(request, cached_tokens=4)
    s.transfer_over(request)
    assert run(s) == [(9, 10)]
    assert request.cached == 4


@pytest.mark.parametrize(("prompt", "local", "handed_off"), [(1, 0, 0), (2, 0, 1), (6, 5, 0)])
def test_a_hand_off_happens_only_when_enough_is_missing(prompt, local, handed_off):
    s = scheduler()
    request = add(s, prompt, prefill=PREFILL, local_prefill_tokens=local)
    s.admit()
    assert (request.state is State.RECEIVING) == handed_off


def test_a_prefill_job_never_samples_and_holds_its_blocks_until_they_are_sent():
    s = scheduler()
    job = add(s, 9, new=0)
    step = begin(s)
    assert step.chunks[0].sampling is None
    s.complete(step, [None])
    assert (job.state, s.pool.usage.held) == (State.SENDING, 3)


@pytest.mark.parametrize("new", [4, 0], ids=["receiving", "sending"])
def test_blocks_of_a_cancelled_transfer_stay_held_until_the_transport_lets_go(new):
    s = scheduler()
    request = add(s, 9, new=new, prefill=PREFILL)
    run(s)
    s.end(request, Finish.CANCELLED)
    s.received(request, 0)
    assert s.pool.usage.held == 3
    s.transfer_over(request)
    assert s.pool.usage.held == 0


def test_blocks_of_a_request_cancelled_in_a_step_stay_held_until_it_returns():
    s = scheduler()
    request = add(s, 9)
    step = begin(s)
    s.end(request, Finish.CANCELLED)
    assert s.pool.usage.held == 3
    s.complete(step, [7])
    assert (s.pool.usage.held, len(request.tokens)) == (0, 9)


def test_a_step_planned_ahead_carries_the_token_that_is_being_sampled():
    s = scheduler()
    add(s, 3, new=1)
    request = add(s, 4, new=2)
    first, second = begin(s), begin(s)
    assert len(first.chunks[1].blocks) == 1, "a running step's table must not change"
    (chunk,) = second.chunks
    assert (chunk.start, chunk.carried_from, len(chunk.blocks)) == (4, 1, 2)
    assert with_carried(second.chunks, [8, 9])[0].tokens == [9]
    s.complete(first, [8, 9])
    assert s.plan(64).chunks == [], "its last token is under way"
    s.complete(second, [10])
    assert (request.tokens[4:], s.pool.usage.held) == ([9, 10], 0)


def test_a_step_planned_past_a_stop_token_is_dropped_and_keeps_its_blocks_until_it_ends():
    s = scheduler()
    request = add(s, 4, stop_tokens=(7,))
    first, second = begin(s), begin(s)
    s.complete(first, [7])
    assert (request.outcome, s.pool.usage.held) == (Finish.STOP, 2)
    s.complete(second, [8])
    assert (request.tokens[4:], s.pool.usage.held) == ([7], 0)


def test_logits_that_are_not_finite_fail_only_their_request():
    s = scheduler()
    bad, good = add(s, 2), add(s, 2)
    s.complete(begin(s), [None, 7])
    assert bad.outcome.code is Code.INTERNAL
    assert good.state is State.RUNNING


@pytest.mark.parametrize(
    ("prompt", "wanted", "code", "param"),
    [
        ([], {}, Code.INVALID_REQUEST, "prompt"),
        ([10**6], {}, Code.INVALID_REQUEST, "prompt"),
        (29, {}, Code.CONTEXT_LENGTH_EXCEEDED, "prompt"),
        (33, {"new": 0}, Code.CONTEXT_LENGTH_EXCEEDED, "prompt"),
        (2, {"stop_tokens": (10**6,)}, Code.INVALID_REQUEST, "stop_token_ids"),
        (2, {"stop_tokens": (1,) * 513}, Code.INVALID_REQUEST, "stop_token_ids"),
        (2, {"sampling": Sampling(float("nan"))}, Code.INVALID_REQUEST, "temperature"),
        (2, {"sampling": Sampling(top_p=0)}, Code.INVALID_REQUEST, "top_p"),
    ],
)
def test_a_request_that_cannot_run_is_refused_at_once(prompt, wanted, code, param):
    s = scheduler()
    with pytest.raises(RequestError) as refusal:
        add(s, prompt, **wanted)
    assert (refusal.value.code, refusal.value.param, s.waiting) == (code, param, [])


def test_the_queue_is_bounded():
    s = scheduler(max_waiting=1)
    add(s, 1)
    with pytest.raises(RequestError) as refusal:
        add(s, 1)
    assert refusal.value.code is Code.OVERLOADED
