"""Rows go to the experts that the reference picks, and come back weighed as it weighs them."""

import pytest
import torch
from torch import float32

from disagg_worker.ops.backend import Backend
from disagg_worker.ops.interface import ExpertWeights, MoEGate
from disagg_worker.ops.noise import Noise
from disagg_worker.ops.table import Ops
from tests.kernels.harness import on_rows

EXPERTS, HIDDEN, ROWS = 12, 10, 200
NOISE = Noise(float32)
X, WEIGHT, BIAS = NOISE.floats(ROWS, HIDDEN), NOISE.floats(EXPERTS, HIDDEN), NOISE.floats(EXPERTS)
WEIGHTS = [
    ExpertWeights(NOISE.weight(6, HIDDEN), NOISE.weight(6, HIDDEN), NOISE.weight(HIDDEN, 6))
    for _ in range(EXPERTS)
]
GROUPED = {"score": "sigmoid", "bias": BIAS - 3, "groups": 4, "kept_groups": 2, "scale": 2.5}
ROUTERS = {
    "softmax": {"score": "softmax", "normalize": False},
    "groups, with every merit below zero": GROUPED,
    "softplus": {"score": "sqrt_softplus", "bias": BIAS},
    "by token, with repeats": {
        "score": "sqrt_softplus",
        "by_token": (NOISE.floats(ROWS, 3) * 100).int() % EXPERTS,
    },
    "all tied": GROUPED | {"weight": 0 * WEIGHT, "bias": None},
}


def mixed(kernels, options, x=X, held=range(EXPERTS), **keywords):
    options = dict(options)
    scorer = kernels.pack(options.pop("weight", WEIGHT))
    gate, experts = MoEGate(top_k=3, **options), kernels.pack_experts(held, WEIGHTS.__getitem__)
    return on_rows(
        kernels,
        x,
        lambda x, b: kernels.moe(x, kernels.linear(x, scorer), gate, experts, b, **keywords),
    )


@pytest.mark.parametrize(
    "keywords", [{}, {"held": range(1, 7), "weigh_input": True, "limit": 0.5}], ids=["all", "some"]
)
@pytest.mark.parametrize("options", ROUTERS.values(), ids=ROUTERS)
def test_experts_give_the_rows_of_the_reference(kernels, options, keywords):
    expected = mixed(Ops(Backend()), options, **keywords)
    torch.testing.assert_close(mixed(kernels, options, **keywords), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("options", ROUTERS.values(), ids=ROUTERS)
def test_a_row_whose_scores_are_not_finite_shows_it_and_harms_no_other(kernels, options, poison):
    x = X[:5].clone()
    x[2] = poison
    actual, others = mixed(kernels, options, x), [0, 1, 3, 4]
    assert actual[2].isnan().all()
    assert torch.equal(actual[others], mixed(kernels, options)[others])


def test_rows_may_share_columns_among_threads_and_waves(make_kernels):
    noise, hidden = Noise(float32), 600
    weights = ExpertWeights(
        noise.weight(2, hidden), noise.weight(2, hidden), noise.weight(hidden, 2)
    )
    x, router_weight = noise.floats(180, hidden), noise.weight(4, hidden)

    def run(kernels):
        scorer, gate = kernels.pack(router_weight), MoEGate(top_k=3, score="softmax")
        experts = kernels.pack_experts(range(4), lambda _: weights)
        return on_rows(
            kernels,
            x,
            lambda x, b: kernels.moe(x, kernels.linear(x, scorer), gate, experts, b, add=x),
        )

    torch.testing.assert_close(run(make_kernels(3)), run(Ops(Backend())), rtol=1e-5, atol=2e-5)
