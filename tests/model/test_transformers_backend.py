"""Models with no family of ours, on transformers' code: each is right, or refused by name."""

import functools
import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.olmo import modeling_olmo

from disagg_api.errors import ConfigError
from disagg_api.spec.speculation import Speculation
from disagg_worker.core.topology import Shard, Topology
from disagg_worker.loader.model_config import ModelConfig
from disagg_worker.loader.sizing import ANY_MEMORY_BYTES, estimate
from disagg_worker.models.registry import FAMILIES
from disagg_worker.models.transformers_backend import trace
from tests.model.harness import (
    edit_config,
    logits_at,
    logits_in_random_batches,
    random_tokens,
    runner_for,
    settings_for,
)
from tests.model.split import split_logits
from tests.support.models import SMALL_VOCABULARY
from tests.support.transformers_models import WINDOW, logits_after, tiny_transformers_model

SEQUENCES = [random_tokens(70, SMALL_VOCABULARY, seed) for seed in range(2)]
ENDS, HANDED_OFF = [1, 16, 21, 63, 64, 65, 70], 63
LONGROPE = {"rope_type": "longrope", "short_factor": [1.1] * 8, "long_factor": [4.0] * 8}
MODELS = {
    "gemma3": ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"] * 2}),
    "phi3": ("phi3", {}),
    "olmo": ("olmo", {"clip_qkv": 1.5}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "experts and narrow values": ("deepseek_v2", {}),
    "longrope": ("phi3", {"original_max_position_embeddings": 80, "rope_parameters": LONGROPE}),
    "dynamic rope": ("olmo", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        folder, (model_type, changes) = tmp_path_factory.mktemp("model"), MODELS[name]
        return folder, tiny_transformers_model(folder, model_type, **changes)

    return save


@pytest.fixture
def olmo(saved, tmp_path):
    """A copy that the test may damage."""
    return shutil.copytree(saved("olmo")[0], tmp_path / "olmo")


def expected_logits(model):
    return np.stack([logits_after(model, tokens, ENDS) for tokens in SEQUENCES])


def assert_split_gives(expected, folder):
    found = split_logits(folder, SEQUENCES, ENDS, HANDED_OFF)
    np.testing.assert_allclose(found, expected, atol=1e-3 * expected.std(), rtol=0)


def sized(folder, **changes):
    """As `disagg check` does it."""
    settings = settings_for(folder, **changes)
    return estimate(settings, ModelConfig.read(settings.speculation, folder), ANY_MEMORY_BYTES)


def config_only(folder, model_type, **fields):
    architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, "SomeModel")]
    config = {"model_type": model_type, "architectures": architectures} | fields
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_those_of_eager_attention_through_prefill_hand_off_and_decode(saved, name):
    folder, model = saved(name)
    assert_split_gives(expected_logits(model), folder)


def test_chunks_and_companions_change_nothing(saved):
    folder, model = saved("gemma3")
    sequences = [random_tokens(length, SMALL_VOCABULARY) for length in (1, 30, 75, 256)]
    expected = np.concatenate([logits_after(model, each, [len(each)]) for each in sequences])
    runner = runner_for(folder)
    found = logits_in_random_batches(runner, sequences, seed=0)
    np.testing.assert_allclose(found, expected, atol=3e-4, rtol=0)
    assert [group.window for group in runner.sizing.layout.groups] == [None, WINDOW]
    assert runner.model.ops.kernel_names()["attention"] == "sdpa"


@pytest.mark.parametrize("name", ["gemma3", "experts and narrow values"])
def test_bfloat16_passes_the_test_at_start_up_and_stays_close(saved, name):
    folder, model = saved(name)
    found = logits_at(runner_for(folder, dtype="bfloat16"), SEQUENCES[0], ENDS)
    expected = logits_after(model, SEQUENCES[0], ENDS)
    assert 0 < np.median(np.abs(found - expected)) < 0.05 * expected.std()


def test_a_config_alone_gives_the_sizes_and_says_that_it_is_slower(tmp_path):
    sizing = sized(config_only(tmp_path, "gpt2"))
    assert sizing.weight_bytes == 4 * 124_439_808
    assert sizing.layout.ranks[0].block_bytes == (16 * 12 * 2 * 768 * 4,)
    assert sizing.max_seq_len == 1024
    (note,) = sizing.notes
    assert "GPT2LMHeadModel runs on the model code of transformers" in note
    assert "slower path" in note


def test_only_a_gpu_keeps_16_bits_by_default(olmo):
    edit_config(olmo, dtype="bfloat16")
    assert [sized(olmo, device=each).dtype for each in ("cpu", "cuda")] == ["float32", "bfloat16"]


def test_longrope_ends_the_context_where_it_would_change_the_cached_keys(saved):
    sizing = sized(saved("longrope")[0])
    assert sizing.max_seq_len == 80
    assert "limited to 80 tokens of the model's 256, since LongRoPE" in sizing.notes[-1]


@pytest.mark.parametrize(
    ("model_type", "fields", "words"),
    [
        ("gemma2", {}, "soft-capping"),
        ("granite_swa", {}, "its attention has sinks"),
        ("bloom", {}, "its attention is its own"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("mamba", {}, "layers of type linear_attention"),
        ("lfm2", {"full_attn_idxs": [1]}, "layers of type conv"),
        ("jetmoe", {}, "branches on the values of tensors"),
        ("bert", {}, "not causal"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("bart", {}, "attends to an encoder"),
        ("t5", {}, "not a causal language model"),
        ("olmo", {"architectures": ["OlmoModel"]}, "of type olmo is OlmoForCausalLM"),
        ("olmo", {"quantization_config": {"quant_method": "fp8"}}, "it is quantized"),
        ("olmo", {"logit_scale": 2}, "logit_scale is 2; it changes the result"),
        ("olmo", {"hidden_size": "wide"}, "reading its config fails.*hidden_size"),
        ("olmo", {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ("own", {"auto_map": {"AutoConfig": "own.Config"}}, "a checkpoint's own is never run"),
    ],
)
def test_what_cannot_be_served_is_refused_from_the_config(tmp_path, model_type, fields, words):
    with pytest.raises(ConfigError, match=words):
        sized(config_only(tmp_path, model_type, **fields))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"shard": Shard(Topology(tensor=2))}, "runs on one rank.*tensor 1"),
        ({"quantization": "int8"}, "model.quantization: .* cannot be quantized"),
        ({"speculation": Speculation(method="mtp")}, "cannot use mtp; set it to ngram"),
    ],
)
def test_settings_that_need_our_own_layers_are_refused(olmo, changes, words):
    with pytest.raises(ConfigError, match=words):
        sized(olmo, **changes)


def test_without_the_extra_it_says_what_to_install(olmo, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match=re.escape("install disagg[worker,transformers]")):
        sized(olmo)


WEIGHT = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda tensors: tensors.pop(WEIGHT), f"'{WEIGHT}' is missing"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "'extra' is not part of the model"),
        (
            lambda tensors: tensors.update({WEIGHT: torch.ones(2, 2)}),
            r"is \[2, 2\], not \[48, 64\]",
        ),
        (
            lambda tensors: tensors.update({WEIGHT: tensors[WEIGHT].to(torch.int8)}),
            "is I8, not BF16",
        ),
        (lambda tensors: tensors[WEIGHT].fill_(torch.nan), "not finite"),
    ],
)
def test_wrong_tensors_are_refused_by_name(olmo, damage, words):
    tensors = load_file(olmo / "model.safetensors")
    damage(tensors)
    save_file(tensors, olmo / "model.safetensors")
    with pytest.raises(ConfigError, match=words):
        runner_for(olmo)


def with_convolution(real, mlp, x):
    return real(mlp, x + 0.3 * torch.nn.functional.pad(x, (0, 0, 1, -1)))


def with_capacity(real, mlp, x):
    chosen = x[..., :1] > x[..., 1:2]
    return real(mlp, x) * (chosen & (chosen.cumsum(1) <= x.shape[1] // 4))


def with_batch_norm(real, mlp, x):
    return real(mlp, x - x.mean(1, keepdim=True))


def by_length(real, rope, x, position_ids):
    return real(rope, x, position_ids / (1 + (position_ids.max() > 200)))


def by_row(real, rope, x, position_ids):
    return real(rope, x, torch.arange(x.shape[1], device=x.device)[None])


def with_alibi(real, module, queries, keys, values, mask, **options):
    return real(module, queries, keys, values, mask + torch.arange(len(mask[0, 0])) / 64, **options)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "dtype"),
    [
        (modeling_olmo.OlmoMLP, "forward", with_convolution, "bfloat16"),
        (modeling_olmo.OlmoMLP, "forward", with_capacity, "bfloat16"),
        (modeling_olmo.OlmoMLP, "forward", with_batch_norm, "float32"),
        (modeling_olmo.OlmoRotaryEmbedding, "forward", by_length, "bfloat16"),
        (modeling_olmo.OlmoRotaryEmbedding, "forward", by_row, "bfloat16"),
        (modeling_olmo, "eager_attention_forward", with_alibi, "bfloat16"),
    ],
)
def test_start_up_finds_what_no_config_shows(olmo, monkeypatch, owner, name, fault, dtype):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: fault(real, *args, **kwargs))
    words = "is not plain softmax" if fault is with_alibi else "depends on more than its id"
    with pytest.raises(ConfigError, match=f"OlmoForCausalLM.*attention layer . {words}"):
        runner_for(olmo, dtype=dtype)


def test_nothing_that_a_checkpoint_names_is_run_or_loaded(olmo, saved):
    code = f"open({str(olmo / 'ran')!r}, 'w')"
    (olmo / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (olmo / name).write_text(code)
    (olmo / "adapter_config.json").write_text("{}")
    edit_config(
        olmo,
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        attn_implementation=str(olmo),
        transformers_weights="other.safetensors",
    )
    assert_split_gives(expected_logits(saved("olmo")[1]), olmo)
    assert not (olmo / "ran").exists()


def test_the_fingerprint_covers_the_weights_the_config_and_the_release(olmo, monkeypatch):
    def fingerprint():
        return runner_for(olmo).model.identity.fingerprint

    found = [fingerprint()]
    edit_config(olmo, clip_qkv=2.0)
    found.append(fingerprint())
    tensors = load_file(olmo / "model.safetensors")
    tensors[WEIGHT][0, 0] += 1
    save_file(tensors, olmo / "model.safetensors")
    found.append(fingerprint())
    monkeypatch.setattr(trace.transformers, "__version__", "5.27.99")
    assert len({*found, fingerprint()}) == 4


@pytest.mark.long
@pytest.mark.parametrize(
    "model_type",
    [kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name not in FAMILIES],
)
def test_every_causal_model_in_transformers_is_right_or_refused(tmp_path, model_type):
    """`pytest -m long -rx` lists each refusal."""
    try:
        expected = expected_logits(tiny_transformers_model(tmp_path, model_type))
    except Exception as error:
        expected, unbuilt = None, error
    try:
        if expected is None:
            sized(config_only(tmp_path, model_type))
            pytest.skip(f"its default config is accepted, and no tiny one was made: {unbuilt!r}")
        assert_split_gives(expected, tmp_path)
    except ConfigError as refusal:
        pytest.xfail(str(refusal).partition("; ")[2])
