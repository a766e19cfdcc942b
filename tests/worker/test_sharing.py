"""Blocks that are lent to a peer or borrowed from one, and answers that ask to move."""

from disagg_worker.core.request import Finish
from tests.worker.driving import add, finish, held, request_for, run, scheduler

TEXT = list(range(1, 40))


def lend(s, tokens, unit=4, salt=b""):
    wanted = request_for(tokens, new=0, salt=salt)
    return s.sharing.lend(wanted, 1, unit, lambda _: (), lambda: None)


def test_a_loan_is_whole_blocks_of_both_workers_under_the_same_salt():
    s = scheduler(16)
    add(s, TEXT[:14], new=1)
    finish(s)
    assert lend(s, TEXT, salt=b"another") is None
    assert [len(lend(s, TEXT, unit).tokens) for unit in (4, 8)] == [12, 8]
    assert held(s) == [3]


def test_borrowing_takes_only_blocks_that_nobody_needs():
    s = scheduler(8)
    running = add(s, 15, new=8)
    run(s)
    wanted = request_for(TEXT[:24])
    assert s.sharing.borrow(s.sharing.prefix_of(wanted, 16), 0, lambda: None) is None
    copy = s.sharing.borrow(s.sharing.prefix_of(wanted, 8), 0, lambda: None)
    assert s.sharing.cached_tokens(wanted) == 0
    s.sharing.arrived(copy)
    s.sharing.release(copy)
    assert (s.sharing.cached_tokens(wanted), held(s), running.preemptions) == (8, [4], 0)


def test_streams_wait_for_a_loan_s_blocks_and_no_other_loan_begins():
    s = scheduler(6)
    add(s, TEXT[:17], new=1)
    finish(s)
    add(s, 3, new=8)
    run(s)
    add(s, 3, new=8)
    run(s)
    copy = lend(s, TEXT)
    assert len(copy.tokens) == 16
    finish(s)
    assert (len(s.batch), s.totals.preemptions, lend(s, TEXT)) == (2, 0, None)
    s.sharing.release(copy)
    finish(s)
    assert (len(s.batch), s.totals.preemptions) == (0, 0)


def test_the_newest_answer_asks_to_move_before_any_is_preempted_and_only_while_it_is_tight():
    s = scheduler(9)
    older, newer = add(s, 3, new=30), add(s, 3, new=30)
    while not newer.wants_move:
        assert run(s)
    assert (older.wants_move, s.totals.preemptions, held(s)) == (False, 0, [8])
    s.end(older, Finish.CANCELLED)
    for _ in range(4):
        run(s)
    assert not newer.wants_move
