"""KV offload bookkeeping. The simulator and test_any_schedule.py check the bytes it moves."""

import pytest

from disagg_worker.core.request import Finish, State
from disagg_worker.kv_cache.copy_plan import copies_of
from disagg_worker.kv_cache.events import KVEventSubscription
from disagg_worker.kv_cache.offload import SwapOp
from tests.worker.driving import PREFILL, add, finish, grant, run, scheduler

FIRST, SECOND = range(13), range(50, 63)


def served(s, prompt):
    request = add(s, prompt, new=1)
    finish(s)
    s.swapped(len(s.swaps.take()))
    return request


def after_two_prompts(host_blocks=8):
    """The second has pushed all three full blocks of the first out of the pool."""
    s = scheduler(4, host_blocks=host_blocks)
    return s, served(s, FIRST), served(s, SECOND)


def test_an_evicted_prefix_is_restored_after_its_place_has_been_saved():
    s, *_ = after_two_prompts()
    again = add(s, FIRST, new=1)
    assert (run(s), again.cached) == ([(12, 13)], 12)
    assert s.swaps.take() == [
        SwapOp(0, 0, [0, 1, 2], [3, 4, 5], to_host=True),
        SwapOp(0, 0, [0, 1, 2], [0, 1, 2], to_host=False),
    ]
    assert s.host_usage == (8, 5, 3, 0)


def test_a_small_offload_pool_keeps_the_start_of_a_prefix_and_never_saves_over_what_it_restores():
    s, *_ = after_two_prompts(host_blocks=2)
    again = add(s, FIRST, new=1)
    assert (run(s), again.cached) == ([(8, 13)], 8)
    assert [swap.to_host for swap in s.swaps.take()] == [False]


@pytest.mark.parametrize(
    ("prompt", "new", "state"), [(13, 1, State.RECEIVING), (FIRST, 0, State.RUNNING)]
)
def test_a_hand_off_waits_until_its_blocks_have_been_moved(prompt, new, state):
    s, *_ = after_two_prompts()
    request = grant(s, add(s, prompt, new=new, prefill=PREFILL))
    assert (run(s), request.state, request.computed) == ([], State.SWAPPING, 0)
    assert s.swapped(len(s.swaps.take()) - 1) == []
    assert (s.swapped(1), request.state) == ([request], state)


def test_a_request_that_ends_while_it_waits_for_swaps_holds_nothing():
    s, *_ = after_two_prompts()
    request = grant(s, add(s, 13, new=1, prefill=PREFILL))
    s.admit()
    s.end(request, Finish.CANCELLED)
    s.transfer_over(request)
    assert (s.usage.held, s.swapped(len(s.swaps.take()))) == (0, [])


@pytest.mark.parametrize(("host_blocks", "kept"), [(0, 0), (2, 2), (8, 3)])
def test_kv_events_cover_the_pool_and_the_offload_pool(host_blocks, kept):
    s = scheduler(4, host_blocks=host_blocks)
    first, subscription = served(s, FIRST), KVEventSubscription(s.kv_events)
    assert subscription.take(9) == (True, first.hashes, [])
    second = served(s, SECOND)
    changes = subscription.take(9)
    assert set(changes.removed) == set(first.hashes[kept:])
    assert set(KVEventSubscription(s.kv_events).take(9).stored) == {
        *first.hashes[:kept],
        *second.hashes,
    }


def test_a_reader_that_falls_behind_starts_over_in_pages():
    s = scheduler(4)
    subscription = KVEventSubscription(s.kv_events)
    subscription.take(9)
    *_, last = (served(s, 13) for _ in range(4))
    assert subscription.take(2) == (True, last.hashes[:2], [])
    assert (subscription.take(2), subscription.pending) == ((False, last.hashes[2:], []), False)


def test_neighbours_on_both_sides_move_as_one_copy():
    swap = SwapOp(0, 1, [4, 5, 9], [0, 1, 2], to_host=False)
    assert copies_of(swap, 10).tolist() == [[1, 0, 40, 20], [1, 20, 90, 10]]
