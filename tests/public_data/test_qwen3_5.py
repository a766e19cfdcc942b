"""The published config of Qwen3.5-397B-A17B has its published size, and passes `disagg check`."""

import json

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoConfig, Qwen3_5MoeForCausalLM

from disagg_api.spec.speculation import Speculation
from disagg_cli.main import main
from disagg_worker.core.topology import Shard
from disagg_worker.loader.model_config import ModelConfig


@pytest.fixture
def folder(published):
    return published.parent / "models-wanted/Qwen--Qwen3.5-397B-A17B"


def test_it_has_the_parameters_of_transformers_text_model(folder):
    with torch.device("meta"):
        model = Qwen3_5MoeForCausalLM(AutoConfig.from_pretrained(folder).text_config)
    ours = ModelConfig.read(Speculation(), folder).count_weights(Shard(), "bfloat16")
    assert ours.parameters == model.num_parameters()


def test_check_prints_the_bytes_of_a_token_and_of_a_request(folder, tmp_path):
    wide = {"tensor": 8, "expert": 8, "attentionData": True}
    spec = {
        "model": {"name": str(folder)},
        "engine": {"device": "cuda"},
        "prefill": {"parallel": {"tensor": 8}},
        "decode": {"parallel": wide},
    }
    kind = {"apiVersion": "serving.disagg.dev/v1alpha1", "kind": "DisaggDeployment"}
    (file := tmp_path / "big.json").write_text(
        json.dumps(kind | {"metadata": {"name": "big"}, "spec": spec})
    )
    result = CliRunner().invoke(main, ["check", "-f", str(file), "--memory", "139GiB"])
    assert result.stdout.count("396.3B parameters") == 2, result.output
    # 15 layers of 2 heads of 256, and 45 of 64 heads of 128 by 128 with 16 inputs of 12,416.
    assert "30 KiB of KV a token (bfloat16), plus 428 MiB a request" in result.stdout
    assert "two recurrent states of 180 MiB" in result.stdout
    assert "two recurrent states of 22.5 MiB" in result.stdout
    assert "not known" not in result.stdout
    assert "blockSize" not in result.stdout
