"""Whole quantized checkpoints, on one rank and on several, against their plain twins."""

import functools

import numpy as np
import pytest
from safetensors.numpy import save_file

from disagg_api.errors import ConfigError
from disagg_api.spec.speculation import Speculation
from disagg_worker.core.topology import Topology
from disagg_worker.loader.model_config import ModelConfig
from disagg_worker.loader.weight_counter import Inventory
from tests.model.harness import (
    edit_config,
    logits_at,
    random_tokens,
    runner_for,
    transformers_logits,
    transformers_model,
)
from tests.support.integer_formats import Integers
from tests.support.models import SMALL_VOCABULARY, random_weights, tiny_model
from tests.support.quantize import (
    DEEPSEEK_SKIPS,
    KIMI_SKIPS,
    as_floats,
    declare,
    plain_twin,
    quantize,
)
from tests.support.ranks import on_ranks
from tests.support.safetensors_files import Stored, read_tensors, write_tensors

TOKENS, ENDS = random_tokens(60, SMALL_VOCABULARY), [33, 59, 60]
# Few experts, to be quick, and two layers, one of them dense.
FEW = {"num_hidden_layers": 2, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
CHANGES = {"deepseek_v3": FEW, "kimi_k25": FEW}
# Small enough for partial blocks, and for cuts that fall within a block.
BLOCK = (48, 96)
# As in Qwen's FP8 checkpoints.
QWEN_SKIPS = ("*.in_proj_a", "*.in_proj_b", "*.in_proj_ba", "*.shared_expert_gate")
on_reference = functools.partial(runner_for, kernels="reference")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    @functools.cache
    def plain(family):
        folder = tmp_path_factory.mktemp(family)
        tiny_model(folder, family, small_vocabulary=True, **CHANGES.get(family, {}))
        if family == "qwen3_5_moe":  # Its quantized checkpoints have their experts one by one.
            ModelConfig.read(Speculation(), folder).build([inventory := Inventory(stored=())])
            save_file(random_weights(inventory, seed=0), folder / "model.safetensors")
        return folder

    return plain


def logits_and_fingerprint(folder, topology, kernels):
    def run(shard, peers):
        runner = runner_for(folder, peers, shard=shard, kernels=kernels)
        return logits_at(runner, TOKENS, ENDS), runner.model.identity.fingerprint

    return on_ranks(topology, run)[0]


@pytest.mark.parametrize(
    ("family", "kind", "skip", "topology"),
    [
        ("deepseek_v3", "nvfp4", DEEPSEEK_SKIPS, Topology(tensor=2)),
        ("deepseek_v3", "fp8-block", (), Topology(tensor=2)),
        ("kimi_k25", "nvfp4-both-configs", KIMI_SKIPS, Topology(tensor=2, expert=2)),
        ("kimi_k25", "int4", KIMI_SKIPS, Topology(tensor=2)),
        ("llama4_scout", "nvfp4", (), Topology(tensor=2)),
        ("llama4_scout", "fp8-tensor", (), Topology(pipeline=2)),
        ("llama4_scout", "fp8-channel", ("*.self_attn.*",), Topology(tensor=2)),
        ("qwen3_5_moe", "fp8-block", QWEN_SKIPS, Topology(tensor=2)),
        ("qwen3_5_moe", "nvfp4", QWEN_SKIPS, Topology(tensor=2, expert=2)),
        ("qwen3_next", "fp8-block", QWEN_SKIPS, Topology(tensor=2)),
        ("minimax_m2", "fp8-block", (), Topology(tensor=2)),
        ("glm4_moe", "fp8-channel", (), Topology(tensor=2)),
        ("qwen2", "compressed-nvfp4", ("*.k_proj",), Topology(tensor=2, attention_data=True)),
        ("qwen2", "compressed-mxfp4", (), Topology(tensor=2)),
        ("qwen2", "compressed-fp8-block", (), Topology(tensor=2)),
        ("qwen2", "awq", (), Topology(tensor=2)),
        ("qwen2", "gptq-v2-int8-desc-act", ("*.k_proj",), Topology(tensor=2)),
        ("qwen2", "w8a16-groups", (), Topology(tensor=2)),
        ("deepseek_v3", "gptq-desc-act", (), Topology(tensor=2)),
        ("deepseek_v3", "gptq-whole-rows", (), Topology(tensor=2, expert=2)),
        ("glm4_moe", "w8a8", (), Topology(tensor=2)),
        ("qwen3_5_moe", "w4a16-asymmetric", QWEN_SKIPS, Topology(tensor=2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_logits_are_those_of_transformers_on_the_plain_twin(
    plain, tmp_path, caplog, family, kind, skip, topology
):
    folder = quantize(plain(family), tmp_path / kind, kind, skip=skip, block=BLOCK)
    twin = plain_twin(folder, tmp_path / "twin", block=BLOCK, kind=kind)
    expected = transformers_logits(transformers_model(twin), TOKENS, ENDS)
    alone, fingerprint = logits_and_fingerprint(folder, Topology(), "cpu")
    np.testing.assert_allclose(alone, expected, atol=2e-4)
    spread, fingerprint_of_ranks = logits_and_fingerprint(folder, topology, "reference")
    np.testing.assert_allclose(spread, expected, atol=2e-4)
    assert fingerprint_of_ranks == fingerprint
    assert "not stored as its config says" not in caplog.text


def test_what_goes_unused_is_said_once(plain, tmp_path, caplog):
    caplog.set_level("INFO")
    on_reference(quantize(plain("qwen2"), tmp_path, "fp8-tensor", kv_scales=(0.5, 2)))
    assert caplog.text.count("scheme for activations is used only on a GPU") == 1
    assert caplog.text.count("declares an FP8 KV cache, and the cache is float32") == 1


def test_an_fp8_cache_takes_the_checkpoints_scales(plain, tmp_path, caplog):
    def error_with(scales):
        folder = quantize(plain("qwen2"), tmp_path / str(scales), "fp8-tensor", kv_scales=scales)
        exact, rounded = on_reference(folder), on_reference(folder, kv_dtype="fp8")
        return np.abs(logits_at(rounded, TOKENS, ENDS) - logits_at(exact, TOKENS, ENDS)).mean()

    # With the second, nearly every value is beyond FP8's range.
    assert error_with((0.02, 0.03)) < error_with((0.02, 1e-4)) / 5
    declare(
        folder := quantize(plain("qwen2"), tmp_path, "fp8-tensor"), "fp8-tensor", fp8_cache=True
    )
    on_reference(folder, kv_dtype="fp8")
    assert caplog.text.count("declares an FP8 KV cache but has no scales") == 1


def test_the_tensors_decide_where_a_skip_list_is_wrong_and_that_is_said(plain, tmp_path, caplog):
    folder = quantize(plain("qwen2"), tmp_path, "nvfp4", skip=["*.1.mlp.*"])
    expected = logits_at(on_reference(folder), TOKENS, ENDS)
    declare(folder, "nvfp4", skip=["*.0.mlp.*"])
    np.testing.assert_array_equal(logits_at(on_reference(folder), TOKENS, ENDS), expected)
    assert "6 modules in" in caplog.text
    assert "is NVFP4 (groups of 16), not plain" in caplog.text


def test_a_tensor_that_would_change_the_weights_is_never_left_unread(plain, tmp_path):
    folder = quantize(plain("qwen2"), tmp_path, "nvfp4")
    zero_points = {"model.layers.0.mlp.up_proj.weight_zero_point": Stored("I32", np.int32([1]))}
    write_tensors(folder, read_tensors(folder) | zero_points)
    with pytest.raises(ConfigError, match="weight_zero_point' is not part of the model"):
        on_reference(folder)


def test_the_bias_that_autogptq_adds_is_passed_over_only_if_it_is_zero(plain, tmp_path):
    folder = quantize(plain("qwen2"), tmp_path, "gptq")
    expected, tensors = logits_at(on_reference(folder), TOKENS, ENDS), read_tensors(folder)
    module = "model.layers.0.mlp.up_proj"
    bias = np.zeros_like(tensors[f"{module}.scales"].data[0])
    write_tensors(folder, tensors | {f"{module}.bias": Stored("F16", bias)})
    np.testing.assert_array_equal(logits_at(on_reference(folder), TOKENS, ENDS), expected)
    bias[-1] = 1
    write_tensors(folder, tensors | {f"{module}.bias": Stored("F16", bias)})
    with pytest.raises(ConfigError, match=r"up_proj\.bias' is not part of the model"):
        on_reference(folder)


@pytest.mark.parametrize(
    "fields",
    [
        {"quant_method": "gptq", "dynamic": {r".*(lm_head|\.gate$)": {"bits": 8}}},
        {
            "quant_method": "auto-round",
            "packing_format": "auto_round:auto_gptq",
            "extra_config": {"lm_head": {"bits": 8}, r"\.gate$": {"bits": 8}},
        },
    ],
    ids=lambda fields: fields["quant_method"],
)
def test_the_head_and_a_router_may_have_more_bits_than_the_rest(plain, tmp_path, caplog, fields):
    folder = quantize(plain("deepseek_v3"), tmp_path, "gptq")
    widened, packed, wider = read_tensors(folder), read_tensors(folder), Integers("gptq", 8, 32)
    for module in ("lm_head", "model.layers.1.mlp.gate"):
        parts = wider.tensors(module, as_floats(packed.pop(f"{module}.weight")))
        packed |= {f"{module}.{name}": part for name, part in parts.items()}
        widened[f"{module}.weight"] = Stored("F32", np.float32(wider.dequantize(parts)))
    write_tensors(folder, widened)
    expected = logits_at(on_reference(folder), TOKENS, ENDS)
    write_tensors(folder, packed)
    edit_config(folder, quantization_config={"bits": 4, "group_size": 32} | fields)
    for kernels, topology in (("cpu", Topology()), ("reference", Topology(tensor=2))):
        found, _ = logits_and_fingerprint(folder, topology, kernels)
        np.testing.assert_allclose(found, expected, atol=2e-4)
    assert "not stored as its config says" not in caplog.text


def test_autogptqs_name_for_the_weights_is_refused_with_the_fix(plain, tmp_path):
    folder = quantize(plain("qwen2"), tmp_path, "gptq")
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    with pytest.raises(ConfigError, match=r"32g\.safetensors; rename it to model\.safetensors"):
        on_reference(folder)


def with_another_order(folder, module):
    tensors, name = read_tensors(folder), f"{module}.weight_g_idx"
    write_tensors(folder, tensors | {name: Stored("I32", tensors[name].data[::-1])})
    return folder


@pytest.mark.parametrize("module", ["self_attn.k_proj", "mlp.up_proj"])
def test_fused_projections_may_differ_in_their_columns_order(plain, tmp_path, module):
    folder = quantize(plain("qwen2"), tmp_path / "gptq", kind := "w4a16-actorder")
    with_another_order(folder, f"model.layers.0.{module}")
    twin = transformers_model(plain_twin(folder, tmp_path / "twin", kind=kind))
    expected = transformers_logits(twin, TOKENS, ENDS)
    np.testing.assert_allclose(logits_at(on_reference(folder), TOKENS, ENDS), expected, atol=2e-4)


def test_an_expert_whose_gate_and_up_differ_in_order_is_refused(plain, tmp_path):
    folder = quantize(plain("deepseek_v3"), tmp_path, "w4a16-actorder")
    with pytest.raises(ConfigError, match=r"2\.up_proj' group their columns differently"):
        on_reference(with_another_order(folder, "model.layers.1.mlp.experts.2.up_proj"))


def test_a_layout_that_would_cut_a_group_is_refused_with_those_that_work(plain, tmp_path):
    folder = quantize(plain("qwen2"), tmp_path, "nvfp4")
    with pytest.raises(ConfigError, match=r"multiples of 16.*these work: tensor 1, 2$"):
        on_reference(folder, shard=Topology(tensor=4).shards[0])


def test_the_fingerprint_covers_a_drafter_only_if_its_kv_travels(plain, tmp_path):
    def fingerprint(**drafts):
        return on_reference(
            plain("qwen2"), speculation=Speculation(**drafts)
        ).model.identity.fingerprint

    small = [tiny_model(tmp_path / f"{i}", small_vocabulary=True, seed=i) for i in range(2)]
    first, second = (fingerprint(method="draft", model=str(folder)) for folder in small)
    assert fingerprint(method="ngram") == fingerprint() != first != second
    swapped = small[0].rename(tmp_path / "moved")
    assert fingerprint(method="draft", model=str(swapped), draftTokens=5) == first
