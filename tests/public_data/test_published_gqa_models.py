"""gpt-oss, MiniMax-M2 and GLM-4.5 at their published sizes."""

import json
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Glm4MoeConfig

from disagg_worker.core.topology import Shard
from disagg_worker.loader.model_config import ModelConfig
from tests.public_data.test_published_models import NO_DRAFTS, build_on_meta, check  # noqa: F401

GPT_OSS, MINIMAX, GLM_AIR = "openai--gpt-oss-120b", "MiniMaxAI--MiniMax-M2.7", "GLM-4.5-Air"


@pytest.fixture
def folder(published, tmp_path, name):
    if name != GLM_AIR:
        return published.parent / "models-wanted" / name
    # transformers' defaults are that model's, but for these.
    own = {"head_dim": 128, "attention_bias": True, "dtype": "bfloat16"}
    Glm4MoeConfig(architectures=["Glm4MoeForCausalLM"], **own).save_pretrained(tmp_path / name)
    return tmp_path / name


def parameters_in_transformers(folder):
    fields = json.loads((folder / "config.json").read_text())
    fields.pop("quantization_config", None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields))
    return sum(tensor.numel() for tensor in model.state_dict().values())


@pytest.mark.parametrize(("name", "billions"), [(GPT_OSS, 117), (MINIMAX, 229), (GLM_AIR, 106)])
def test_it_builds_with_the_published_parameters(folder, billions):
    model_config = ModelConfig.read(NO_DRAFTS, folder)
    values, size_bytes = build_on_meta(model_config, Shard())
    tally = model_config.count_weights(Shard(), "bfloat16")
    assert (values, size_bytes) == (tally.parameters, tally.weight_bytes)
    assert values == parameters_in_transformers(folder)
    assert values / 1e9 == pytest.approx(billions, abs=1)


@pytest.mark.parametrize(
    ("name", "tensor", "layers", "head_dim"),
    [(GPT_OSS, 1, 18, 64), (MINIMAX, 4, 62, 128), (GLM_AIR, 2, 46, 128)],
)
def test_check_gives_the_true_bytes_of_a_token_and_a_request(
    check,  # noqa: F811
    folder,
    tensor,
    layers,
    head_dim,
):
    role = {"parallel": {"tensor": tensor}}
    result = check(folder, prefill=role, decode=role)
    assert result.exit_code == 0, result.stderr
    assert "not known" not in result.stdout
    # Keys and values of 8 heads in bfloat16, in the layers without a window.
    kib = layers * 2 * 8 * head_dim * 2 / tensor / 1024
    assert list(map(float, re.findall(r"([\d.]+) KiB of KV a token", result.stdout))) == [kib] * 2
    # As many of gpt-oss's layers have a window of 128 tokens, which touches 9 blocks of 16.
    windows = [f"{9 * 16 * kib / 1024:.3g}"] * 2 if folder.name == GPT_OSS else []
    assert re.findall(r"([\d.]+) MiB a request in windows", result.stdout) == windows
