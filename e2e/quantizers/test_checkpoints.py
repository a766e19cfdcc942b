"""Checkpoints that the real tools wrote give those tools' logits, and stay packed in memory.

`make test-quantizers` installs the tools in two folders within the one that QUANTIZERS names.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from disagg_api.spec.speculation import Speculation
from disagg_worker.checkpoint.weights import StoredWeights
from disagg_worker.core.topology import Shard, Topology
from disagg_worker.loader.model_config import ModelConfig
from e2e.quantizers import tools
from tests.model.harness import logits_at, runner_for
from tests.support.models import tiny_model
from tests.support.ranks import on_ranks
from tests.support.weighing import Weighing, WeighingLoader

ENDS = [33, 59, 60]
OLDER = ("older_llmcompressor", "autoawq")
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 1}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 256}
SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # With two cores it would choose one, and then ask for two.
    "GPTQMODEL_CPU_WORKERS": "2",
}
TOOL_TIMEOUT_S = 600

pytestmark = [
    pytest.mark.timeout(TOOL_TIMEOUT_S + 60),
    pytest.mark.parametrize(
        ("tool", "name"), [(tool, name) for tool, names in tools.RECIPES.items() for name in names]
    ),
]


@pytest.fixture(scope="module")
def written_by(tmp_path_factory):
    plain = tmp_path_factory.mktemp("plain")
    tiny_model(plain / "llama", "llama", small_vocabulary=True, **SIZES)
    tiny_model(plain / "qwen3_moe", "qwen3_moe", small_vocabulary=True, **SIZES, **EXPERTS)

    @functools.cache
    def run(tool):
        out = tmp_path_factory.mktemp(tool)
        libraries = Path(os.environ["QUANTIZERS"], "older" if tool in OLDER else "current")
        env = os.environ | SETTINGS | {"PYTHONPATH": str(libraries.resolve())}
        command = [sys.executable, tools.__file__, tool, plain, out]
        options = {"capture_output": True, "text": True, "timeout": TOOL_TIMEOUT_S}
        return out, subprocess.run(command, env=env, cwd=out, **options)

    def written_by(tool):
        out, result = run(tool)
        assert result.returncode == 0, result.stderr[-4000:]
        return out

    return written_by


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_logits_are_the_tools_own(written_by, caplog, tool, name, kernels, ranks):
    def run(shard, peers):
        runner = runner_for(folder, peers, shard=shard, kernels=kernels, dtype="float32")
        return logits_at(runner, tools.TOKENS, ENDS)

    folder = written_by(tool) / name
    expected = np.load(folder.with_suffix(".npy"))[[end - 1 for end in ENDS]]
    np.testing.assert_allclose(on_ranks(Topology(ranks), run)[0], expected, atol=2e-4)
    # Such as that a kernel was passed over, or that the config misled the sizing.
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]


def test_the_weights_take_no_more_than_on_disk_and_as_much_as_is_counted(written_by, tool, name):
    folder, ops = written_by(tool) / name, Weighing()
    model_config = ModelConfig.read(Speculation(), folder)
    weights = StoredWeights.open(folder)
    model_config.build([WeighingLoader(weights, ops, "bfloat16", Shard(), 64)])
    on_disk = sum(tensor.size_bytes for tensor in weights.catalog.index.values())
    # A zero point takes a byte where it had half of one, and each row has a scale of its own.
    assert ops.size_bytes <= 1.05 * on_disk
    counted = model_config.with_tensors().count_weights(Shard(), "bfloat16").weight_bytes
    assert counted == pytest.approx(ops.size_bytes, rel=0.005)
