"""How memory is shared out between the weights and the KV pool."""

import json
import subprocess
import sys

import psutil
import pytest

from disagg_api.errors import ConfigError
from disagg_api.spec import Spec
from disagg_worker.runtime.memory import machine_memory_bytes
from disagg_worker.runtime.settings import RuntimeSettings
from disagg_worker.runtime.sizing import estimate
from tests.model.harness import edit_config, runner_for, settings_for

GIB = 1 << 30
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def size(tmp_path):
    def size(memory_gib, config=(), **settings):
        path = tmp_path / "llama-8b.json"
        path.write_text(json.dumps(LLAMA_8B | dict(config)))
        return estimate(settings_for("any", **settings), path, int(memory_gib * GIB))

    return size


def test_a_config_alone_gives_the_parameters_and_bytes_of_llama_8b(size):
    sizing = size(64)
    assert sizing.parameters == 8_030_261_248
    assert sizing.weight_bytes == 2 * sizing.parameters
    assert sizing.layout.token_bytes == 128 << 10
    assert (sizing.pool_tokens, sizing.pool_bytes, sizing.notes) == (131072, 16 * GIB, ())


@pytest.mark.parametrize(
    ("settings", "pool_tokens", "max_seq_len", "requests"),
    [
        ({"max_seq_len": 1000}, 32768, 1000, 32),
        ({"max_seq_len": 40001}, 40016, 40001, 1),
        ({"kv_max_tokens": 200_000}, 200_000, 131072, 1),
        ({"kv_max_tokens": 100}, 112, 112, 1),
        ({"kv_max_tokens": 100, "max_seq_len": 100, "block_tokens": 256}, 256, 100, 1),
    ],
)
def test_the_pool_and_the_longest_sequence_follow_the_spec(
    size, settings, pool_tokens, max_seq_len, requests
):
    sizing = size(64, **settings)
    found = (sizing.pool_tokens, sizing.max_seq_len, sizing.longest_requests)
    assert found == (pool_tokens, max_seq_len, requests)


@pytest.mark.parametrize("fraction", [0.1, 0.85, 1.0])
def test_defaults_shrink_to_their_fraction_of_what_is_left_and_say_so(size, fraction):
    sizing = size(20, kv_memory_fraction=fraction)
    allowed = fraction * (20 * GIB - sizing.weight_bytes - sizing.working_bytes)
    assert allowed - sizing.layout.block_bytes < sizing.pool_bytes <= allowed
    assert sizing.max_seq_len == sizing.pool_tokens
    assert "smaller than its default of 131072" in sizing.notes[0]
    assert f"engine.maxSeqLen is {sizing.max_seq_len}" in sizing.notes[1]


def test_neighbours_share_the_memory_equally(size):
    assert size(60, neighbours=3).block_count == size(20).block_count < size(60).block_count


@pytest.mark.parametrize(
    ("memory_gib", "settings", "words"),
    [
        (8, {}, "does not fit: the worker has 8 GiB, weights take 15 GiB"),
        (24, {"neighbours": 2}, r"has 12 GiB \(2 workers share 24 GiB\)"),
        (24, {"dtype": "float32"}, "set model.dtype to bfloat16"),
        (20, {"max_batch_tokens": 1 << 20}, "lower engine.maxBatchTokens"),
        (20, {"kv_max_tokens": 65536}, "engine.kvCache.maxTokens: 65536 tokens do not fit"),
        (20, {"max_seq_len": 65536}, "engine.maxSeqLen: 65536 tokens do not fit"),
        (999, {"max_seq_len": 131073}, "engine.maxSeqLen: 131073 is beyond the model's limit"),
    ],
)
def test_what_was_asked_for_and_cannot_be_met_is_refused(size, memory_gib, settings, words):
    with pytest.raises(ConfigError, match=words):
        size(memory_gib, **settings)


@pytest.mark.parametrize(
    ("config", "settings", "dtypes"),
    [
        ({"torch_dtype": "float16"}, {}, ("float32", "float32")),
        ({"torch_dtype": None}, {}, ("float32", "float32")),
        ({"torch_dtype": None, "dtype": "bfloat16"}, {}, ("bfloat16", "bfloat16")),
        ({"torch_dtype": "float16"}, {"dtype": "bfloat16"}, ("bfloat16", "bfloat16")),
        ({}, {"kv_dtype": "float32"}, ("bfloat16", "float32")),
    ],
)
def test_auto_keeps_bfloat16_and_widens_the_rest(size, config, settings, dtypes):
    sizing = size(128, config, **settings)
    assert (sizing.dtype, sizing.kv_dtype) == dtypes


def test_yarn_added_to_a_config_lengthens_the_context(size):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert size(64, {"max_position_embeddings": 32768, "rope_scaling": yarn}).max_seq_len == 131072


def test_load_sizes_by_the_same_rules_and_logs_a_default_that_shrank(folder, caplog):
    runner = runner_for(folder, kv_max_tokens=64)
    assert (runner.block_count, runner.max_seq_len) == (4, 64)
    assert "engine.maxSeqLen is 64" in caplog.text
    with pytest.raises(ConfigError, match="1000 workers share"):
        runner_for(folder, neighbours=1000, max_batch_tokens=1 << 20, max_batch_size=4096)


def test_a_roles_engine_overrides_the_shared_one():
    written = {
        "model": {"name": "m"},
        "engine": {"maxSeqLen": 99, "kvCache": {"blockSize": 32}},
        "prefill": {"engine": {"kvCache": {"blockSize": 64}}},
    }
    prefill = RuntimeSettings.from_spec(Spec.model_validate(written), "prefill", 3)
    assert (prefill.max_seq_len, prefill.block_tokens, prefill.neighbours) == (99, 64, 3)


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("0::/", {"memory.max": "1000\n"}, 1000),
        ("0::/a/b", {"a/b/memory.max": "max\n", "a/memory.max": "2000\n"}, 2000),
        ("3:cpu:/x\n2:memory:/docker/x", {"memory/memory.limit_in_bytes": "3000\n"}, 3000),
        ("2:memory:/", {"memory/memory.limit_in_bytes": f"{2**63 - 4096}\n"}, None),
        ("", {}, None),
    ],
)
def test_the_tightest_cgroup_limit_bounds_the_memory(tmp_path, groups, limits, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine_memory_bytes(tmp_path) == (expected or psutil.virtual_memory().total)


def test_a_refusal_needs_no_torch_and_a_load_needs_no_transformers(folder):
    script = """
import os, sys
from disagg_api.errors import ConfigError
from disagg_api.spec import Spec
from disagg_worker.runtime.loading import load
from disagg_worker.runtime.settings import RuntimeSettings

os.environ.pop("OMP_WAIT_POLICY", None)
for length in (101, 100):
    spec = Spec.model_validate({"model": {"name": sys.argv[1]}, "engine": {"maxSeqLen": length}})
    try:
        load(RuntimeSettings.from_spec(spec, "decode"), lambda line: None)
    except ConfigError:
        print("refused")
    print(sorted({"torch", "transformers"} & set(sys.modules)), os.environ.get("OMP_WAIT_POLICY"))
"""
    edit_config(folder, max_position_embeddings=100)
    output = subprocess.check_output([sys.executable, "-c", script, folder], text=True)
    assert output.splitlines() == ["refused", "[] None", "['torch'] passive"]
