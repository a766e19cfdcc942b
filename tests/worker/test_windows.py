import pytest

from disagg_api.errors import Code, RequestError
from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import FULL_ATTENTION, NO_BLOCK, AttentionWindow, window_blocks
from disagg_worker.core.request import Finish, Request, State, TransferResult
from tests.worker.driving import PREFILL, add, begin, finish, grant, held, run, scheduler, step

SLIDING = AttentionWindow(6)
BOTH = (FULL_ATTENTION, SLIDING)


def real(table):
    return [index for index, block in enumerate(table) if block != NO_BLOCK]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("window", [1, 3, 4, 5, 8, 11])
def test_no_step_needs_more_than_window_blocks(window, chunked):
    attention_window = AttentionWindow(window, chunked)
    for tokens in (1, 2, 9):
        most = max(
            ceil_div(at + tokens, 4) - attention_window.first_block(at, 4) for at in range(200)
        )
        bound = window_blocks(attention_window, 4, step_tokens=tokens, draft_tokens=0)
        assert most <= bound if chunked else most == bound


def test_a_sequence_far_longer_than_its_only_pool_runs_in_a_window_s_blocks():
    s = scheduler(3, attention_windows=(SLIDING,), max_seq_len=200)
    request = add(s, 100, new=60)
    finish(s)
    assert (request.outcome, request.peak_blocks, held(s)) == (Finish.LENGTH, 3, [0])


def test_a_prompt_borrows_for_a_step_and_gives_it_back():
    s = scheduler(32, 10, attention_windows=BOTH)
    request = add(s, 100)
    assert [run(s) for _ in range(3)] == [[(0, 40)], [(40, 72)], [(72, 100)]]
    assert (real(request.tables[1]), held(s)) == ([23, 24], [25, 2])


def test_a_prefix_is_reused_only_up_to_where_its_window_is_still_cached():
    s = scheduler(32, 32, attention_windows=BOTH)
    first = add(s, range(40), new=1)
    finish(s)
    pool = s.managers[0].groups[1].pool
    del pool._block_of[first.hashes[7]]
    again = add(s, range(40))
    s.admit()
    assert (again.cached, real(again.tables[1])) == (28, [5, 6])


def test_a_hand_off_gets_blocks_only_for_the_window_and_brings_what_a_prefix_lacks():
    s = scheduler(32, 8, attention_windows=BOTH)
    first = grant(s, add(s, range(41), new=1, prefill=PREFILL))
    assert real(first.tables[1]) == [8, 9]
    s.received(first, TransferResult())
    s.transfer_over(first)
    finish(s)
    second = grant(s, add(s, [*range(20), *[99] * 21], prefill=PREFILL))
    assert (second.computed, second.cached, real(second.tables[1])) == (20, 0, [8, 9])


def test_a_prefill_job_keeps_what_its_peer_wants_even_after_a_prefix_hit():
    s = scheduler(32, 32, attention_windows=BOTH)
    for cached in (0, 40):
        job = Request(list(range(40)), keep_from=(0, 16))
        s.add(job)
        finish(s, budget=5)
        assert (job.state, job.cached) == (State.SENDING, cached)
        assert real(job.tables[1]) == [4, 5, 6, 7, 8, 9]
        s.transfer_over(job)
        s.end(job, Finish.HANDED_OFF)


def test_a_prefill_job_that_could_never_hold_its_peer_s_window_is_refused():
    with pytest.raises(RequestError, match="blockSize") as refusal:
        scheduler(32, 4, attention_windows=BOTH).add(Request([1] * 40, keep_from=(0, 16)))
    assert refusal.value.code is Code.HANDOFF_FAILED


def test_planning_takes_nothing_and_an_abandoned_step_gives_back_what_it_borrowed():
    s = scheduler(32, 10, attention_windows=BOTH)
    add(s, 100)
    step(s, budget=9)
    before = held(s), s.managers[0].free_blocks()
    assert [work.size > 20 for work in s.plan(64).others.values()] == [True]
    assert (held(s), s.managers[0].free_blocks()) == before
    s.abandon(begin(s))
    assert (held(s), s.managers[0].free_blocks()) == before
