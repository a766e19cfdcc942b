"""Blocks that are lent to a peer or borrowed from one, and answers that ask to move."""

import asyncio
from types import SimpleNamespace

import pytest

from disagg_worker.core.request import Finish, Source, State, TransferResult
from disagg_worker.kv_transfer.context import TransferTotals
from disagg_worker.kv_transfer.fetcher import MAX_FETCHES, Fetcher
from disagg_worker.utils.tasks import Background
from tests.router.virtual import VirtualLoop
from tests.worker.driving import PREFILL, add, finish, grant, held, request_for, run, scheduler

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


@pytest.mark.parametrize("awaits", ["a hand-off", "the disk"])
def test_borrowing_leaves_the_blocks_that_are_promised_to_a_waiting_request(awaits):
    s = scheduler(8)
    waiting = add(s, 17, prefill=PREFILL)
    if awaits == "the disk":
        waiting.restoring, waiting.promised = True, [5]
    s.admit()
    wanted = request_for(TEXT[:24])
    assert s.sharing.borrow(s.sharing.prefix_of(wanted, 20), 0, lambda: None) is None
    assert s.sharing.borrow(s.sharing.prefix_of(wanted, 8), 0, lambda: None)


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


class SlowToOpen:
    """A session whose peer has 12 tokens. It opens in 1 s, and sends them in 0.25 s."""

    peer, dp_rank, failure = PREFILL, 0, None

    async def open(self, peer, dp_rank):
        await asyncio.sleep(1)
        return self

    async def ask(self, wanted, min_tokens):
        return 12

    async def receive(self, copy):
        await asyncio.sleep(0.25)
        return TransferResult()


def fetch_all(s, requests):
    engine = SimpleNamespace(scheduler=s, wake=lambda: None, end=s.end)
    context = SimpleNamespace(engine=engine, layout=s.config, totals=TransferTotals())

    async def fetch():
        fetcher = Fetcher(context, SlowToOpen().open, Background(pytest.fail))
        for request in requests:
            request.source = Source(PREFILL, tokens=14, min_tokens=1, limit_s=1.4)
            fetcher.start(request)
        await asyncio.sleep(3)

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(fetch())


def fetched(s, **wanted):
    """Returns a request of 15 tokens, admitted after its fetch."""
    request = add(s, TEXT[:15], prefill=PREFILL, **wanted)
    fetch_all(s, [request])
    s.admit()
    return request


def test_a_burst_fetches_its_prefix_once_and_holds_up_no_other_fetch():
    s = scheduler(16)
    burst = [add(s, TEXT[:15]) for _ in range(2 * MAX_FETCHES)]
    other = add(s, TEXT[1:16])
    fetch_all(s, [*burst, other])
    assert (sum(each.fetched_tokens for each in burst), other.fetched_tokens) == (12, 12)


def test_a_fetch_s_time_leaves_out_the_opening_of_its_session():
    request = fetched(scheduler())
    assert (request.fetched_tokens, request.timeline.fetch_s) == (12, 0.25)


@pytest.mark.parametrize(
    ("config", "generated", "state"),
    [
        ({}, 6, State.RUNNING),
        ({"replays_answers": True}, 1, State.RUNNING),
        ({"replays_answers": True, "roles_round_alike": False}, 1, State.REQUESTED),
        ({}, 0, State.REQUESTED),
    ],
)
def test_a_moved_answer_computes_its_last_block_itself_unless_that_would_change_it(
    config, generated, state
):
    assert fetched(scheduler(**config), generated_tokens=generated).state is state


def test_tokens_that_decode_read_from_disk_still_count_after_a_hand_off():
    s = scheduler()
    request = grant(s, add(s, TEXT[:15], prefill=PREFILL))
    request.disk_tokens = 8
    s.received(request, TransferResult(cached_tokens=8, fetched_tokens=8))
    assert (request.cached, request.disk_tokens) == (8, 8)
