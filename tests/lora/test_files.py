"""Finding an adapter's files, and refusing those that we would not compute as peft does."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from peft import IA3Config, get_peft_model
from safetensors.torch import load_file, save_file

from disagg_api.errors import ConfigError, DownloadError, adapter_error
from disagg_api.model_files.adapters import fetch_version, find_version
from disagg_api.streams import error_to_wire
from disagg_worker.core.adapters import LoraLimits
from tests.lora.saved import save_adapter
from tests.model.harness import runner_for, transformers_model
from tests.support.adapters import load_adapters
from tests.support.hub import NAME, running_hub
from tests.support.models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def runner(base):
    return runner_for(base, kernels="reference", lora=LoraLimits(1, 16), max_seq_len=64)


@pytest.fixture
def folder(adapters, tmp_path):
    """An adapter that the test may damage."""
    return shutil.copytree(adapters["plain"], tmp_path / "adapter")


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"r": 17}, "rank is 17, and the limit is 16; raise engine.lora.maxRank"),
        ({"rank_pattern": {"v_proj": 32}}, "rank is 32"),
        ({"use_dora": True}, "sets use_dora"),
        ({"modules_to_save": ["lm_head"]}, "sets modules_to_save"),
        ({"trainable_token_indices": [3, 4]}, "sets trainable_token_indices"),
        ({"alora_invocation_tokens": [3, 4]}, "sets alora_invocation_tokens"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "sets layer_replication"),
        ({"lora_bias": True}, "sets lora_bias"),
        ({"init_lora_weights": "pissa"}, "'pissa', which may change the base's weights"),
        ({"target_modules": ["embed_tokens"]}, "changes the embeddings .*embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
    ids=str,
)
def test_what_is_more_than_plain_lora_is_refused(base, runner, tmp_path, config, words):
    with pytest.raises(ConfigError, match=words):
        runner.model.adapters.check(save_adapter(base, tmp_path, **config))


def test_an_adapter_of_routed_experts_is_refused(tmp_path):
    model = tiny_model(tmp_path / "model", "qwen3_moe", small_vocabulary=True)
    runner = runner_for(model, kernels="reference", lora=LoraLimits(1, 16), max_seq_len=64)
    with pytest.raises(ConfigError, match="routed experts"):
        runner.model.adapters.check(save_adapter(model, tmp_path, target_modules="all-linear"))


def test_another_method_is_refused(base, runner, tmp_path):
    get_peft_model(transformers_model(base), IA3Config()).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="peft_type is 'IA3'"):
        runner.model.adapters.check(tmp_path)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"hidden_size": 32}, r"q_proj.lora_A.weight' is \[8, 32\], where .* need \[8, 64\]"),
        ({"num_hidden_layers": 3}, "adapts 'model.layers.2.self_attn.q_proj', which is not"),
    ],
)
def test_an_adapter_of_another_model_is_refused(runner, tmp_path, other, words):
    model = tiny_model(tmp_path / "other", small_vocabulary=True, **other)
    with pytest.raises(ConfigError, match=words):
        runner.model.adapters.check(save_adapter(model, tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"r": 4}, "need"),
        ({"lora_alpha": "16"}, "lora_alpha has '16' for a number"),
        ({"lora_alpha": float("nan")}, "lora_alpha has nan"),
        ({"rank_pattern": ["q_proj"]}, "must map"),
        ({"rank_pattern": {"[": 8}}, "is no pattern"),
        ({"rank_pattern": {"x{99999999999}": 8}}, "is no pattern"),
        ({"alpha_pattern": {"(.+)+x": 8}}, "too complex"),
        ({"from_a_later_peft": True}, "sets from_a_later_peft"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_trusted_is_refused(runner, folder, changes, words):
    edit(folder, **changes)
    with pytest.raises(ConfigError, match=words):
        runner.model.adapters.check(folder)


def test_a_refusal_can_be_sent_whatever_the_files_hold():
    error = adapter_error("sql", ConfigError("\ud800" + "x" * 10**7))
    assert error_to_wire(error).ByteSize() < 4096


def test_damaged_weights_are_refused(runner, folder):
    tensors = load_file(path := folder / "adapter_model.safetensors")
    name = min(tensors)
    for changed, words in (
        (tensors | {name: tensors[name] * torch.inf}, "not finite"),
        (tensors | {name: tensors[name].to(torch.int32)}, "is I32"),
        ({key: tensors[key] for key in tensors if key != name}, "one lora_A and one lora_B"),
        ({}, "adapts no layer"),
    ):
        save_file(changed, path)
        with pytest.raises(ConfigError, match=words):
            load_adapters(runner, [folder])
    path.write_bytes(b"version https://git-lfs")
    with pytest.raises(ConfigError, match="Git LFS pointer"):
        load_adapters(runner, [folder])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_values_that_are_not_finite_are_found_before_a_slot_is_given_up(runner, folder, dtype):
    path = folder / "adapter_model.safetensors"
    tensors = {name: values.to(dtype) for name, values in load_file(path).items()}
    last = tensors[name := max(tensors)].view(-1)
    last[0] = torch.finfo(dtype).max
    save_file(tensors, path)
    runner.model.adapters.check(folder)
    for value in (torch.nan, -torch.inf):
        last[-1] = value
        save_file(tensors, path)
        with pytest.raises(ConfigError, match=f"{name}' has values that are not finite"):
            runner.model.adapters.check(folder)


def test_a_folders_version_follows_both_files_and_no_other_is_given(folder, adapters):
    first = find_version(str(folder), None)
    assert first == find_version(str(adapters["plain"]), None)
    assert fetch_version(str(folder), first) == folder
    edit(folder, lora_alpha=170)
    second = find_version(str(folder), None)
    shutil.copy(adapters["stabilized"] / "adapter_model.safetensors", folder)
    assert len({first, second, find_version(str(folder), None)}) == 3
    with pytest.raises(DownloadError, match="may have changed"):
        fetch_version(str(folder), second)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(ConfigError, match=r"has no adapter_model\.safetensors"):
        find_version(str(folder), None)


def test_from_the_hub_a_router_takes_no_weights_and_a_worker_takes_its_commit(adapters, tmp_path):
    def call(expression, cache):
        code = f"from disagg_api.model_files.adapters import *; print({expression})"
        env = hub.environment(tmp_path / cache) | {"PYTHONPATH": ":".join(sys.path)}
        return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()

    with running_hub() as hub:
        hub.push_folder(first := "a1" * 20, adapters["plain"])
        assert call(f"find_version({NAME!r}, None)", "router") == first
        assert list(hub.downloads) == ["adapter_config.json"]
        hub.push_folder("b2" * 20, adapters["stabilized"])
        fetched = call(f"fetch_version({NAME!r}, {first!r})", "worker")
    assert find_version(fetched, None) == find_version(str(adapters["plain"]), None)
