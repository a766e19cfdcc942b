"""An operation needs only its torch implementation to run in a recorded step."""

import numpy as np
import pytest

from disagg_worker.core.topology import Topology
from tests.model.harness import logits_at, random_tokens, runner_for
from tests.support.models import SMALL_VOCABULARY, tiny_model
from tests.support.new_op import use_new_op
from tests.support.ranks import on_ranks

TOKENS, ENDS = random_tokens(40, SMALL_VOCABULARY), [7, 39, 40]


@pytest.mark.parametrize("topology", [Topology(), Topology(tensor=2, pipeline=2)])
def test_it_runs_among_the_cpu_kernels_on_any_ranks(topology, tmp_path, monkeypatch):
    folder = tiny_model(tmp_path, small_vocabulary=True)
    without = logits_at(runner_for(folder), TOKENS, ENDS)
    use_new_op(monkeypatch)
    expected = logits_at(runner_for(folder, kernels="reference"), TOKENS, ENDS)

    def as_rank(shard, peers):
        runner = runner_for(folder, peers, shard=shard, kernels="cpu")
        return logits_at(runner, TOKENS, ENDS), runner.model.ops.kernel_names()

    (logits, names), *_ = on_ranks(topology, as_rank)
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert np.abs(logits - without).max() > 0.1
    assert names.pop("add_waves") == "torch"
    assert all(name.startswith("cpu") for name in names.values())
