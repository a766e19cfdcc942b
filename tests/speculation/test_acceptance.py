"""The verifier and each acceptance rule, on models whose distributions are known."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from disagg_api.errors import Code
from disagg_worker.core.sequence import SamplingContext, SamplingParams, ScheduledSeq
from disagg_worker.sampling.gumbel import key_of
from disagg_worker.sampling.sampler import Sampler
from disagg_worker.spec_decode import acceptance
from tests.speculation.toy import generate, markov, step, toy_steps

# A file or socket that an earlier test left open may be collected during these.
pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(0, 2, (300, 300))
TARGET, NEAR = markov(LOGITS), markov(LOGITS + RANDOM.normal(0, 0.2, LOGITS.shape))
SAMPLINGS = [
    SamplingParams(),
    SamplingParams(1.0, seed=1),
    SamplingParams(0.8, top_p=0.9, top_k=20, seed=2),
]
either_runner = pytest.mark.parametrize("device", [False, True], ids=["host", "device"])


def drafting(target=TARGET, draft=NEAR, device=False, **spec):
    return toy_steps(target, draft, device, method="draft", model="toy", **spec)


def plain(prompt, count, sampling=SAMPLINGS[0], target=TARGET, **context):
    return generate(toy_steps(target), prompt, count, sampling, propose=0, **context)[0]


@either_runner
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_exact_changes_no_token_and_accepts_sampled_drafts_too(sampling, device):
    drafter = drafting(device=device)
    tokens, steps = generate(drafter, [5], 120, sampling)
    assert tokens == plain([5], 120, sampling)
    # With noise of its own, a sampled draft would pass about once in ten.
    assert len(steps) < 60


@either_runner
@pytest.mark.parametrize("min_length", range(1, 9))
def test_the_ban_on_stop_tokens_ends_at_its_own_row(min_length, device):
    wants_to_stop = markov([[0, 1, 2]] * 3)
    drafter = drafting(wants_to_stop, wants_to_stop, device)
    tokens, steps = generate(drafter, [0], 20, stop_tokens=[2], min_length=min_length)
    assert tokens == [1] * (min_length - 1) + [2]
    assert len(steps) == 1 + math.ceil((min_length - 1) / 4)
    assert not steps[-1].drafts


def test_a_draft_whose_logits_are_not_finite_is_no_draft():
    def broken(history):
        return TARGET(history) * (np.nan if len(history) % 5 == 0 else 1)

    tokens, steps = generate(drafting(draft=broken), [5], 40, propose=8)
    assert tokens == plain([5], 40)
    assert max(len(step.drafts) for step in steps) == 4


def test_a_target_whose_logits_are_not_finite_fails_where_it_would_without_drafts():
    def broken(history):
        return TARGET(history) * (np.nan if len(history) == 4 else 1)

    tokens, steps = generate(drafting(broken, TARGET), [5], 40)
    assert tokens == plain([5], 3)
    assert steps[-1].error.code is Code.INTERNAL


def test_a_small_model_keeps_within_the_rows_of_a_step():
    drafter = drafting(max_tokens=4)
    assert generate(drafter, [5, 6, 7, 8], 30)[0] == plain([5, 6, 7, 8], 30)
    assert max(tokens for _, tokens in drafter.model.passes) == 4


# ---- Rejection ----

P = np.array([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5], [0.45, 0.1, 0.45]])
Q = np.array([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1], [0.3, 0.6, 0.1]])
SEEDS, LENGTH = 1200, 4
# Of chi-squared with 80 degrees of freedom, at the 0.01% level.
CRITICAL = 135.8


def misfit(drafter):
    """Pearson's statistic for whole answers, which span accepted, replaced and bonus tokens."""
    seen = Counter(
        tuple(generate(drafter, [0], LENGTH, SamplingParams(1.0, seed=seed), propose=2)[0])
        for seed in range(SEEDS)
    )
    due = {
        answer: SEEDS * math.prod(P[pair] for pair in itertools.pairwise((0, *answer)))
        for answer in itertools.product(range(3), repeat=LENGTH)
    }
    return sum((seen[answer] - count) ** 2 / count for answer, count in due.items())


def rejecting(**more):
    return drafting(markov(np.log(P)), markov(np.log(Q)), acceptance="rejection", **more)


class ReplacesFromTheTarget(acceptance.RejectionSampler):
    def decide(self, logits, seq, position, draft):
        return draft if super().decide(logits, seq, position, draft) == draft else None


def test_rejection_keeps_the_distribution():
    assert misfit(rejecting()) < CRITICAL


def test_a_verifier_that_replaces_from_the_whole_target_fails_that_test():
    steps = rejecting()
    steps._sampler = Sampler(ReplacesFromTheTarget())
    assert misfit(steps) > CRITICAL


def test_a_verifier_that_tests_with_the_drafts_own_noise_fails_that_test(monkeypatch):
    monkeypatch.setattr(acceptance, "key_of", lambda sampling, at, _: key_of(sampling, at))
    assert misfit(rejecting()) > CRITICAL


@either_runner
def test_rejection_accepts_the_overlap_of_the_distributions(device):
    target, draft = markov(np.log([P[0]] * 3)), markov(np.log([Q[0]] * 3))
    drafter = drafting(target, draft, device, acceptance="rejection")
    tokens, steps = generate(drafter, [0], 1600, SamplingParams(1.0), propose=1)
    assert len(tokens) / len(steps) - 1 == pytest.approx(np.minimum(P[0], Q[0]).sum(), abs=0.05)


def test_rejection_gives_no_token_that_the_sampler_would_not():
    sampling = SamplingParams(1.0, top_k=2)
    tokens, _ = generate(rejecting(), [0], 300, sampling, stop_tokens=[1], min_length=1000)
    assert set(tokens) == {0, 2}
    tokens, _ = generate(rejecting(), [0], 300, sampling)
    assert (0, 2) not in set(itertools.pairwise(tokens))
    assert generate(rejecting(), [1], 9)[0] == plain([1], 9, target=markov(np.log(P)))


def test_a_step_that_is_run_again_does_not_use_the_distributions_of_later_drafts():
    for seed in range(30):
        drafter, sampling = rejecting(), SamplingParams(1.0, seed=seed)
        seq = ScheduledSeq([0], 0, [[0]], sampling, propose=3, context=SamplingContext([0], 1))
        (first,) = step(drafter, seq)
        seq.context.tokens.extend(first.tokens)
        seq = replace(seq, tokens=[*first.tokens, *first.drafts], start=1, drafts=3)
        step(drafter, seq)
        again = [*first.tokens, *step(drafter, seq)[0].tokens]
        assert again == plain([0], len(again), sampling, markov(np.log(P)))


# ---- Relaxed ----

BEGIN, END = 4, 5
THOUGHTS = markov(np.log([[0.4, 0.3, 0.2, 0.08, 0.01, 0.01]] * 6))


def relaxed(prompt, draft, device=False, count=5, **fields):
    """The first token has no draft. `draft` gives the draft for a position."""
    markers = {"beginThinkingToken": BEGIN, "endThinkingToken": END}
    drafter = drafting(
        THOUGHTS,
        lambda history: np.eye(6)[draft(len(history))],
        device,
        acceptance="relaxed",
        relaxed=markers | fields,
    )
    return generate(drafter, prompt, count)[0]


@either_runner
@pytest.mark.parametrize(
    ("top_k", "delta", "passes"), [(3, 0.21, True), (2, 0.21, False), (3, 0.19, False)]
)
def test_relaxed_takes_a_draft_within_both_bounds(top_k, delta, passes, device):
    tokens = relaxed([BEGIN], lambda _: 2, device, topK=top_k, delta=delta)
    assert tokens == ([0, 2, 2, 2, 0] if passes else [0] * 5)


@pytest.mark.parametrize(
    ("prompt", "thinks"),
    [([1], False), ([BEGIN, 1], True), ([BEGIN, END], False), ([BEGIN, END, 1, BEGIN, 1], True)],
)
def test_the_last_marker_in_the_history_gives_the_phase(prompt, thinks):
    assert (1 in relaxed(prompt, lambda _: 1)) == thinks


def test_the_phase_ends_with_an_accepted_marker_in_the_middle_of_a_step():
    tokens = relaxed([BEGIN], lambda position: END if position == 3 else 1, count=9)
    assert tokens == [0, 1, END, 0, 0, 0, 0, 0, 0]


def test_a_rejected_marker_does_not_end_the_phase():
    tokens = relaxed([BEGIN], lambda position: END if position == 3 else 1, count=6, topK=2)
    assert tokens == [0, 1, 0, 1, 1, 1]
