"""`model.quantization: int8`, which rounds a plain checkpoint's weights as they load."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from disagg_api.errors import ConfigError
from disagg_worker.core.topology import Topology
from disagg_worker.loader.model_config import ModelConfig
from disagg_worker.loader.sizing import ANY_MEMORY_BYTES, estimate
from tests.model.harness import (
    logits_at,
    random_tokens,
    runner_for,
    settings_for,
    transformers_logits,
    transformers_model,
)
from tests.support.models import SMALL_VOCABULARY, tiny_model
from tests.support.quantize import quantize
from tests.support.ranks import on_ranks

TOKENS, ENDS = random_tokens(40, SMALL_VOCABULARY), [33, 39, 40]


def rounded_twin(folder, twin):
    shutil.copytree(folder, twin)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.dim() == 2 and not name.endswith(".gate.weight"):
            step = tensor.abs().amax(1, keepdim=True) / 127
            tensors[name] = (tensor / step).round() * step
    save_file(tensors, twin / "model.safetensors")
    return twin


def sizing_of(folder, **changes):
    settings = settings_for(folder, **changes)
    return estimate(settings, ModelConfig.read(settings.speculation, folder), ANY_MEMORY_BYTES)


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("qwen3_moe", False)])
def test_any_layout_gives_the_logits_of_transformers_on_rounded_weights(tmp_path, family, tied):
    folder = tiny_model(tmp_path / "m", family, small_vocabulary=True, tie_word_embeddings=tied)
    twin = transformers_model(rounded_twin(folder, tmp_path / "twin"))
    expected, plain = transformers_logits(twin, TOKENS, ENDS), runner_for(folder)
    assert np.abs(logits_at(plain, TOKENS, ENDS) - expected).max() > 2e-3

    def run(shard, peers):
        kernels = "cpu" if shard.topology.ranks == 1 else "reference"
        runner = runner_for(folder, peers, shard=shard, kernels=kernels, quantization="int8")
        return logits_at(runner, TOKENS, ENDS), runner.model.identity.fingerprint

    results = [on_ranks(topology, run)[0] for topology in (Topology(), Topology(tensor=2))]
    for logits, fingerprint in results:
        np.testing.assert_allclose(logits, expected, atol=2e-4)
        assert fingerprint == results[0][1] != plain.model.identity.fingerprint


@pytest.mark.parametrize("family", ["deepseek_v3", "llama4_scout"])
def test_the_cpu_kernels_agree_with_the_reference_on_other_families(tmp_path, family):
    folder = tiny_model(tmp_path, family, small_vocabulary=True)
    runners = (runner_for(folder, kernels=k, quantization="int8") for k in ("cpu", "reference"))
    np.testing.assert_allclose(*(logits_at(each, TOKENS, ENDS) for each in runners), atol=2e-4)


def test_sizing_counts_a_byte_for_each_weight_and_a_scale_for_each_row(tmp_path):
    folder = tiny_model(tmp_path, small_vocabulary=True)
    tensors = load_file(folder / "model.safetensors").values()
    expected = sum(t.numel() + 4 * len(t) if t.dim() == 2 else 4 * t.numel() for t in tensors)
    sizing = sizing_of(folder, quantization="int8")
    assert (sizing.weight_bytes, sizing.precision) == (expected, "INT8, float32")


def test_triton_and_quantized_checkpoints_are_refused(tmp_path):
    folder = tiny_model(tmp_path / "plain", "qwen2", small_vocabulary=True)
    with pytest.raises(ConfigError, match=r"model.quantization: int8 is for the CPU"):
        sizing_of(folder, quantization="int8", kernels="triton")
    with pytest.raises(ConfigError, match=r"model.quantization: .* already FP8; remove it"):
        sizing_of(quantize(folder, tmp_path / "fp8", "fp8-tensor"), quantization="int8")
