import math

import pytest

from disagg_api.errors import Code, RequestError
from disagg_worker.core.request import Finish, State, TransferResult
from disagg_worker.core.sequence import (
    FinishedStep,
    Grammar,
    LogitsParams,
    SamplingParams,
    SeqOutput,
)
from tests.worker.driving import (
    PREFILL,
    add,
    begin,
    finish,
    grant,
    held,
    run,
    sampled,
    scheduler,
    step,
)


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
    usage = s.usage
    for _ in range(100):
        again = begin(s)
        s.abandon(again)
        assert (again, s.usage) == (first, usage)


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
    assert s.usage.free == 8


def test_a_burst_with_one_prefix_computes_it_once():
    s = scheduler(16)
    for last in range(3):
        add(s, [*range(8), 50 + last], new=1)
    finish(s)
    assert s.totals.computed_tokens == 8 + 3


@pytest.mark.parametrize(("shared", "state"), [(4, State.REQUESTED), (36, State.WAITING)])
def test_a_prompt_waits_for_another_s_hand_off_only_if_they_share_most_of_it(shared, state):
    s = scheduler(32)
    add(s, range(40), prefill=PREFILL)
    s.admit()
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
    assert s.usage.held == 0


def test_reserving_admission_waits_and_never_preempts():
    s = scheduler(6, reserve=True)
    add(s, 4, new=16)
    new = add(s, 4, new=16)
    run(s)
    assert new.state is State.WAITING
    finish(s)
    assert (new.outcome, s.totals.preemptions) == (Finish.LENGTH, 0)


def test_stop_tokens_are_banned_until_the_minimum_length():
    s = scheduler()
    request = add(s, 2, new=9, min_length=3, stop_tokens=(7,))
    begun = begin(s)
    assert request.context.banned_at(begun.seqs[0].end) == (7,)
    s.complete(begun, sampled(1))
    begun = begin(s)
    assert request.context.banned_at(begun.seqs[0].end) == ()
    s.complete(begun, sampled(7))
    assert request.outcome is Finish.STOP


def test_after_a_hand_off_decode_computes_only_the_last_prompt_token():
    s = scheduler()
    request = grant(s, add(s, 10, prefill=PREFILL))
    assert run(s) == []
    assert s.managers[0].groups[0].pool.match(request.hashes) == [], (
        "unconfirmed blocks must not be reused"
    )
    s.received(request, TransferResult(cached_tokens=4))
    s.transfer_over(request)
    assert run(s) == [(9, 10)]
    assert request.cached == 4


@pytest.mark.parametrize("on_prefill", [0, 4, 12])
def test_a_prefix_that_prefill_computed_again_does_not_count_as_cached(on_prefill):
    s = scheduler()
    add(s, range(9), new=1)
    finish(s)
    request = grant(s, add(s, range(14), prefill=PREFILL))
    assert (request.state, request.computed) == (State.RECEIVING, 8)
    s.received(request, TransferResult(cached_tokens=on_prefill))
    assert request.cached == on_prefill


@pytest.mark.parametrize(("prompt", "local", "handed_off"), [(1, 0, 0), (2, 0, 1), (6, 5, 0)])
def test_a_hand_off_happens_only_when_enough_is_missing(prompt, local, handed_off):
    s = scheduler()
    request = add(s, prompt, prefill=PREFILL, local_prefill_tokens=local)
    s.admit()
    assert (request.state is State.REQUESTED) == handed_off


def test_a_prefill_job_never_samples_and_holds_its_blocks_until_they_are_sent():
    s = scheduler()
    job = add(s, 9, new=0)
    begun = begin(s)
    assert begun.seqs[0].sampling is None
    s.complete(begun, sampled(None))
    assert (job.state, s.usage.held) == (State.SENDING, 3)


@pytest.mark.parametrize("new", [4, 0], ids=["receiving", "sending"])
def test_blocks_of_a_cancelled_transfer_stay_held_until_the_transport_lets_go(new):
    s = scheduler()
    request = grant(s, add(s, 9, new=new, prefill=PREFILL))
    run(s)
    s.end(request, Finish.CANCELLED)
    s.received(request, TransferResult())
    assert s.usage.held == 3
    s.transfer_over(request)
    assert s.usage.held == 0


def test_blocks_of_a_request_cancelled_in_a_step_stay_held_until_it_returns():
    s = scheduler()
    request = add(s, 9)
    begun = begin(s)
    s.end(request, Finish.CANCELLED)
    assert s.usage.held == 3
    s.complete(begun, sampled(7))
    assert (s.usage.held, len(request.tokens)) == (0, 9)


def test_a_step_planned_ahead_carries_the_token_that_is_being_sampled():
    s = scheduler()
    add(s, 3, new=1)
    request = add(s, 4, new=2)
    first, second = begin(s), begin(s)
    assert len(first.seqs[1].tables[0]) == 1, "a running step's table must not change"
    (seq,) = second.seqs
    assert (seq.start, seq.carried, len(seq.tables[0])) == (4, True, 2)
    assert FinishedStep(first.seqs, sampled(8, 9)).resolve(second.seqs)[0].tokens == [9]
    s.complete(first, sampled(8, 9))
    assert not s.plan(64), "its last token is under way"
    s.complete(second, sampled(10))
    assert (request.tokens[4:], s.usage.held) == ([9, 10], 0)


def test_a_request_that_generates_is_looked_at_only_when_its_blocks_or_its_answer_end():
    s = scheduler()
    request = add(s, 5, new=10)
    runways = []
    while request.outcome is None:
        begun = begin(s)
        runways.append(max(0, request.steps_until_alloc))
        s.complete(begun, sampled(7))
    assert runways == [0, 2, 1, 0, 3, 2, 1, 0, 1, 0]


def test_a_step_planned_past_a_stop_token_is_dropped_and_keeps_its_blocks_until_it_ends():
    s = scheduler()
    request = add(s, 4, stop_tokens=(7,))
    first, second = begin(s), begin(s)
    s.complete(first, sampled(7))
    assert (request.outcome, s.usage.held) == (Finish.STOP, 2)
    s.complete(second, sampled(8))
    assert (request.tokens[4:], s.usage.held) == ([7], 0)


def test_an_output_s_error_fails_only_its_request_and_publishes_none_of_the_step():
    s = scheduler()
    bad, good = add(s, 9), add(s, 10)
    error = RequestError(Code.INTERNAL, "not finite")
    s.complete(begin(s), [SeqOutput(error=error), SeqOutput([7])])
    assert (bad.outcome, good.state, s.usage.cached) == (error, State.RUNNING, 0)


def test_requests_share_blocks_only_under_one_salt():
    s = scheduler(16)
    requests = []
    for salt in (b"", b"a", b"b", b"a"):
        requests.append(add(s, range(9), new=1, salt=salt))
        finish(s)
    assert [request.cached for request in requests] == [0, 0, 0, 8]


def test_a_step_has_no_more_rows_of_logits_than_the_runner_takes():
    s = scheduler(16, max_outputs=2)
    for _ in range(3):
        add(s, 3)
    assert run(s) == [(0, 2), (0, 3), (0, 3)]


def test_a_request_goes_to_the_dp_rank_with_its_prefix_and_else_to_the_least_loaded():
    s = scheduler(dp_size=3)
    first = []
    for prompt in (12, range(9), 5, 2):
        first.append(add(s, prompt, new=1))
        s.admit()
    assert [seq.dp_rank for seq in step(s)] == [0, 1, 2, 2]
    assert [request.dp_rank for request in first] == [0, 1, 2, 2]
    again = add(s, range(9))
    assert run(s) == [(8, 9)]
    assert again.dp_rank == 1


def test_a_common_first_block_does_not_draw_every_request_to_one_dp_rank():
    s = scheduler(32, dp_size=2)
    add(s, range(5), new=1)
    finish(s)
    requests = [add(s, [0, 1, 2, 3, *[50 + number] * 8]) for number in range(4)]
    run(s), run(s)
    assert [request.dp_rank for request in requests] == [0, 1, 0, 1]


def test_a_request_preempts_only_those_of_its_own_dp_rank():
    s = scheduler(6, dp_size=2)
    old, idle, new, newest = (add(s, 4, new=new) for new in (16, 8, 16, 8))
    run(s)
    assert [r.dp_rank for r in (old, idle, new, newest)] == [0, 1, 0, 1]
    finish(s)
    assert [r.preemptions for r in (old, idle, new, newest)] == [0, 0, 1, 0]
    assert held(s, 0) == held(s, 1) == [0]


@pytest.mark.parametrize(
    ("prompt", "wanted", "code", "param"),
    [
        ([], {}, Code.INVALID_REQUEST, "prompt"),
        ([10**6], {}, Code.INVALID_REQUEST, "prompt"),
        (29, {}, Code.CONTEXT_LENGTH_EXCEEDED, "prompt"),
        (33, {"new": 0}, Code.CONTEXT_LENGTH_EXCEEDED, "prompt"),
        (2, {"stop_tokens": (10**6,)}, Code.INVALID_REQUEST, "stop_token_ids"),
        (2, {"stop_tokens": (1,) * 513}, Code.INVALID_REQUEST, "stop_token_ids"),
        (2, {"sampling": SamplingParams(float("nan"))}, Code.INVALID_REQUEST, "temperature"),
        (2, {"sampling": SamplingParams(top_p=0)}, Code.INVALID_REQUEST, "top_p"),
        (2, {"generated_tokens": 2}, Code.INVALID_REQUEST, "generated_tokens"),
        (2, {"salt": bytes(65)}, Code.INVALID_REQUEST, "cache_salt"),
    ],
)
def test_a_request_that_cannot_run_is_refused_at_once(prompt, wanted, code, param):
    s = scheduler()
    with pytest.raises(RequestError) as refusal:
        add(s, prompt, **wanted)
    assert (refusal.value.code, refusal.value.param, s.waiting) == (code, param, [])


@pytest.mark.parametrize(
    ("param", "values"),
    [
        ("min_p", [-0.1, 1.1, math.nan]),
        ("presence_penalty", [-2.1, math.inf, math.nan]),
        ("frequency_penalty", [2.1, math.nan]),
        ("repetition_penalty", [0, 1e-40, math.inf, math.nan]),
        ("logit_bias", [{10**6: 1}, {1: math.nan}, {1: -101}, dict.fromkeys(range(1025), 1)]),
        ("bad_words", [((),), ((10**6,),), ((1,) * 17,), ((1,),) * 257]),
        ("allowed_token_ids", [(10**6,), (1,) * (2**14 + 1)]),
        ("grammar", [Grammar("a" * (2**20 + 1))]),
        ("logprobs", [21]),
        ("prompt_logprobs", [21]),
    ],
)
def test_logits_params_out_of_range_are_refused_by_name(param, values):
    for value in values:
        with pytest.raises(RequestError, match=param) as refusal:
            add(scheduler(), 2, logits_params=LogitsParams(**{param: value}))
        assert (refusal.value.code, refusal.value.param) == (Code.INVALID_REQUEST, param)


def test_the_queue_is_bounded():
    s = scheduler(max_waiting=1)
    add(s, 1)
    with pytest.raises(RequestError) as refusal:
        add(s, 1)
    assert refusal.value.code is Code.OVERLOADED
