"""Which recurrent states a request holds, and which it leaves in the prefix cache."""

from disagg_worker.core.kv_layout import FULL_ATTENTION, NO_BLOCK, AttentionWindow
from disagg_worker.kv_cache import recurrent
from tests.worker.driving import add, begin, finish, held, run, scheduler

PROMPT = list(range(42))


def hybrid(states=12, **config):
    windows = (FULL_ATTENTION, AttentionWindow(4, recurrent=True))
    return scheduler(100, states, attention_windows=windows, **config)


def kept(request):
    return [index for index, block in enumerate(request.tables[1]) if block != NO_BLOCK]


def reused(of, prompt):
    request = add(of, prompt, new=1)
    finish(of)
    return request.cached


def test_a_chunk_gets_states_only_at_its_end_and_two_stay_after_it():
    request = add(of := hybrid(), PROMPT)
    step = begin(of, budget=30)
    assert kept(request) == [6, 7]
    of.abandon(step)
    assert kept(request) == []
    assert run(of, budget=10) + run(of) == [(0, 10), (10, 42)]
    assert kept(request) == [9, 10]


def test_with_no_state_to_spare_a_prompt_still_advances():
    add(of := hybrid(states=2), PROMPT[:20], new=1)
    assert [run(of) for _ in range(3)] == [[(0, 20)], [], []]
    request = add(of, PROMPT[::-1], new=1)
    assert run(of, budget=10) + run(of) == [(0, 10), (10, 12)]
    finish(of)
    assert len(request.tokens) == 43


def test_a_long_answer_leaves_only_its_last_state_beside_the_prompt_s():
    request = add(of := hybrid(), PROMPT, new=60)
    finish(of)
    assert held(of) == [0, 0]
    assert of.managers[0].groups[1].pool.usage.cached == 2
    assert reused(of, [*request.tokens, 1]) == 100
    assert reused(of, [*PROMPT, 1]) == 40


def test_a_next_turn_may_differ_in_the_prompt_s_last_tokens():
    add(of := hybrid(), PROMPT[:41])
    finish(of)
    assert reused(of, [*PROMPT[:39], 1, 1, 1]) == 36


def test_the_second_prompt_with_a_prefix_leaves_a_snapshot_where_it_parts():
    of = hybrid()
    assert [reused(of, PROMPT[:21] + [end] * 20) for end in (100, 101, 102)] == [0, 0, 20]


def test_a_long_prompt_has_regular_snapshots(monkeypatch):
    monkeypatch.setattr(recurrent, "SNAPSHOT_BLOCKS", 3)
    of = hybrid()
    assert [reused(of, PROMPT[:27] + [end] * 20) for end in (100, 101)] == [0, 24]


def test_choices_wait_for_the_snapshot_of_a_prompt_that_takes_several_steps():
    of = hybrid(max_batch_tokens=16)
    requests = [add(of, PROMPT) for _ in range(3)]
    finish(of, budget=16)
    assert [request.cached for request in requests] == [0, 40, 40]


def test_a_snapshot_serves_only_its_own_salt():
    of, found = hybrid(), []
    for salt in (b"a", b"b", b"a"):
        request = add(of, PROMPT, new=1, salt=salt)
        finish(of)
        found.append(request.cached)
    assert found == [0, 0, 40]
