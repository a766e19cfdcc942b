"""The sampler's distribution, its keying, and its edges."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from disagg_worker.core.sequence import SamplingContext, SamplingParams, ScheduledSeq
from disagg_worker.sampling import gumbel as sampler
from disagg_worker.sampling.gumbel import GROUP_TOKENS, sample
from disagg_worker.sampling.sampler import Sampler
from tests.support.properties import seeded

# Three groups of unequal weight, of which the last is short.
LOGITS = np.random.default_rng(0).normal(0, 2, 2 * GROUP_TOKENS + 88).astype(np.float32)
DRAWS = 4000
WARM = SamplingParams(temperature=1.0, seed=11)

# A file or socket that an earlier test left open may be collected during these.
pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")


def row(*values):
    return np.array(values, np.float32)


def probabilities(logits, sampling):
    """By transformers' own filters."""
    scores = TemperatureLogitsWarper(sampling.temperature)(
        None, torch.tensor(logits)[None].double()
    )
    scores = TopKLogitsWarper(sampling.top_k or len(logits))(None, scores)
    return TopPLogitsWarper(sampling.top_p)(None, scores).softmax(-1)[0].numpy()


def fits(tokens, expected):
    """Pearson's test at the 0.01% level, over some 20 bins of tokens in order of probability."""
    counts = np.bincount(tokens, minlength=len(expected))
    if counts[expected == 0].any():
        return False
    order = np.argsort(-expected)[: np.count_nonzero(expected)]
    bins = (20 * (expected[order].cumsum() - expected[order])).astype(int)
    seen, due = np.bincount(bins, counts[order]), np.bincount(bins, expected[order] * len(tokens))
    seen, due = seen[due > 0], due[due > 0]
    statistic = ((seen - due) ** 2 / due).sum()
    return torch.special.gammaincc(*torch.tensor([len(due) - 1, statistic]) / 2) > 1e-4


def draws(logits, sampling, count=DRAWS, banned=()):
    return [sample(logits, sampling, position, banned) for position in range(count)]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 2.0},
        {"top_k": 12},
        {"top_p": 0.7},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_defines(changes):
    sampling = replace(WARM, **changes)
    assert fits(draws(LOGITS, sampling), probabilities(LOGITS, sampling))


@pytest.mark.parametrize("bias", [{"temperature": 1.1}, {"top_p": 0.95}, {"top_k": 200}], ids=str)
def test_a_slightly_biased_sampler_fails_the_same_check(bias):
    assert not fits(draws(LOGITS, replace(WARM, **bias)), probabilities(LOGITS, WARM))


@pytest.mark.parametrize("field", ["seed", "choice"])
def test_consecutive_seeds_and_choices_follow_the_distribution_too(field):
    tokens = [sample(LOGITS, replace(WARM, **{field: value}), 5) for value in range(DRAWS)]
    assert fits(tokens, probabilities(LOGITS, WARM))


def test_neighbouring_keys_draw_independently():
    flat = np.zeros(4, np.float32)
    base = np.array(draws(flat, WARM, 1001))
    next_seed = np.array(draws(flat, replace(WARM, seed=12), 1001))
    next_choice = np.array(draws(flat, replace(WARM, choice=1), 1001))
    pairs = [(base[:-1], base[1:])]
    for other in (next_seed, next_choice):
        pairs += [(base, other), (base[1:], other[:-1]), (base[:-1], other[1:])]
    for first, second in pairs:
        assert fits(4 * first + second, np.full(16, 1 / 16))


def splitmix(state, counter):
    bits = (state + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


@pytest.mark.parametrize("seed", [0, 1, 2**63, 2**64 - 1])
def test_a_draw_is_the_documented_function_of_its_key(seed):
    """Workers of two releases, or on two devices, continue one request only while this holds."""
    assert splitmix(0, 0) == 0xE220A8397B1DCDAF

    def race(weights, key, first):
        uniforms = [((splitmix(key, first + i) >> 12) + 0.5) / 2**52 for i in range(len(weights))]
        return np.argmax([w / -math.log(u) for w, u in zip(weights, uniforms, strict=True)]).item()

    weights = [math.exp(logit) for logit in LOGITS]
    groups = [weights[first : first + 256] for first in range(0, len(weights), 256)]
    for position in range(20):
        key = splitmix(splitmix(splitmix(0, seed), 3), position)
        group = race([sum(group) for group in groups], key, len(weights))
        token = 256 * group + race(groups[group], key, 256 * group)
        assert sample(LOGITS, SamplingParams(temperature=1, seed=seed, choice=3), position) == token


def test_rounding_noise_in_the_logits_rarely_changes_a_token():
    noisy = LOGITS + np.random.default_rng(1).normal(0, 0.01, len(LOGITS)).astype(np.float32)
    assert np.mean(np.equal(draws(LOGITS, WARM, 500), draws(noisy, WARM, 500))) > 0.97


@pytest.mark.parametrize(
    ("changes", "allowed"),
    [
        ({"temperature": 0}, {1}),
        ({"top_k": 1}, {1}),
        ({"top_k": 2}, {1, 2}),
        ({"top_k": 5}, {0, 1, 2, 4, 5}),
        ({"top_k": 1000}, {0, 1, 2, 3, 4, 5}),
        ({"top_p": 0}, {1}),
        ({"top_p": 1e-30}, {1}),
        ({"top_p": 0.5}, {1, 2, 4}),
        ({"top_k": 4, "top_p": 0.5}, {1, 2}),
        ({"top_p": 1 - 1e-12}, {0, 1, 2, 3, 4, 5}),
    ],
    ids=str,
)
def test_ties_at_a_cut_go_to_the_lowest_ids(changes, allowed):
    assert set(draws(row(0, 1, 1, 0, 1, 1), replace(WARM, **changes), 150)) == allowed


@pytest.mark.parametrize("temperature", [1e-4, 1e-38, 1e-46, 5e-324])
def test_tiny_temperatures_pick_the_best_token(temperature):
    sampling = replace(WARM, temperature=temperature, top_p=0.9)
    assert set(draws(LOGITS * 100, sampling, 20)) == {LOGITS.argmax()}


def test_banned_tokens_give_up_their_share_before_top_k_is_applied():
    banned, sampling = np.argsort(-LOGITS)[:3].tolist(), replace(WARM, top_k=5)
    rest = LOGITS.copy()
    rest[banned] = -np.inf
    assert fits(draws(LOGITS, sampling, 1000, banned), probabilities(rest, sampling))


@pytest.mark.parametrize("sampling", [SamplingParams(), WARM])
def test_there_is_no_token_when_a_logit_is_not_finite_or_all_are_banned(sampling):
    for bad in (np.nan, np.inf, -np.inf):
        assert sample(row(1, bad, 2), sampling, 0) is None
    assert sample(row(1, 2), sampling, 0, banned=[0, 1]) is None
    assert sample(row(1, 2), sampling, 0, banned=[0, -1, 2]) == 1


@seeded(300)
@given(
    logits=st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=2),
    sampling=st.builds(
        SamplingParams,
        temperature=st.floats(0, 1e308),
        top_p=st.floats(0, 1),
        top_k=st.integers(0, 2**32),
        seed=st.integers(0, 2**64 - 1),
    ),
)
def test_any_finite_row_gives_an_allowed_token_and_is_left_as_it_was(logits, sampling):
    given_row = row(*logits)
    token = sample(given_row, sampling, 0, banned=[0])
    assert 0 < token < len(logits)
    assert sum(logit > logits[token] for logit in logits[1:]) < (sampling.top_k or len(logits))
    assert sample(given_row, sampling, 0) is not None
    assert given_row.tolist() == logits


@pytest.mark.parametrize("changes", [{}, {"temperature": 0.6, "top_k": 12}, {"top_p": 0.7}])
def test_probabilities_are_those_of_the_draws(changes):
    sampling = replace(WARM, **changes)
    expected = probabilities(LOGITS, sampling)
    np.testing.assert_allclose(sampler.probabilities(LOGITS, sampling), expected, rtol=1e-4)


def test_each_output_row_is_keyed_on_the_position_that_it_predicts():
    at, context = draws(LOGITS, WARM, 23), SamplingContext([], 0)
    seqs = [
        ScheduledSeq([1, 2, *at[12:14]], 10, [], WARM, drafts=2, context=context),
        ScheduledSeq([1], 0, []),
        ScheduledSeq([1], 20, [], WARM, context=context),
    ]
    outputs = Sampler().outputs(seqs, np.stack([LOGITS] * 4))
    assert [output.tokens for output in outputs] == [at[12:15], (), [at[21]]]
