"""What quantization configs say of each module, in every dialect, alone and together."""

import json

import pytest

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.config import read_config
from disagg_worker.checkpoint.formats import BLOCK_FP8, FP8, MXFP4, NVFP4
from disagg_worker.checkpoint.quantization import read_quantization

FP4 = {"type": "float", "num_bits": 4, "group_size": 16}
INT4 = {"type": "int", "num_bits": 4, "group_size": 32}
FLAT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
NESTED = {"quant_algo": "NVFP4", "group_size": 16}
DEEPSEEK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
DYNAMIC = {"activation_scheme": "dynamic"}
E4M3 = {"type": "float", "num_bits": 8}
CHANNEL = E4M3 | {"strategy": "channel"}
BLOCKS = E4M3 | {"strategy": "block", "block_structure": [128, 128]}


def compressed(weights, **fields):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    shared = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return shared | {"config_groups": groups} | fields


@pytest.fixture
def read(tmp_path):
    def read(inline=None, beside=None, **config):
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": inline} | config))
        if beside is not None:
            (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": beside}))
        return read_quantization(read_config(tmp_path))

    return read


@pytest.mark.parametrize(
    ("pattern", "skipped"),
    [
        ("model.layers.1.mlp.up_proj", True),
        ("model.layers.1", True),
        ("model.layers.1.mlp.up", False),
        ("model.layers.10", False),
        ("model.layers.1*", True),
        ("*.mlp", True),
        ("*.self_attn*", False),
        (r"re:.*mlp\.(gate|up)_proj", True),
        ("re:mlp", False),
    ],
)
def test_a_pattern_skips_a_module_or_any_that_holds_it(read, pattern, skipped):
    for quantization in (
        read(FLAT | {"ignore": [pattern]}),
        read(compressed(FP4, ignore=[pattern])),
        read(beside=NESTED | {"exclude_modules": [pattern]}),
    ):
        assert quantization.format_of("model.layers.1.mlp.up_proj") == (None if skipped else NVFP4)


def test_a_config_inside_text_config_counts_and_heads_and_routers_are_taken_as_plain(read):
    quantization = read(text_config={"quantization_config": DEEPSEEK})
    assert quantization.format_of("model.layers.0.mlp.gate_proj") == BLOCK_FP8
    assert quantization.format_of("model.layers.0.mlp.gate") is None
    assert quantization.format_of("lm_head") is None


def test_what_a_mixed_conversion_skipped_keeps_deepseeks_own_formats(read):
    layers = {"layers.0.ffn.experts": NESTED}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "ignore": ["mtp.*"]}
    for inline in (DEEPSEEK, DEEPSEEK | mixed):
        quantization = read(inline, mixed, expert_dtype="fp4")
        assert quantization.format_of("layers.0.ffn.experts.7.w1") == NVFP4
        assert quantization.format_of("layers.0.ffn.shared_experts.w1") == BLOCK_FP8
        assert quantization.format_of("mtp.0.ffn.experts.7.w1") == MXFP4


def test_a_group_that_names_its_modules_wins_over_one_for_all(read):
    inline = compressed(FP4, format="mixed-precision")
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    inline["config_groups"]["group_1"] = {"targets": ["re:.*self_attn"], "weights": weights}
    assert read(inline).format_of("a.self_attn.q_proj") == FP8
    assert read(inline).format_of("a.mlp.up_proj") == NVFP4


def with_inputs(weights, **inputs):
    inline = compressed(weights, format="float-quantized")
    inline["config_groups"]["group_0"]["input_activations"] = E4M3 | inputs
    return inline


@pytest.mark.parametrize(
    ("inline", "activations"),
    [
        (FLAT | {"quant_algo": "FP8"}, "fp8_static"),
        (FLAT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "fp8_token"),
        (FLAT, "nvfp4"),
        (FLAT | {"quant_algo": "W4A16_NVFP4"}, None),
        (DEEPSEEK | DYNAMIC, "fp8_group"),
        (DEEPSEEK | DYNAMIC | {"scale_fmt": "ue8m0"}, "fp8_group_ue8m0"),
        (DEEPSEEK | DYNAMIC | {"weight_block_size": [64, 64]}, None),
        ({"quant_method": "fp8"} | DYNAMIC, "fp8_token"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8_static"),
        (compressed(CHANNEL, format="float-quantized"), None),
        (with_inputs(CHANNEL, strategy="tensor", dynamic=False), "fp8_static"),
        (with_inputs(CHANNEL, strategy="token", dynamic=True), "fp8_token"),
        (with_inputs(CHANNEL, strategy="tensor", dynamic=True), "fp8_token"),
        (with_inputs(CHANNEL, strategy="token", dynamic=True, type="int"), None),
        (with_inputs(BLOCKS, strategy="group", group_size=128, dynamic=True), "fp8_group"),
        (with_inputs(INT4, strategy="token", dynamic=True), None),
    ],
)
def test_activations_are_as_declared_where_tensor_cores_can_follow(read, inline, activations):
    assert read(inline).format_of("a.mlp.up_proj").activations == activations


def test_a_group_size_that_only_one_config_states_is_no_difference(read):
    quantization = read(FLAT | {"config_groups": {"group_0": {"weights": FP4}}}, NESTED)
    assert (quantization.formats, quantization.notes) == ((NVFP4,), ())


def test_where_only_the_lists_differ_the_file_is_followed_and_that_is_said(read):
    beside = NESTED | {"exclude_modules": ["a"], "kv_cache_quant_algo": "FP8"}
    quantization = read(FLAT | {"ignore": ["b"]}, beside)
    assert (quantization.format_of("a"), quantization.format_of("b")) == (None, NVFP4)
    assert quantization.fp8_cache
    skips, cache = quantization.notes
    assert "(quantization_config) differ on the modules to skip; the first is followed" in skips
    assert "differ on the KV cache" in cache


@pytest.mark.parametrize(
    ("inline", "says"),
    [(FLAT | {"quant_algo": "FP8"}, "FP8"), (DEEPSEEK, "block FP8"), (compressed(INT4), "INT4")],
)
def test_configs_that_name_different_formats_are_refused_with_both(read, inline, says):
    both = rf"hf_quant_config.json says NVFP4 .*config.json \(quantization_config\) says {says}"
    with pytest.raises(ConfigError, match=both):
        read(inline, NESTED)


@pytest.mark.parametrize(
    ("inline", "words"),
    [
        *(
            ({"quant_method": method}, f"quant_method is '{method}'; use a model with one of")
            for method in ("gptq", "awq", "bitsandbytes")
        ),
        ("fp8", "quantization_config is 'fp8'; it must be an object"),
        ({"quant_method": "modelopt"}, "quant_algo is missing"),
        (FLAT | {"quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        (FLAT | {"quant_algo": "MIXED_PRECISION"}, "quantized_layers is missing"),
        (FLAT | {"group_size": 32}, "group_size is 32; NVFP4 has groups of 16"),
        (FLAT | {"kv_cache_quant_algo": "NVFP4"}, "kv_cache_quant_algo is 'NVFP4'"),
        (FLAT | {"kv_cache_scheme": {"type": "int", "num_bits": 8}}, "kv_cache_scheme is"),
        (FLAT | {"ignore": "lm_head"}, "ignore is 'lm_head'; it must be a list of strings"),
        (FLAT | {"ignore": ["re:("]}, "ignore is ['re:(']; it has an invalid regular expression"),
        (DEEPSEEK | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (DEEPSEEK | {"weight_block_size": [128]}, "weight_block_size is [128]"),
        (DEEPSEEK | {"weight_block_size": [0, 128]}, "weight_block_size is [0, 128]"),
        (compressed(INT4 | {"symmetric": False}), "without zero points"),
        (compressed(INT4 | {"actorder": "group"}), "weights.actorder is 'group'"),
        (compressed(INT4 | {"num_bits": 8}), "weights.num_bits is 8"),
        (compressed(INT4 | {"group_size": 24}), "weights.group_size is 24"),
        (compressed(INT4, format="marlin-24"), "format is 'marlin-24'"),
        (compressed(INT4, transform_config={"rotation": {}}), "transform_config is"),
    ],
)
def test_a_format_that_cannot_be_read_is_refused_by_name(read, inline, words):
    with pytest.raises(ConfigError) as caught:
        read(inline)
    assert words in str(caught.value)
