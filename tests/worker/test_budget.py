from disagg_worker.scheduler.planner import RECOVERY_STEPS, TokenBudget
from tests.worker.driving import scheduler


def budget():
    return TokenBudget(scheduler(max_batch_tokens=2048, step_target_s=15).config)


def full_steps(of, count, tokens_per_s):
    sizes = []
    for _ in range(count):
        sizes.append(of.tokens)
        of.step_took(sizes[-1], sizes[-1] / tokens_per_s)
    return sizes


def test_a_fast_device_soon_takes_the_largest_steps():
    assert full_steps(budget(), 5, tokens_per_s=10_000) == [256, 512, 1024, 2048, 2048]


def test_a_slow_device_never_takes_a_step_long_enough_to_look_like_a_stall():
    assert full_steps(budget(), 3, tokens_per_s=10) == [256, 150, 150]


def test_one_frozen_step_leaves_a_token_for_each_request_and_is_soon_forgotten():
    of = budget()
    of.step_took(1, 1000)
    assert full_steps(of, 9, tokens_per_s=10_000) == [8 << shift for shift in range(9)]


def test_running_out_of_memory_halves_steps_until_a_run_of_them_has_fitted():
    of = budget()
    of.step_did_not_fit(100)
    assert full_steps(of, RECOVERY_STEPS + 1, 10_000) == [50] * RECOVERY_STEPS + [100]


def test_a_step_takes_about_a_second_at_most():
    assert full_steps(budget(), 4, tokens_per_s=600) == [256, 512, 600, 600]


def test_a_token_s_cost_comes_from_steps_that_do_more_than_read_the_weights():
    of = budget()
    of.step_took(1, 0.01)
    assert of.token_s is None
    of.step_took(500, 0.25)
    of.step_took(1, 0.01)
    assert (of.token_s, of.brief_tokens) == (0.0005, 500)
