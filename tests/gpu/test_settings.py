"""The GPU's settings and sizing, and errors that need no GPU to show."""

import importlib.util
import json
import os
import subprocess
from dataclasses import replace

import pytest
import torch

from disagg_api.errors import ConfigError
from disagg_api.spec import Spec
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.topology import Topology
from disagg_worker.loader.load_model import identify
from disagg_worker.loader.model_config import ModelConfig
from disagg_worker.loader.sizing import CUDA_CONTEXT_BYTES, NCCL_BYTES, STAGING_BYTES, estimate
from disagg_worker.ops.triton.kernels import TritonKernels
from disagg_worker.ops.vendor.libraries import libraries_for
from tests.model.harness import edit_config, runner_for
from tests.support.deployment import DISAGG
from tests.support.models import tiny_model
from tests.support.ports import reserved_port

CARD_BYTES = 80 << 30
SLIDING = {"use_sliding_window": True, "sliding_window": 8}


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path / "model", small_vocabulary=True, dtype="bfloat16")


def settings_with(role="decode", **engine):
    spec = Spec.model_validate({"model": {"name": "m"}, "engine": engine})
    return RuntimeSettings.from_spec(spec, role)


def sized(settings, model, *memory):
    return estimate(settings, ModelConfig.read(settings.speculation, model), *memory)


@pytest.mark.parametrize(
    ("role", "engine", "sizes"),
    [
        ("decode", {"maxBatchSize": 20}, (1, 2, 4, 8, 16, 20)),
        ("decode", {"maxBatchSize": 1}, (1,)),
        ("decode", {"cudaGraphs": {"batchSizes": [3, 9]}}, (3, 9)),
        ("decode", {"cudaGraphs": {"enabled": False}}, ()),
        ("prefill", {"maxBatchSize": 4}, (1, 2, 4)),
        ("prefill", {"batchGate": 1}, ()),
    ],
)
def test_a_cuda_worker_gets_triton_and_its_graph_sizes(role, engine, sizes):
    settings = settings_with(role, device="cuda", **engine)
    assert (settings.kernels, settings.graph_sizes) == ("triton", sizes)


@pytest.mark.parametrize(
    ("family", "engine", "tokens"),
    [
        ("deepseek_v3", {"device": "cuda"}, 32),
        ("deepseek_v3", {"device": "cuda", "kvCache": {"blockSize": 16}}, 16),
        ("deepseek_v3", {"device": "cpu"}, 16),
        ("llama", {"device": "cuda"}, 16),
    ],
)
def test_mla_on_a_gpu_gets_blocks_that_flashinfer_takes(tmp_path, family, engine, tokens):
    model = tiny_model(tmp_path, family, small_vocabulary=True, dtype="bfloat16")
    sizing = sized(settings_with(**engine), model, CARD_BYTES)
    assert (sizing.layout.block_tokens, sizing.notes) == (tokens, ())


def test_a_gpu_pool_takes_its_whole_fraction_and_fp8_doubles_its_tokens(model):
    wide, narrow = (
        sized(settings_with(device="cuda", kvCache={"dtype": dtype}), model, CARD_BYTES, 9 << 30)
        for dtype in ("auto", "fp8")
    )
    allowed = 0.85 * (
        CARD_BYTES - (9 << 30) - CUDA_CONTEXT_BYTES - STAGING_BYTES - wide.weight_bytes
    )
    assert 0 <= allowed - wide.pool_bytes < wide.layout.ranks[0].block_bytes[0]
    assert narrow.block_counts[0] // 2 == wide.block_counts[0]
    assert identify(narrow, [0]).fingerprint != identify(wide, [0]).fingerprint


def test_several_ranks_set_memory_aside_for_nccl_where_it_is_not_measured(model):
    settings = settings_with(device="cuda")
    one, two = (
        sized(replace(settings, shard=Topology(tensor=ranks).shards[0]), model, CARD_BYTES, 1)
        for ranks in (1, 2)
    )
    assert two.stages[0].running_bytes - one.stages[0].running_bytes == NCCL_BYTES


def test_a_checkpoint_that_a_gpu_would_run_in_float32_is_pointed_out(model):
    settings = settings_with(device="cuda")
    assert sized(settings, model, CARD_BYTES).notes == ()
    (note,) = sized(settings, edit_config(model, dtype="float32"), CARD_BYTES).notes
    assert note.startswith("model.dtype is float32")


def test_a_float16_checkpoint_stays_16_bit_on_a_gpu(model):
    sizing = sized(settings_with(device="cuda"), edit_config(model, dtype="float16"), CARD_BYTES)
    assert (sizing.dtype, sizing.kv_dtype, sizing.notes) == ("float16", "float16", ())


@pytest.mark.parametrize("quantization", [None, {"quant_method": "awq", "bits": 4}])
def test_it_still_pairs_with_a_role_on_the_cpu(model, quantization):
    roles = {"prefill": {"engine": {"device": "cuda"}}, "decode": {"engine": {"device": "cpu"}}}
    spec, model = (
        Spec.model_validate({"model": {"name": "m"}} | roles),
        edit_config(model, dtype="float16", quantization_config=quantization),
    )
    sizings = [sized(RuntimeSettings.from_spec(spec, role), model, CARD_BYTES) for role in roles]
    assert len({identify(sizing, [0]).fingerprint for sizing in sizings}) == 1


def test_the_interpreter_computes_in_float32_and_refuses_bfloat16(model):
    assert sized(settings_with(kernels="triton"), model, CARD_BYTES).dtype == "float32"
    with pytest.raises(ConfigError, match=r"engine\.kvCache\.dtype: .* set it to float32"):
        sized(settings_with(kernels="triton", kvCache={"dtype": "bfloat16"}), model, CARD_BYTES)


def test_without_triton_the_error_names_it(model, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="need Triton, which is not installed"):
        runner_for(model, kernels="triton")


@pytest.mark.parametrize("transport", ["ucx", "tcp"])
def test_a_cuda_worker_with_no_gpu_exits_with_the_fix(model, tmp_path, transport):
    spec = {"model": {"name": str(model)}, "engine": {"device": "cuda", "transport": transport}}
    manifest = {"apiVersion": "serving.disagg.dev/v1alpha1", "kind": "DisaggDeployment"}
    file = tmp_path / "spec.json"
    file.write_text(json.dumps(manifest | {"metadata": {"name": "chat"}, "spec": spec}))
    ports = [f"--port={reserved_port()}", f"--http-port={reserved_port()}"]
    result = subprocess.run(
        [*DISAGG, "worker", "--role=decode", "-f", file, *ports],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "DISAGG_WORKER_TOKEN": "a" * 32},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 2
    assert "engine.device: cuda needs an NVIDIA GPU" in result.stderr


@pytest.mark.parametrize("kinds", ["ab", ["sliding_attention"], ["full_attention", {}]])
def test_malformed_layer_types_are_named(tmp_path, kinds):
    folder = tiny_model(tmp_path, "qwen2", small_vocabulary=True, **SLIDING)
    edit_config(folder, layer_types=kinds)
    with pytest.raises(ConfigError, match=r"layer_types is .*; each of 2 must be"):
        runner_for(folder)


@pytest.mark.parametrize(
    ("engine", "prefill", "decode"),
    [
        ({"device": "cuda"}, 8192, 2048),
        ({"device": "cpu"}, 2048, 2048),
        ({"device": "cuda", "maxBatchTokens": 512}, 512, 512),
    ],
)
def test_prefill_on_a_gpu_takes_larger_steps_by_default(engine, prefill, decode):
    spec = Spec.model_validate({"model": {"name": "m"}, "engine": engine})
    found = [RuntimeSettings.from_spec(spec, role) for role in ("prefill", "decode")]
    assert [settings.max_batch_tokens for settings in found] == [prefill, decode]


def test_a_disabled_library_is_not_tried():
    kernels = TritonKernels(torch.device("meta"), torch.bfloat16)
    disabled = settings_with(device="cuda", disabledLibraries=["cudnn"]).disabled_libraries
    names = [library.name for library in libraries_for(kernels, disabled)]
    assert names == ["flash-attention", "cublas"]
