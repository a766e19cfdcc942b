"""What quantization configs say of each module, in every dialect, alone and together."""

import json

import pytest

from disagg_api.errors import ConfigError
from disagg_api.model_files.source import is_config_file
from disagg_worker.checkpoint.config import read_config
from disagg_worker.checkpoint.formats import BLOCK_FP8, FP8, MXFP4, NVFP4
from disagg_worker.checkpoint.quantization import read_quantization

FP4 = {"type": "float", "num_bits": 4, "group_size": 16}
INT4 = {"type": "int", "num_bits": 4, "group_size": 32}
FLAT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
NESTED = {"quant_algo": "NVFP4", "group_size": 16}
DEEPSEEK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
INT8 = {"type": "int", "num_bits": 8}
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
        (with_inputs(INT4, strategy="token", dynamic=True) | {"format": "pack-quantized"}, None),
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
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'; use a model with one"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'; use a model with one of: gemm"),
        (AWQ | {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        (AWQ | {"bits": 8}, "bits is 8"),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"group_size": 24}, "group_size is 24"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "format is 'gptq_v2'; check"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format is True"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation is 'hadamard'"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter is"),
        (GPTQ | {"dynamic": {".*mlp": {"bits": 2}}}, "dynamic..*mlp.bits is 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "dynamic is {'-:(': {}}; it has an invalid regular"),
        (GPTQ | {"modules_in_block_to_quantize": ["a"]}, "it must be a list of lists"),
        (AWQ | {"quant_method": "awq_marlin", "version": "marlin"}, "version is 'marlin'"),
        (AUTO_ROUND | {"packing_format": "auto_round:fp8"}, "packing_format is 'auto_round:fp8'"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        (AUTO_ROUND | {"act_bits": 8}, "act_bits is 8"),
        (AUTO_ROUND | {"extra_config": {"a": {"bits": 2}}}, "extra_config.a.bits is 2"),
        (AUTO_ROUND | {"extra_config": {"a[": {}}}, "it has an invalid regular expression"),
        (compressed(INT4, sparsity_config={"format": "sparse-bitmask"}), "is 'sparse-bitmask'"),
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
        (compressed(FP4 | {"symmetric": False}), "weights.symmetric is False"),
        (compressed(FP4 | {"actorder": "group"}), "weights.actorder is 'group'"),
        (compressed(INT4 | {"num_bits": 3}), "weights.num_bits is 3"),
        (compressed(INT4 | {"strategy": "block"}), "weights.strategy is 'block'"),
        (compressed(INT4, format="int-quantized"), "format is 'int-quantized'"),
        (compressed(INT4 | {"group_size": 24}), "weights.group_size is 24"),
        (compressed(INT4, format="marlin-24"), "format is 'marlin-24'"),
        (compressed(INT4, transform_config={"rotation": {}}), "transform_config is"),
    ],
)
def test_a_format_that_cannot_be_read_is_refused_by_name(read, inline, words):
    with pytest.raises(ConfigError) as caught:
        read(inline)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("inline", "says"),
    [
        (AWQ, "AWQ (groups of 128, zero points)"),
        (GPTQ | {"desc_act": True}, "GPTQ INT4 (groups of 128, activation order, v1)"),
        (GPTQ | {"desc_act": True, "static_groups": True}, "GPTQ INT4 (groups of 128, v1)"),
        (GPTQ | {"desc_act": True, "group_size": -1, "format": "gptq_v2"}, "GPTQ INT4"),
        (GPTQ | {"bits": 8, "sym": False}, "GPTQ INT8 (groups of 128, zero points, v1)"),
        (AWQ | {"quant_method": "awq_marlin"}, "AWQ (groups of 128, zero points)"),
        (GPTQ | {"quant_method": "gptq_marlin"}, "GPTQ INT4 (groups of 128, v1)"),
        (AUTO_ROUND, "GPTQ INT4 (groups of 128, v1)"),
        (AUTO_ROUND | {"packing_format": "auto_round"}, "GPTQ INT4 (groups of 128)"),
        (
            AUTO_ROUND | {"packing_format": "auto_round:auto_awq"},
            "AWQ (groups of 128, zero points)",
        ),
        (compressed(INT4, sparsity_config={"format": "dense"}), "INT4 (groups of 32)"),
        (compressed(INT4 | {"actorder": "weight"}), "INT4 (groups of 32)"),
        (compressed(INT4 | {"actorder": True}), "INT4 (groups of 32, activation order)"),
        (compressed(INT8 | {"group_size": -1, "symmetric": False}), "INT8 (zero points)"),
    ],
)
def test_integer_formats(read, inline, says):
    assert str(read(inline).format_of("a.mlp.up_proj")) == says


@pytest.mark.parametrize(
    ("weights", "inputs", "activations"),
    [
        ({}, {"strategy": "token", "dynamic": True}, "int8_token"),
        ({}, {"strategy": "tensor"}, "int8_token"),
        ({}, {"strategy": "token", "symmetric": False}, None),
        ({"group_size": 128}, {"strategy": "token"}, None),
        ({"symmetric": False}, {"strategy": "token"}, None),
    ],
)
def test_int8_activations_need_symmetry_and_whole_rows(read, weights, inputs, activations):
    inline = compressed(INT8 | weights, format="int-quantized")
    inline["config_groups"]["group_0"]["input_activations"] = INT8 | inputs
    assert read(inline).format_of("a.mlp.up_proj").activations == activations


@pytest.mark.parametrize(
    ("inline", "elements"),
    [
        (AWQ | {"modules_to_not_convert": ["attn.q", "down"]}, [None, "int4", None]),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"]]}, [None, "int4", None]),
        (GPTQ | {"dynamic": {"-:.*up": {}, "+:.*mlp": {"bits": 8}}}, ["int4", None, "int8"]),
        (GPTQ | {"dynamic": {".*mlp": {"bits": 8}, "-:.*up": {}}}, ["int4", "int8", "int8"]),
        (AUTO_ROUND | {"block_name_to_quantize": "b,a.mlp"}, [None, "int4", "int4"]),
        (AUTO_ROUND | {"block_name_to_quantize": ["a.attn"]}, ["int4", None, None]),
        (AUTO_ROUND | {"extra_config": {"attn": {"bits": 8}}}, ["int8", "int4", "int4"]),
        (
            AUTO_ROUND | {"extra_config": {".*mlp.*": {"bits": 8}, "a.mlp.up_proj": {"bits": 16}}},
            ["int4", None, "int8"],
        ),
    ],
)
def test_awq_and_gptq_choose_modules_in_their_own_ways(read, inline, elements):
    found = map(read(inline).format_of, ("a.attn.q_proj", "a.mlp.up_proj", "a.mlp.down_proj"))
    assert [each and each.element for each in found] == elements


def test_autogptqs_own_file_is_read_alone_and_must_agree_with_config_json(read, tmp_path):
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    assert read().formats == read(GPTQ).formats != ()
    with pytest.raises(ConfigError, match=r"128\), but .*quantize_config.json says .*128, v1\)"):
        read(GPTQ | {"checkpoint_format": "gptq_v2"})


@pytest.mark.parametrize(
    "lost", [{"static_groups": True}, {"dynamic": {".*mlp": {"bits": 8}}}, {"lm_head": True}]
)
def test_what_transformers_leaves_out_of_config_json_is_no_difference(read, tmp_path, lost):
    inline = GPTQ | {"desc_act": True}
    expected = read(inline | lost)
    (tmp_path / "quantize_config.json").write_text(json.dumps(inline | lost))
    for module in ("a.mlp.up_proj", "lm_head"):
        assert read(inline).format_of(module) == expected.format_of(module)


def test_gptq_says_whether_the_head_is_quantized(read):
    assert read(GPTQ | {"lm_head": False}).format_of("lm_head") is None
    assert read(GPTQ | {"lm_head": True}).format_of("lm_head").element == "int4"
    wider = {"lm_head": True, "dynamic": {"lm_head": {"bits": 8}}}
    assert read(GPTQ | wider).format_of("lm_head").element == "int8"


def test_the_head_is_plain_unless_a_group_names_it(read):
    declared = compressed(INT4)
    assert read(declared).format_of("lm_head") is None
    declared["config_groups"]["head"] = {"targets": ["lm_head"], "weights": INT8}
    assert read(declared).format_of("lm_head").element == "int8"


@pytest.mark.parametrize("name", ["hf_quant_config.json", "quantize_config.json"])
def test_every_quantization_config_is_downloaded(name):
    assert is_config_file(name)
