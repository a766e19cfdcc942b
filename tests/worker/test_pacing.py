"""Prompt chunks beside running streams, on devices of known speed."""

import random
from collections import deque
from statistics import median

import pytest

from disagg_worker.scheduler.pacing import CEILING, DEFAULT_SLOWDOWN, Chunk, Pacer
from tests.worker.driving import add, run, scheduler, sevens

BRIEF = 800


def cpu(streams, tokens, position):
    return 0.006 + 0.0004 * streams + tokens * 0.0003 * (1 + position / 3000)


def gpu(streams, tokens, position):
    """Tokens are free until the step is bound by arithmetic."""
    return max(0.012, (streams + tokens) * 0.00005) + tokens * position * 2e-10


def pacer_for(device, target_s=None):
    tokens = 8 if device is cpu else 512
    return Pacer(scheduler(interactive_tokens=tokens, time_between_tokens_s=target_s).config)


def serve(pacer, device, streams, length, start=0, noise=lambda: 1):
    """Computes a prompt with two steps in flight, and returns each step's time."""
    position, in_flight, times = start, deque(), []
    while position < start + length:
        left = start + length - position
        tokens = min(left, pacer.prompt_tokens(streams, [Chunk(position, left)], BRIEF))
        chunks = [Chunk(position, tokens)] if tokens else []
        pacer.launched(streams, chunks)
        times.append(device(streams, tokens, position) * noise())
        in_flight.append((streams, chunks, times[-1]))
        position += tokens
        if len(in_flight) == 2:
            pacer.step_took(*in_flight.popleft())
    return times


@pytest.mark.parametrize(("device", "length"), [(cpu, 8000), (gpu, 100_000)])
@pytest.mark.parametrize("streams", [1, 32])
def test_by_default_a_step_takes_a_small_multiple_of_one_with_no_prompt(device, length, streams):
    times = serve(pacer_for(device), device, streams, length)[8:]
    idle_s = device(streams, 0, 0)
    assert median(times) == pytest.approx(DEFAULT_SLOWDOWN * idle_s, rel=0.1)
    assert max(times) < 2 * idle_s


@pytest.mark.parametrize("target_s", [0.009, 0.05])
def test_the_spec_s_target_is_kept_and_used(target_s):
    times = serve(pacer_for(cpu, target_s), cpu, 1, 4000)[4:]
    assert 0.8 * target_s < median(times) <= max(times) <= target_s


@pytest.mark.parametrize(
    ("streams", "prompts", "target_s", "step_s"),
    [
        (4, [Chunk(0, 100)] * 3, None, CEILING * cpu(1, 0, 0)),
        (4, [Chunk(0, 100)] * 2, None, DEFAULT_SLOWDOWN * cpu(4, 0, 0)),
        (4, [Chunk(0, 2000)] * 20, None, DEFAULT_SLOWDOWN * cpu(4, 0, 0)),
        (32, [Chunk(0, 100)] * 3, None, 1.25 * cpu(32, 0, 0)),
        (4, [Chunk(0, 100)] * 3, 0.012, 0.9 * 0.012),
    ],
    ids=["a burst", "two prompts", "long prompts", "a full batch", "the spec's target"],
)
def test_only_a_burst_of_short_prompts_lengthens_a_small_batch_s_steps(
    streams, prompts, target_s, step_s
):
    pacer = pacer_for(cpu, target_s)
    serve(pacer, cpu, 1, 250)
    serve(pacer, cpu, streams, 250)
    tokens = pacer.prompt_tokens(streams, prompts, BRIEF)
    assert cpu(streams, tokens, 0) == pytest.approx(step_s, rel=0.1)


def test_a_burst_s_first_step_keeps_to_the_ceiling_where_a_chunk_s_first_tokens_are_free():
    pacer, brief = pacer_for(gpu), 5000
    for _ in range(40):
        serve(pacer, gpu, 1, 1000)
    tokens = pacer.prompt_tokens(1, [Chunk(0, 1000)] * 3, brief)
    assert gpu(1, tokens, 0) == pytest.approx(CEILING * gpu(1, 0, 0), rel=0.1)


def test_a_prompt_goes_on_under_a_target_that_cannot_be_met():
    times = serve(pacer_for(cpu, 0.001), cpu, 1, 1000)
    assert len(times) < 550


def test_a_prompt_that_starts_deep_in_its_cache_does_not_get_a_shallow_one_s_chunks():
    pacer = pacer_for(cpu)
    serve(pacer, cpu, 1, 250)
    assert max(serve(pacer, cpu, 1, 200, start=8000)) < 2 * cpu(1, 0, 0)


def test_the_target_follows_the_batch():
    pacer = pacer_for(cpu)
    for streams, target_s in [
        (1, DEFAULT_SLOWDOWN * cpu(1, 0, 0)),
        (16, CEILING * cpu(1, 0, 0)),
        (40, 1.25 * cpu(40, 0, 0)),
        (2, DEFAULT_SLOWDOWN * cpu(2, 0, 0)),
    ]:
        serve(pacer, cpu, streams, 1000)
        assert pacer.target_s == pytest.approx(target_s)


def test_steps_that_are_slow_for_other_reasons_hardly_slow_the_prompt():
    rng = random.Random(1)
    noisy = serve(pacer_for(cpu), cpu, 1, 4000, noise=lambda: 20 if rng.random() < 0.03 else 1)
    assert len(noisy) < 1.15 * len(serve(pacer_for(cpu), cpu, 1, 4000))


@pytest.mark.parametrize(("streams", "tokens"), [(0, 32), (1, 8)])
def test_only_beside_a_stream_is_a_prompt_paced(streams, tokens):
    s = scheduler(64, interactive_tokens=8)
    for _ in range(streams):
        add(s, 2, new=9)
        run(s)
    prompt = add(s, 40)
    s.admit()
    s.allocate_slots()
    plan = s.plan(32, pacer=Pacer(s.config))
    assert (plan.streams, plan.chunks) == (streams, [Chunk(0, tokens)])
    step = s.begin(plan)
    s.complete(step, [sevens(seq) for seq in step.seqs])
    assert prompt.computed == tokens
