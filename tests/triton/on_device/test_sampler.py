"""The Triton sampler, and the torch one on its device, give the very tokens of the host's."""

from dataclasses import replace

import pytest
import torch

from disagg_worker.core.sequence import NONE, SamplingParams
from disagg_worker.ops.torch import sampling as torch_sampling
from disagg_worker.sampling.gumbel import pick
from tests.support.paged import sampling_tensors

WARM = SamplingParams(temperature=1.0)


def compare(kernels, logits, samplings, masked=(), *, torch_too=True):
    """Each row has its own seed, unless it was given one, and its own choice and position."""
    positions = [7 * i + 1 if s else NONE for i, s in enumerate(samplings)]
    samplings = [
        replace(s, seed=s.seed or i, choice=i % 3) if s else WARM for i, s in enumerate(samplings)
    ]
    logits = logits.expand(len(samplings), -1).clone()
    logits[:, list(masked)] = -torch.inf
    expected = [
        pick(row.numpy(), sampling, at) if at != NONE and (row < torch.inf).all() else None
        for row, sampling, at in zip(logits.float(), samplings, positions, strict=True)
    ]
    params = sampling_tensors(samplings, positions, kernels.device)
    for sample in (kernels.sample, torch_sampling.sample)[: 1 + torch_too]:
        tokens = sample(logits.to(kernels.device), params).tolist()
        assert tokens == [NONE if token is None else token for token in expected]
    return expected


@pytest.mark.parametrize("vocab", [1, 255, 257, 4097])
def test_greedy_and_plain_draws_at_any_vocabulary_size(kernels, dtype, vocab):
    samplings = [SamplingParams(), *(SamplingParams(temperature=t) for t in (0.3, 1, 1, 2))]
    compare(kernels, (3 * torch.randn(5, vocab)).to(dtype), samplings)


@pytest.mark.parametrize(
    ("top_k", "top_p"),
    [(1, 1), (3, 1), (700, 1), (2**40, 1), (0, 1e-9), (0, 0.3), (0, 0.95), (12, 0.6)],
)
def test_filters(kernels, narrow, top_k, top_p):
    """The logits are flat enough that an unfiltered draw would seldom land among those kept."""
    logits = torch.randn(3, 4500).to(narrow)
    compare(kernels, logits, [replace(WARM, top_k=top_k, top_p=top_p)] * 3)


@pytest.mark.parametrize("limit", [{"top_k": 3}, {"top_p": 0.5}, {"top_k": 4, "top_p": 0.7}])
def test_a_filter_cuts_a_tie_after_the_lower_ids(kernels, limit):
    logits = torch.full((600,), -200.0)
    logits[[5, 255, 256, 300, 512, 599]] = torch.tensor([-0.0, 0.0, -0.0, 0.0, 0.0, 0.0])
    assert set(compare(kernels, logits, [replace(WARM, **limit)] * 8)) == {5, 255, 256}


def test_greedy_takes_the_lowest_id_of_a_tie(kernels, narrow):
    logits = torch.zeros(5000, dtype=narrow)
    logits[[300, 301, 4999]] = 1
    assert compare(kernels, logits, [SamplingParams()]) == [300]


def test_each_row_is_keyed_by_its_own_position(kernels):
    logits, positions = torch.randn(300), [5, 6, 7, 8, 12]
    expected = [pick(logits.numpy(), WARM, position) for position in positions]
    params = sampling_tensors([WARM] * 5, positions, kernels.device)
    assert kernels.sample(logits.repeat(5, 1).to(kernels.device), params).tolist() == expected
    assert len(set(expected)) > 3


def test_a_real_vocabulary(kernels, narrow):
    samplings = [SamplingParams(), WARM, replace(WARM, top_k=50, top_p=0.9)]
    logits = 2 * torch.randn(3, 128_256)
    logits[:, -200:] += 6
    compare(kernels, logits.to(narrow), samplings)


def test_extreme_seeds_temperatures_and_logits(kernels):
    seeds = [replace(WARM, seed=seed) for seed in (-1, -(2**63), 2**63, 2**64 - 1)]
    temperatures = [
        SamplingParams(temperature=t, top_p=p) for t in (1e-300, 1e300) for p in (1, 0.1)
    ]
    # Where unequal logits round to one weight, torch's top-p still ranks them by logit.
    compare(kernels, torch.randn(300), seeds + temperatures, torch_too=False)
    compare(kernels, torch.tensor([-3e38, 3e38, 0.0]), [WARM, replace(WARM, top_k=2, top_p=0.5)])


def test_masked_tokens_give_up_their_place(kernels, narrow):
    logits = torch.randn(4200).to(narrow)
    logits[[3, 4100, 4101]] = torch.tensor([20, 21, 9], dtype=narrow)
    masked = [4100, 3, *range(256, 512)]
    samplings = [SamplingParams(), WARM, replace(WARM, top_k=1), replace(WARM, top_p=0.1)]
    assert compare(kernels, logits, samplings, masked)[::2] == [4101, 4101]


def test_top_k_beyond_the_tokens_that_are_not_masked(kernels):
    assert compare(kernels, torch.randn(4), [replace(WARM, top_k=3)] * 2, [0, 1, 3]) == [2, 2]


@pytest.mark.parametrize("sampling", [SamplingParams(), replace(WARM, top_k=2, top_p=0.5)])
def test_a_row_with_nan_or_infinity_has_no_token_and_spoils_no_other(kernels, narrow, sampling):
    logits = torch.randn(5, 300).to(narrow)
    logits[0, 299], logits[1, 0], logits[2, 7] = torch.nan, torch.inf, -torch.inf
    tokens = compare(kernels, logits, [sampling] * 4 + [None], masked=[7])
    assert [token is None for token in tokens] == [True, True, False, False, True]
    assert compare(kernels, torch.randn(2), [sampling], masked=[0, 1]) == [None]
