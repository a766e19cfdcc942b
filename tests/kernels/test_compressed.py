"""DeepSeek-V4's native operations on every instruction set, through a model of odd sizes."""

import numpy as np
import pytest

from disagg_worker.ops import selection
from tests.model.harness import logits_at, random_tokens, runner_for
from tests.support.deepseek_v4 import CONFIG, ODD, tiny_v4

TOKENS, ENDS = random_tokens(132, CONFIG["vocab_size"]), [2, 37, 127, 128, 132]
SMALL = {"kv_max_tokens": 1024, "max_batch_size": 2, "max_batch_tokens": 256}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_v4(tmp_path_factory.mktemp("v4"), **ODD)


@pytest.fixture(scope="module")
def expected(folder):
    return logits_at(runner_for(folder, kernels="reference", **SMALL), TOKENS, ENDS)


def test_they_give_the_reference_s_logits_with_the_same_bits_in_any_chunks(
    kernels, folder, expected, monkeypatch
):
    monkeypatch.setattr(selection, "select_backend", lambda choice, threads: kernels)
    runner = runner_for(folder, **SMALL)
    assert runner.model.ops.backend.name == kernels.name
    found = logits_at(runner, TOKENS, ENDS)
    assert set(runner.model.ops.kernel_names().values()) == {kernels.name}
    np.testing.assert_allclose(found, expected, atol=3e-4, rtol=0)
    np.testing.assert_array_equal(logits_at(runner, TOKENS, ENDS[-1:]), found[-1:])
