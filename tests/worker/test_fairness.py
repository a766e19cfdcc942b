"""Who gets a worker's blocks, batch and steps first, and who gives them up."""

import pytest

from disagg_api.errors import Code
from disagg_api.fairness import Share
from disagg_worker.core.request import Finish, State, TransferResult
from tests.worker.driving import PREFILL, add, begin, finish, grant, run, scheduler, sevens

GREEDY, MODEST = Share(b"greedy"), Share(b"modest")
CHOICES = Share(b"greedy", request=1000)


def receive(s, request):
    s.received(request, TransferResult())
    s.transfer_over(request)
    s.admit()


def test_a_prompt_holds_no_block_and_no_place_until_prefill_starts_on_it():
    s = scheduler(32, max_batch_size=1)
    stream = add(s, 2, new=30)
    run(s)
    prompt = add(s, 40, prefill=PREFILL)
    run(s)
    assert (prompt.state, s.usage.held) == (State.REQUESTED, 1)
    receive(s, grant(s, prompt))
    assert (prompt.state, list(s.batch)) == (State.RECEIVED, [stream])
    finish(s)
    assert len(prompt.tokens) == 44


def test_a_prefill_worker_starts_about_one_step_s_worth():
    s = scheduler(64, max_batch_tokens=16)
    jobs = [add(s, 12, new=0) for _ in range(4)]
    s.admit()
    assert [job.state for job in jobs] == [State.RUNNING] * 2 + [State.WAITING] * 2


def test_a_grant_that_no_longer_fits_is_withdrawn_so_that_prefill_does_not_wait():
    s = scheduler(8)
    long = add(s, 24, prefill=PREFILL)
    s.admit()
    add(s, 12, new=8)
    assert (grant(s, long).state, long.tables) == (State.WAITING, [])


def test_some_transfers_are_kept_for_other_clients():
    s = scheduler(64, max_transfers=4)
    greedy = [add(s, 9, prefill=PREFILL, share=GREEDY) for _ in range(6)]
    s.admit()
    modest = add(s, 9, prefill=PREFILL, share=MODEST)
    s.admit()
    assert list(s.transfers) == [*greedy[:3], modest]


def test_a_stream_takes_the_blocks_that_it_needs_from_a_hand_off():
    s = scheduler(8)
    stream = add(s, 3, new=12)
    run(s)
    prompt = grant(s, add(s, 24, prefill=PREFILL))
    while prompt.state is State.RECEIVING:
        run(s)
    assert (prompt.state, s.usage.held) == (State.PREEMPTED, 8)
    s.transfer_over(prompt)
    assert run(s)
    assert (prompt.state, stream.preemptions) == (State.WAITING, 0)


@pytest.mark.parametrize("prompt", [3, [*range(40), 99]], ids=["short", "cached"])
def test_a_cheap_prompt_overtakes_long_ones_in_a_step_of_its_own_size(prompt):
    s = scheduler(128, max_batch_tokens=32)
    add(s, range(41), new=1)
    finish(s)
    for _ in range(3):
        add(s, 60)
    run(s, 32)
    cheap = add(s, prompt, new=1)
    s.admit()
    brief = s.begin(s.plan(32, brief_tokens=8))
    s.complete(brief, list(map(sevens, brief.seqs)))
    assert cheap.state is State.ENDED
    assert brief.tokens in (8, 9)


def test_a_long_prompt_ages_until_short_ones_cannot_pass():
    s = scheduler(128, max_batch_tokens=8, max_batch_size=64)
    long = add(s, 100, new=1)
    for _ in range(100):
        while sum(r.state is not State.ENDED for r in (*s.waiting, *s.batch)) < 4:
            add(s, 8, new=1)
        run(s, 8)
    assert long.state is State.ENDED


@pytest.mark.parametrize(("priority", "least", "most"), [(0, 0.8, 1.25), (-1, 1.5, 2.5)])
def test_clients_share_prompt_tokens_by_priority_however_many_they_send(priority, least, most):
    s = scheduler(512, max_batch_tokens=32)
    backlogs = {GREEDY: (20, 16), MODEST._replace(client_priority=priority): (3, 64)}
    sent = {share: [] for share in backlogs}
    for _ in range(400):
        for share, (count, length) in backlogs.items():
            while sum(r.outcome is None for r in sent[share]) < count:
                sent[share].append(add(s, length, new=1, share=share))
        run(s, 32)
    greedy, modest = (sum(len(r.tokens) for r in each if r.outcome) for each in sent.values())
    assert least <= modest / greedy <= most


@pytest.mark.parametrize(("greedy", "modest"), [(GREEDY, MODEST), (CHOICES, GREEDY)])
@pytest.mark.parametrize(("blocks", "places"), [(64, 4), (12, 8)], ids=["batch", "pool"])
def test_whoever_is_over_its_share_is_preempted_even_in_mid_step(greedy, modest, blocks, places):
    s = scheduler(blocks, max_batch_size=places)
    others = [add(s, 5, new=20, share=greedy) for _ in range(8)]
    run(s)
    running = begin(s)
    newcomer = add(s, 7, new=2, share=modest)
    s.admit()
    s.complete(running, list(map(sevens, running.seqs)))
    run(s)
    assert newcomer.has_begun
    finish(s)
    assert all(request.tokens[5:] == [7] * 20 for request in others)


def test_nobody_s_only_request_is_preempted_for_a_newcomer():
    s = scheduler(64, max_batch_size=2)
    for share in (GREEDY, MODEST, Share(b"third")):
        last = add(s, 2, new=9, share=share)
        run(s)
    assert (last.state, s.totals.preemptions) == (State.WAITING, 0)


def test_a_full_pool_pauses_the_heavy_client_and_not_the_newest_request():
    s = scheduler(20)
    for _ in range(4):
        add(s, 8, new=24, share=GREEDY)
    run(s)
    modest = add(s, 2, new=14, share=MODEST)
    finish(s)
    assert s.totals.preemptions > modest.preemptions == 0


def test_a_full_queue_turns_away_the_heavy_client():
    s = scheduler(max_waiting=3)
    *_, newest = (add(s, 2, share=GREEDY) for _ in range(3))
    modest = add(s, 2, share=MODEST)
    assert (newest.outcome.code, modest.outcome) == (Code.OVERLOADED, None)


@pytest.mark.parametrize(("replays", "seq"), [(True, (9, 16)), (False, (15, 16))])
def test_a_moved_answer_s_own_tokens_are_computed_again_on_decode(replays, seq):
    s = scheduler(replays_answers=replays)
    receive(s, grant(s, add(s, 16, prefill=PREFILL, generated_tokens=6)))
    assert run(s) == [seq]


@pytest.mark.parametrize(("greedy", "modest"), [(GREEDY, MODEST), (CHOICES, GREEDY)])
def test_a_heavy_neighbour_s_decodes_take_turns_so_that_steps_stay_short(greedy, modest):
    s = scheduler(128, max_batch_size=16, interactive_tokens=4)
    others = [add(s, 1, new=20, share=greedy) for _ in range(12)]
    assert len(run(s)) == 12
    stream = add(s, 1, new=6, share=modest)
    assert [len(run(s)) for _ in range(7)] == [5] * 6 + [12]
    assert (len(stream.tokens), {len(request.tokens) for request in others}) == (7, {5})


def test_small_prompts_pass_one_that_an_older_stream_keeps_out_and_no_longer():
    s = scheduler(40)
    stream = add(s, 80, new=60, share=Share(b"first"))
    run(s), run(s)
    large = add(s, 140, new=1, share=GREEDY)
    large.credit = 1000  # It has aged to the head of the queue.
    small = add(s, 20, new=50, share=MODEST)
    run(s)
    assert (large.state, small.state) == (State.WAITING, State.RUNNING)
    s.end(stream, Finish.CANCELLED)
    late = add(s, 4, new=1, share=Share(b"late"))
    run(s)
    assert (large.state, late.state) == (State.WAITING, State.WAITING)


def test_a_prompt_ages_while_it_waits_alone():
    s = scheduler(8)
    add(s, 20, new=10)
    run(s)
    kept_out = add(s, 20, new=1)
    for _ in range(4):
        run(s)
    assert (kept_out.state, kept_out.credit > 0) == (State.WAITING, True)


@pytest.mark.parametrize(("streams", "pending"), [(0, 12), (1, 4)])
def test_beside_a_stream_one_request_s_choices_are_handed_off_a_few_at_a_time(streams, pending):
    s = scheduler(256, interactive_tokens=8)
    for _ in range(streams):
        add(s, 2, new=30, share=MODEST)
        run(s)
    for _ in range(12):
        add(s, 3, prefill=PREFILL, share=CHOICES)
    s.admit()
    assert len(s.transfers) == pending


def test_nothing_starts_behind_a_hand_off_that_has_once_lost_its_blocks():
    s = scheduler(8)
    long = add(s, 24, prefill=PREFILL)
    s.admit()
    add(s, 12, new=1)
    assert grant(s, long).state is State.WAITING
    run(s)
    s.transfer_over(long)
    long.credit, late = 1000, add(s, 2, new=8)
    s.admit()
    assert (long.state, late.state) == (State.REQUESTED, State.WAITING)
