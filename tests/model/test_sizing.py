"""How memory is shared out between the weights and the KV pool."""

import json
import random
import subprocess
import sys

import psutil
import pytest

from disagg_api.errors import ConfigError
from disagg_api.sizes import ceil_div
from disagg_api.spec import Spec
from disagg_api.spec.speculation import Speculation
from disagg_worker.config import RuntimeSettings
from disagg_worker.core.kv_layout import window_blocks
from disagg_worker.core.topology import Shard, Topology
from disagg_worker.loader.memory_budget import SPARE_STATES, KVCacheConfig
from disagg_worker.loader.model_config import ModelConfig
from disagg_worker.loader.sizing import estimate
from disagg_worker.utils.resources import machine_memory_bytes
from tests.model.harness import edit_config, runner_for, settings_for
from tests.support.deepseek_v4 import tiny_v4
from tests.support.families import tiny_config

GIB = 1 << 30
SINGLE = Topology()
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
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


def sized(path, memory_gib, topology=SINGLE, **changes):
    settings = settings_for("any", shard=Shard(topology), **changes)
    return estimate(settings, ModelConfig.read(settings.speculation, path), int(memory_gib * GIB))


def requests_of(tokens, sizing):
    return KVCacheConfig(settings_for("any"), sizing.layout).requests(sizing.block_counts, tokens)


@pytest.fixture
def size(tmp_path):
    def size(memory_gib, config=(), **settings):
        path = tmp_path / "llama-8b.json"
        path.write_text(json.dumps(LLAMA_8B | dict(config)))
        return sized(path, memory_gib, **settings)

    return size


def test_a_config_alone_gives_the_parameters_and_bytes_of_llama_8b(size):
    sizing = size(64)
    assert sizing.model_config.count_weights(Shard(), "bfloat16").parameters == 8_030_261_248
    # The weights of its 65 norms are kept in float32.
    assert sizing.weight_bytes == 2 * (8_030_261_248 + 65 * 4096)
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
    found = (sizing.pool_tokens, sizing.max_seq_len, requests_of(max_seq_len, sizing))
    assert found == (pool_tokens, max_seq_len, requests)


@pytest.mark.parametrize("fraction", [0.1, 0.85, 1.0])
def test_defaults_shrink_to_their_fraction_of_what_is_left_and_say_so(size, fraction):
    sizing = size(20, kv_memory_fraction=fraction)
    allowed = fraction * (20 * GIB - sizing.weight_bytes - sizing.working_bytes)
    assert allowed - 1.01 * 16 * (128 << 10) < sizing.pool_bytes <= allowed
    assert sizing.max_seq_len == sizing.pool_tokens
    assert "smaller than its default of 131072" in sizing.notes[0]
    assert f"engine.maxSeqLen is {sizing.max_seq_len}" in sizing.notes[1]


def test_neighbours_share_the_memory_equally(size):
    assert size(60, neighbours=3).block_counts == size(20).block_counts < size(60).block_counts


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
        ({"torch_dtype": "float16"} | AWQ, {}, ("bfloat16", "bfloat16")),
        ({"torch_dtype": "float16"}, {"quantization": "int8"}, ("bfloat16", "bfloat16")),
        ({"torch_dtype": "float16"} | AWQ, {"dtype": "float32"}, ("float32", "float32")),
        ({"torch_dtype": "float32"} | AWQ, {}, ("float32", "float32")),
        ({"torch_dtype": None}, {}, ("float32", "float32")),
        ({"torch_dtype": None, "dtype": "bfloat16"}, {}, ("bfloat16", "bfloat16")),
        ({"torch_dtype": "float16"}, {"dtype": "bfloat16"}, ("bfloat16", "bfloat16")),
        ({}, {"kv_dtype": "float32"}, ("bfloat16", "float32")),
    ],
)
def test_auto_on_the_cpu_is_bfloat16_or_float32(size, config, settings, dtypes):
    sizing = size(128, config, **settings)
    assert (sizing.dtype, sizing.kv_dtype) == dtypes


def test_yarn_added_to_a_config_lengthens_the_context(size):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert size(64, {"max_position_embeddings": 32768, "rope_scaling": yarn}).max_seq_len == 131072


@pytest.mark.parametrize(
    ("topology", "weights", "token_kib", "dp_size"),
    [
        (Topology(tensor=4), 1 / 4, 32, 1),
        # Two ranks repeat each KV head.
        (Topology(tensor=16), 0.06465, 16, 1),
        # The first stage has the embedding and the head besides.
        (Topology(pipeline=2), 0.5654, 64, 1),
        # Attention is a sixth of the weights, and every rank has all of it.
        (Topology(tensor=4, attention_data=True), 0.3754, 128, 4),
    ],
)
def test_a_rank_holds_its_part_of_the_weights_and_of_each_token(
    size, topology, weights, token_kib, dp_size
):
    sizing = size(80, topology=topology, kv_max_tokens=4096)
    assert sizing.weight_bytes / size(80).weight_bytes == pytest.approx(weights, rel=1e-3)
    assert sizing.pool_bytes == 4096 * token_kib << 10
    assert requests_of(1024, sizing) == 4 * dp_size


def test_a_step_takes_less_where_ranks_divide_the_heads_or_a_gpu_narrows_the_values(size):
    def row_bytes(**settings):
        short, long = (size(999, max_batch_tokens=rows, **settings) for rows in (1024, 2048))
        return (long.working_bytes - short.working_bytes) // 1024

    heads, rest = (3 * 32 + 2 * 8) * 128, 3 * 4096 + 14336
    assert row_bytes() == row_bytes(topology=Topology(4, attention_data=True)) == 4 * (heads + rest)
    assert row_bytes(topology=Topology(4), device="cuda") == 2 * (heads // 4 + rest)


def test_the_fullest_stage_bounds_the_pool_of_every_stage(size):
    first = size(12, topology=Topology(pipeline=2), device="cuda")
    settings = settings_for("any", device="cuda", shard=first.layout.topology.shards[1])
    second = estimate(settings, first.model_config, 12 * GIB)
    assert second.block_counts == first.block_counts
    assert second.weight_bytes < first.weight_bytes
    assert first.weight_bytes + first.working_bytes + first.pool_bytes < 12 * GIB


@pytest.mark.parametrize(
    ("memory_gib", "topology", "words"),
    [
        (
            80,
            Topology(tensor=3),
            r"tensor 3 is impossible: .*these work: tensor 1, 2, 4, 8, 16, 32$",
        ),
        (80, Topology(tensor=2, expert=2), "no experts.*these work: tensor 1, 2, 4"),
        (80, Topology(pipeline=33), "32 layers are too few.*with pipeline 1: tensor 1, 2, 4"),
        (8, SINGLE, r"does not fit.*these work: tensor 4, 8, 16, 32$"),
        (1, SINGLE, r"does not fit.*these work with pipeline 2: tensor 32$"),
        (0.1, Topology(tensor=3), "Given enough memory, these work: tensor 1, 2, 4"),
        (0.1, SINGLE, "does not fit.*use a smaller model$"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_those_that_do(size, memory_gib, topology, words):
    with pytest.raises(ConfigError, match=words):
        size(memory_gib, topology=topology)


def test_a_layout_is_refused_before_the_weights_are_looked_for(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="tensor 3 is impossible"):
        runner_for(folder, shard=Shard(Topology(tensor=3)))


def test_a_windowed_group_follows_the_batch_and_not_the_longest_request(tmp_path):
    config = tiny_config("llama4_scout", vocab_size=256, max_position_embeddings=1 << 20)
    (tmp_path / "config.json").write_text(json.dumps(config))
    small, large = (sized(tmp_path, 64, max_batch_size=batch) for batch in (8, 512))
    assert small.block_counts[0] == large.block_counts[0] == (1 << 20) // 16
    assert small.block_counts[1] < large.block_counts[1] < (1 << 20) // 16 // 10
    assert requests_of(1000, small) >= 8
    assert requests_of(1000, large) >= 512


def test_where_memory_is_short_recurrent_states_leave_half_of_the_pool_to_kv(size):
    qwen3_5_27b = {"architectures": ["Qwen3_5ForCausalLM"], "max_position_embeddings": 262144}
    qwen3_5_27b |= {"hidden_size": 5120, "intermediate_size": 17408, "vocab_size": 248320}
    qwen3_5_27b |= {"num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4}
    sizing = size(80, qwen3_5_27b | {"linear_num_value_heads": 48}, device="cuda")
    (kv_blocks, states), (kv_bytes, state_bytes) = (
        sizing.block_counts,
        sizing.layout.ranks[0].block_bytes,
    )
    assert 0.95 < (states - SPARE_STATES) * state_bytes / (kv_blocks * kv_bytes) <= 1
    assert sizing.max_seq_len > 131072
    assert requests_of(4096, sizing) > 32


def test_windows_give_way_to_a_longest_request_that_the_spec_sets(tmp_path):
    config = tiny_config("llama4_scout", vocab_size=256, max_position_embeddings=1 << 20)
    (tmp_path / "config.json").write_text(json.dumps(config))
    default = sized(tmp_path, 0.5, max_batch_size=4096)
    longer = sized(tmp_path, 0.5, max_batch_size=4096, max_seq_len=2 * default.max_seq_len)
    assert longer.block_counts[1] < default.block_counts[1]
    assert requests_of(longer.max_seq_len, longer) == 1
    assert longer.weight_bytes + longer.working_bytes + longer.pool_bytes <= GIB // 2


def test_whatever_is_accepted_fits_in_memory_and_holds_its_longest_request(tmp_path):
    rng, accepted = random.Random(0), 0
    for _ in range(60):
        family = rng.choice(["llama", "mistral", "llama4_scout"])
        window = dict.fromkeys(["sliding_window", "attention_chunk_size"], rng.choice([24, 9000]))
        config = tiny_config(family, vocab_size=256, max_position_embeddings=1 << 20, **window)
        (tmp_path / "config.json").write_text(json.dumps(config))
        memory_gib = 0.4 + 2 ** rng.uniform(-7, 1)
        spec = {
            "max_seq_len": rng.choice([None, rng.randint(2, 30_000)]),
            "kv_max_tokens": rng.choice([None, rng.randint(30_000, 90_000)]),
            "block_tokens": rng.choice([8, 256]),
            "max_batch_size": rng.choice([1, 256]),
        }
        try:
            sizing = sized(tmp_path, memory_gib, Topology(pipeline=rng.choice([1, 2])), **spec)
        except ConfigError:
            continue
        accepted += 1
        size, longest = sizing.layout.block_tokens, sizing.max_seq_len
        assert spec["max_seq_len"] in (None, longest)
        for rank, stage in zip(sizing.layout.ranks, sizing.stages, strict=True):
            pool_bytes = rank.group_offsets(sizing.block_counts)[-1]
            assert stage.weight_bytes + stage.working_bytes(longest) + pool_bytes < memory_gib * GIB
        for group, count in zip(sizing.layout.groups, sizing.block_counts, strict=True):
            holds_all = count >= ceil_div(longest, size)
            assert holds_all or count >= window_blocks(group, size, step_tokens=1, draft_tokens=0)
    assert 30 < accepted < 60


def test_a_model_with_only_windows_takes_requests_longer_than_its_pool(size):
    config = {"architectures": ["MistralForCausalLM"], "sliding_window": 4096}
    sizing = size(64, config, kv_max_tokens=8192)
    assert (sizing.pool_tokens, sizing.max_seq_len) == (8192, 131072)


def test_blocks_grow_to_hold_compressed_rows_unless_the_spec_sets_them(tmp_path):
    sizing = sized(tiny_v4(tmp_path), 8)
    assert sizing.layout.block_tokens == 128
    assert sizing.notes == ("engine.kvCache.blockSize is 128, the least that the model can use",)
    with pytest.raises(ConfigError, match=r"blockSize: .* set it to 128 or 256"):
        sized(tmp_path, 8, block_tokens=16)


def test_a_drafter_adds_its_weights_its_cache_and_rows_of_logits(tmp_path):
    config = tiny_config("deepseek_v3", vocab_size=256, num_nextn_predict_layers=1)
    (tmp_path / "config.json").write_text(json.dumps(config))
    plain, drafting = sized(tmp_path, 8), sized(tmp_path, 8, speculation=Speculation(method="mtp"))
    assert drafting.weight_bytes > 1.4 * plain.weight_bytes
    assert 3 * drafting.pool_bytes == 4 * plain.pool_bytes
    assert (plain.max_outputs, drafting.max_outputs) == (64, 256)
    assert sized(tmp_path, 8, max_batch_size=1).max_outputs == 64


def test_load_sizes_by_the_same_rules_and_logs_a_default_that_shrank(folder, caplog):
    runner = runner_for(folder, kv_max_tokens=64)
    assert (runner.sizing.block_counts, runner.sizing.max_seq_len) == ((4,), 64)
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
from disagg_worker.distributed.interface import SingleRank
from disagg_worker.executor.startup import load
from disagg_worker.config import RuntimeSettings

os.environ.pop("OMP_WAIT_POLICY", None)
for length in (101, 100):
    spec = Spec.model_validate({"model": {"name": sys.argv[1]}, "engine": {"maxSeqLen": length}})
    try:
        load(RuntimeSettings.from_spec(spec, "decode"), lambda line: None, SingleRank())
    except ConfigError:
        print("refused")
    print(sorted({"torch", "transformers"} & set(sys.modules)), os.environ.get("OMP_WAIT_POLICY"))
"""
    edit_config(folder, max_position_embeddings=100)
    output = subprocess.check_output([sys.executable, "-c", script, folder], text=True)
    assert output.splitlines() == ["refused", "[] None", "['torch'] passive"]
