"""Checkpoints as people save them load, and those that cannot work are refused by name."""

import json
import shutil

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from disagg_api.errors import ConfigError
from disagg_worker.distributed.interface import SingleRank
from disagg_worker.executor.startup import load
from tests.model.harness import edit_config, runner_for, settings_for
from tests.support.models import tiny_model

DOWN = "model.layers.1.mlp.down_proj.weight"
INDEX = "model.safetensors.index.json"


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def tensor(folder, name):
    return load_file(folder / "model.safetensors")[name].copy()


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}, indent=2))
    (folder / "model.safetensors").unlink()


def refusal(folder):
    with pytest.raises(ConfigError) as caught:
        runner_for(folder)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "architectures is ['GPT2LMHeadModel']; it can"),
        ({"architectures": None}, "architectures is missing"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'; use a model with one of: silu"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method is 'hqq'; use a"),
        ({"quantization": {"bits": 4}}, "quantization.quant_method is missing"),
        ({"dtype": "float8_e4m3fn"}, "dtype is 'float8_e4m3fn'"),
        ({"dtype": None, "torch_dtype": "int8"}, "torch_dtype is 'int8'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters.rope_type is 'longrope'"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.factor is 2; it needs a rope_type"),
        ({"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor is missing"),
        (
            {"rope_scaling": {"type": "llama3", "low_freq_factor": 2, "high_freq_factor": 1}},
            "high_freq_factor is 1; it must be at least low_freq_factor",
        ),
        ({"rope_scaling": "yarn"}, "rope_scaling is 'yarn'; it must be an object"),
        ({"rope_scaling": {"mrope_section": [2, 3, 3]}}, "rope_scaling.mrope_section is"),
        ({"rope_parameters": {"full_attention": {}}}, "rope_parameters.full_attention is"),
        ({"rope_theta": 1}, "rope_theta is 1; it must be more than 1"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_interleaved": True}, "rope_interleaved is True"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "sliding-window attention is not"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "'sliding_attention']; all 2"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "hidden_size is '64'; it must be a whole number"),
        ({"hidden_size": 64.5}, "hidden_size is 64.5"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_hidden_layers": True}, "num_hidden_layers is True"),
        ({"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ({"num_key_value_heads": 3}, "it must divide num_attention_heads, 4"),
        ({"head_dim": 15}, "head_dim is 15"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ({"tie_word_embeddings": "false"}, "it must be true or false"),
        ({"tie_word_embeddings": True}, "set its tie_word_embeddings to false"),
        ({"num_hidden_layers": 1}, "is not part of the model (and 6 more)"),
        ({"attention_bias": True}, "'model.layers.0.self_attn.q_proj.bias' is missing"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(folder, changes, words):
    assert words in refusal(edit_config(folder, **changes))


def test_an_unsupported_model_is_refused_before_its_weights_are_looked_for(folder):
    (folder / "model.safetensors").unlink()
    assert "hidden_act" in refusal(edit_config(folder, hidden_act="gelu"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({DOWN: None}, f"tensor '{DOWN}' is missing"),
        ({"lm_head.weight": None}, "tensor 'lm_head.weight' is missing"),
        ({"score.weight": np.ones(2, np.float32)}, "'score.weight' is not part of the model"),
        ({DOWN: np.ones((96, 64), np.float32)}, f"'{DOWN}' is [96, 64], not [64, 96]"),
        ({DOWN: np.ones((64, 96), np.int8)}, f"'{DOWN}' is I8, as in NVFP4, but no config says"),
        ({DOWN: np.full((64, 96), np.nan, np.float32)}, "logits that are not finite"),
    ],
    ids=["missing", "no head", "extra", "misshapen", "quantized", "not finite"],
)
def test_a_wrong_tensor_is_refused(folder, changes, words):
    edit_tensors(folder, changes)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-10], "truncated, within tensor 'model.norm.weight'"),
        (lambda data: data[:100], "no valid safetensors header"),
        (lambda data: b"", "no valid safetensors header"),
        (lambda data: b"<!DOCTYPE html>", "no valid safetensors header"),
        (lambda data: data.replace(b'"shape"', b'"sheep"', 1), "no valid safetensors header"),
        (lambda data: data.replace(b":[0,", b":[4,", 1), "offsets of tensor 'lm_head.weight'"),
        (lambda data: data + data, "goes on after its last tensor"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "run `git lfs pull`"),
    ],
)
def test_a_damaged_weights_file_is_named(folder, damage, words):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(folder)
    assert words in message
    assert str(path) in message


def test_a_file_cut_short_while_it_loads_is_named(folder):
    def truncate(line):
        if line.startswith("loading weights"):
            (folder / "model.safetensors").write_bytes(b"")

    with pytest.raises(ConfigError, match="truncated, within tensor"):
        load(settings_for(folder), truncate, SingleRank())


def test_a_missing_or_doubled_shard_is_named(folder):
    shard(folder)
    shutil.copyfile(folder / "part-0.safetensors", folder / "part-1.safetensors")
    assert "is in both part-0.safetensors and part-1.safetensors" in refusal(folder)
    (folder / "part-1.safetensors").unlink()
    assert "has no part-1.safetensors" in refusal(folder)


@pytest.mark.parametrize("weight_map", [None, {}, [], {DOWN: 3}, {DOWN: "../other.safetensors"}])
def test_an_index_must_name_files_beside_it(folder, weight_map):
    shard(folder)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert f"{INDEX}: weight_map" in refusal(folder)


def test_redundant_tensors_that_real_checkpoints_carry_change_nothing(tmp_path):
    folder = tiny_model(tmp_path, small_vocabulary=True, tie_word_embeddings=True)
    plain = runner_for(folder).model.identity.fingerprint
    redundant = {
        "lm_head.weight": tensor(folder, "model.embed_tokens.weight"),
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32),
    }
    edit_tensors(folder, redundant)
    assert runner_for(folder).model.identity.fingerprint == plain


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_fingerprint_survives_moving_sharding_and_saving_on_windows(folder, encoding):
    copy = shutil.copytree(folder, folder.with_name("a copy"))
    shard(copy)
    for path in (copy / "config.json", copy / INDEX):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert (
        runner_for(copy).model.identity.fingerprint == runner_for(folder).model.identity.fingerprint
    )


def test_the_fingerprint_ignores_what_two_paired_workers_may_differ_in(folder):
    other = runner_for(folder, kernels="reference", block_tokens=64, max_seq_len=99)
    assert other.model.identity.fingerprint == runner_for(folder).model.identity.fingerprint


def test_the_fingerprint_tells_apart_one_weight_the_config_and_each_precision(folder):
    runners = [
        runner_for(folder),
        runner_for(folder, kv_dtype="bfloat16"),
        runner_for(folder, dtype="bfloat16", kv_dtype="float32"),
        runner_for(edit_config(folder, rope_theta=10_001)),
    ]
    tuned = tensor(folder, DOWN)
    tuned[37, 59] += 1e-6
    edit_tensors(folder, {DOWN: tuned})
    runners.append(runner_for(folder))
    assert len({runner.model.identity.fingerprint for runner in runners}) == len(runners)


def test_loading_reports_progress_and_lets_go_of_the_files(folder):
    lines = []
    runner = load(settings_for(folder), lines.append, SingleRank())
    assert lines[-2:] == ["loading weights: 371 KiB of 371 KiB", "warming up"]
    process = psutil.Process()
    held = [item.path for item in (*process.memory_maps(), *process.open_files())]
    assert not [path for path in held if path.startswith(str(folder))]
    assert (
        runner.model.ops.device.type,
        runner.sizing.architecture.vocab_size,
        runner.sizing.max_seq_len,
    ) == (
        "cpu",
        259,
        4096,
    )
