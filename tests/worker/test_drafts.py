import pytest

from disagg_worker.core.drafts import PATIENCE_STEPS
from disagg_worker.core.request import Finish, Request
from disagg_worker.core.sequence import SeqOutput
from tests.worker.driving import add, begin, finish, held, scheduler, sevens, step


def wrong(seq):
    return SeqOutput([7], [8] * seq.propose)


def silent(seq):
    return SeqOutput([7] * seq.outputs)


def shapes(of, steps, model=sevens):
    return [(c.drafts, c.propose) for _ in range(steps) for c in step(of, model=model)]


def test_right_drafts_give_several_tokens_a_step_and_never_pass_the_length():
    s = scheduler(draft_tokens=3)
    request = add(s, 4, new=11)
    assert shapes(s, 9) == [(0, 3), (3, 3), (3, 2), (1, 0)]
    assert (request.outcome, request.tokens[4:]) == (Finish.LENGTH, [7] * 11)
    assert s.totals.acceptance == request.drafting.acceptance
    assert s.totals.acceptance.accepted == s.totals.acceptance.drafted == [3, 2, 2]


def test_rejected_drafts_keep_no_block_and_publish_none():
    s = scheduler(draft_tokens=6)
    request = add(s, 4, new=20)
    step(s, model=wrong)
    begun = begin(s)
    assert held(s) == [5]
    s.complete(begun, [SeqOutput([8, 7], [8])])
    assert (request.computed, held(s)) == (6, [2])
    assert request.drafting.acceptance.accepted == [1, 0, 0, 0, 0, 0]
    s.end(request, Finish.CANCELLED)
    assert s.usage.cached == 1


def test_a_stop_token_among_accepted_drafts_ends_the_answer_there():
    s = scheduler(draft_tokens=3)
    request = add(s, 4, new=20, stop_tokens=(9,))
    step(s)
    step(s, model=lambda _: SeqOutput([7, 9, 7, 7]))
    assert (request.outcome, request.tokens[4:]) == (Finish.STOP, [7, 7, 9])
    assert (s.totals.generated_tokens, s.usage.cached) == (3, 1)


def test_drafts_shrink_to_the_spare_blocks_and_preempt_nobody():
    s = scheduler(3, draft_tokens=8)
    add(s, 1, new=11), add(s, 1, new=11)
    assert shapes(s, 2, wrong) == [(0, 7), (0, 3), (6, 0), (2, 0)]
    assert s.totals.preemptions == 0


@pytest.mark.parametrize("limit", ["max_spec_tokens", "max_outputs"])
@pytest.mark.parametrize(("batch", "drafts"), [(2, 3), (4, 1), (5, 0)])
def test_a_larger_batch_verifies_fewer_drafts(limit, batch, drafts):
    s = scheduler(64, draft_tokens=3, **{limit: 8})
    for _ in range(batch):
        add(s, 2, new=20)
    step(s)
    assert shapes(s, 1) == [(drafts, drafts)] * batch


def test_failing_drafts_stop_being_verified_and_start_again_when_a_probe_is_right():
    s = scheduler(64, draft_tokens=4)
    add(s, 2, new=200)
    shapes(s, 10, wrong)
    drafts, probes = zip(*shapes(s, 80, wrong), strict=True)
    assert (sum(drafts), max(probes)) == (0, 1)
    assert 5 < sum(probes) <= 20
    assert shapes(s, 16)[-1] == (4, 4)


def test_a_drafter_with_nothing_to_say_keeps_steps_overlapped_and_is_heard_at_once():
    s = scheduler(64, draft_tokens=4, drafts_on_host=True)
    add(s, 2, new=200)
    assert shapes(s, 50, silent) == [(0, 4)] * 50
    first, second = begin(s), begin(s)
    assert second.seqs[0].carried
    s.complete(first, [sevens(first.seqs[0])])
    assert not s.plan(64), "the drafts of the running step are worth waiting for"
    s.complete(second, [sevens(second.seqs[0])])
    assert shapes(s, 1) == [(4, 4)]


def test_a_lookup_that_has_just_fallen_silent_is_awaited_for_a_few_steps():
    s = scheduler(64, draft_tokens=4, drafts_on_host=True)
    add(s, 2, new=200)
    step(s)
    overlaps = []
    for _ in range(PATIENCE_STEPS + 1):
        begun = begin(s)
        overlaps.append(bool(s.plan(64)))
        s.complete(begun, [silent(seq) for seq in begun.seqs])
    assert overlaps == [False] * PATIENCE_STEPS + [True]


def test_requests_that_draft_share_every_step_whenever_they_came():
    s = scheduler(64, draft_tokens=3)
    add(s, 2, new=200)
    running, sizes = [begin(s)], []
    add(s, 2, new=200)
    for _ in range(6):
        s.admit()
        while len(running) < 2 and s.allocate_slots() and (works := s.plan(64)):
            running.append(s.begin(works))
        landed = running.pop(0)
        s.complete(landed, [sevens(seq) for seq in landed.seqs])
        sizes.append(len(landed.requests))
    assert sizes == [1, 2, 2, 2, 2, 2]


@pytest.mark.parametrize(("looks_ahead", "cached"), [(False, 8), (True, 4)])
def test_with_a_head_a_block_is_reused_only_before_the_same_next_token(looks_ahead, cached):
    s = scheduler(looks_ahead=looks_ahead)
    job = Request(list(range(8)), next_token=8)
    s.add(job)
    assert [seq.next_token for _ in range(2) for seq in step(s, budget=5)] == [5, 8]
    same, other = add(s, range(9), new=1), add(s, [*range(8), 50], new=1)
    finish(s)
    assert (same.cached, other.cached) == (8, cached)


def test_a_neural_drafter_s_steps_overlap_with_blocks_for_the_best_case():
    s = scheduler(64, draft_tokens=3)
    request = add(s, 2, new=200)
    first, second = begin(s), begin(s)
    s.complete(first, [SeqOutput([7], [7, 7, 7])])
    (seq,), (later,) = second.seqs, begin(s).seqs
    assert (seq.carried, seq.start, seq.drafts, seq.propose) == (True, 2, 3, 3)
    assert (later.carried, later.start, later.drafts, len(later.tables[0])) == (True, 6, 3, 4)
    s.complete(second, [SeqOutput([7, 8], [7, 7, 7])])
    assert (request.computed, request.in_flight, begin(s).seqs[0].start) == (4, 4, 8)
