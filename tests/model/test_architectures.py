"""What a config says, and which layouts it allows, without loading anything."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.config import Config
from disagg_worker.core.kv_layout import FULL_ATTENTION, AttentionWindow
from disagg_worker.core.topology import Shard, Topology
from disagg_worker.loader.weight_counter import count, why_impossible
from disagg_worker.models.registry import FAMILIES, describe
from tests.support import families
from tests.support.deepseek_v4 import CONFIG as V4
from tests.support.families import tiny_config


def described(family, **changes):
    return describe(
        Config(Path("config.json"), tiny_config(family, **{"vocab_size": 256} | changes))
    )


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "attention_bias", True),
        ("deepseek_v3", "num_key_value_heads", 2),
        ("deepseek_v3", "n_group", 3),
        ("deepseek_v3", "n_group", 16),
        ("deepseek_v3", "topk_group", 5),
        ("deepseek_v3", "qk_rope_head_dim", 15),
        ("deepseek_v3", "num_experts_per_tok", 17),
        ("deepseek_v3", "model_type", "deepseek_v32"),
        ("kimi_k25", "hidden_act", "gelu"),
        ("kimi_k25", "kv_lora_rank", None),
        ("qwen3_moe", "num_experts", 0),
        ("qwen3_moe", "mlp_only_layers", "0"),
        ("llama4_scout", "no_rope_layers", [1, 0]),
        ("llama4_scout", "layer_types", ["sliding_attention"] * 4),
        ("llama4_scout", "attention_chunk_size", 0),
        ("llama4_scout", "attn_temperature_tuning", "yes"),
    ],
)
def test_a_value_that_cannot_be_honoured_is_refused_by_its_field(family, field, value):
    with pytest.raises(ConfigError, match=rf"config.json: (text_config\.)?{field} is "):
        described(family, **{field: value})


def test_every_family_has_a_tiny_model_to_compare_with_transformers():
    tested = [family.architecture for family in families.FAMILIES.values()] + V4["architectures"]
    assert {FAMILIES[name] for name in tested} == set(FAMILIES.values())


def test_rope_tables_of_any_length_take_little_more_memory_than_they_keep():
    rope_config, positions = described("llama4_scout").stack[0].attention.rope_config, 100_001
    tracemalloc.start()
    cos, sin = rope_config.tables(positions)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 1.2 * (cos.nbytes + sin.nbytes)
    angles = np.outer(np.float32(range(positions)), np.float32(rope_config.frequencies))
    np.testing.assert_allclose(cos + 1j * sin, np.exp(1j * np.float64(angles)), atol=1e-7)


def test_the_kept_groups_must_hold_enough_experts():
    with pytest.raises(ConfigError, match=r"topk_group is 1; .* must hold 5 experts"):
        described("deepseek_v3", topk_group=1, num_experts_per_tok=5)


def test_the_first_llama4_configs_spell_temperature_as_a_number():
    assert described("llama4_scout", attn_temperature_tuning=4) == described("llama4_scout")


def test_latent_attention_caches_one_row_of_the_latent_and_the_rope_key():
    shapes = {(c.parts, c.heads, c.width) for c in described("kimi_k25").caches(4096)}
    assert shapes == {(1, 1, 64 + 16)}


@pytest.mark.parametrize(
    ("family", "changes", "attention_windows"),
    [
        ("llama4_scout", {}, [AttentionWindow(48, chunked=True)] * 3 + [FULL_ATTENTION]),
        ("llama4_scout", {"attention_chunk_size": None}, [FULL_ATTENTION] * 4),
        ("mistral", {}, [AttentionWindow(24)] * 2),
        ("mistral", {"sliding_window": 4096}, [FULL_ATTENTION] * 2),
    ],
)
def test_a_cache_forgets_what_its_window_hides(family, changes, attention_windows):
    assert [
        cache.attention_window for cache in described(family, **changes).caches(4096)
    ] == attention_windows


def test_mtp_layers_follow_the_stack_and_are_not_part_of_it():
    model = described("deepseek_v3", num_nextn_predict_layers=1)
    assert [layer.name for layer in model.mtp_layers] == ["model.layers.3"]
    assert "model.layers.3.*" in model.unused
    assert model.stack == described("deepseek_v3").stack


@pytest.mark.parametrize(
    ("family", "changes", "topology", "words"),
    [
        ("llama", {}, Topology(tensor=8), "num_attention_heads (4) does not divide among 8"),
        (
            "llama",
            {"num_attention_heads": 12, "num_key_value_heads": 3},
            Topology(tensor=2),
            "num_key_value_heads (3)",
        ),
        ("llama", {"intermediate_size": 77}, Topology(tensor=2), "width (77)"),
        ("llama", {"vocab_size": 5}, Topology(tensor=4), "vocab_size (5)"),
        ("llama", {}, Topology(pipeline=3), "2 layers are too few for 3"),
        ("llama", {}, Topology(tensor=2, expert=2), "no experts"),
        ("kimi_k2", {}, Topology(tensor=8, expert=8, attention_data=True), "experts (12)"),
        ("kimi_k2", {}, Topology(tensor=4, expert=3), "4 ranks do not divide into 3"),
    ],
)
def test_an_impossible_layout_has_a_reason(family, changes, topology, words):
    assert words in why_impossible(described(family, **changes), topology)


def test_attention_data_parallelism_allows_more_ranks_than_heads():
    assert why_impossible(described("llama"), Topology(tensor=8, attention_data=True)) is None


def test_a_rank_holds_little_more_than_its_share():
    model = described("qwen3_moe", num_key_value_heads=4)
    whole = count(model, Shard(), "float32").parameters
    for topology in Topology(tensor=4), Topology(tensor=4, expert=4), Topology(2, pipeline=2):
        held = sum(count(model, shard, "float32").parameters for shard in topology.shards)
        assert whole < held < 1.02 * whole


def test_counting_needs_no_torch():
    modules = "disagg_worker.loader.weight_counter, disagg_worker.models.registry"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"],
        check=True,
    )
