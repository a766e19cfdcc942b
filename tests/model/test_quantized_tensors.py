"""Each format's tensors, whole and cut, against a dequantizer that shares no code with ours."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint import reader
from disagg_worker.checkpoint.catalog import Catalog
from disagg_worker.checkpoint.weights import StoredWeights
from disagg_worker.ops.interface import KvScales
from disagg_worker.ops.quantized import stack_rows
from tests.support.quantize import E4M3, FORMATS, dequantized_tensors, quantize
from tests.support.safetensors_files import Stored, read_tensors, write_tensors

DENSE, EXPERT = "layers.0.attn.wq", "layers.0.ffn.experts.0.w1"
FUSED = "layers.0.feed_forward.experts.gate_up_proj"
# Both axes end in a partial block of 128.
SHAPE, FUSED_SHAPE = (200, 352), (3, 96, 80)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("plain")
    shapes = {f"{DENSE}.weight": SHAPE, f"{EXPERT}.weight": SHAPE, FUSED: FUSED_SHAPE}

    def uneven(shape):
        """Neighbouring rows and groups differ in size, so a neighbour's scale will not do."""
        sizes = rng.lognormal(0, 1, (*shape[:-1], shape[-1] // 16)).repeat(16, -1)
        return Stored("F32", (rng.normal(0, 0.1, shape) * sizes).astype(np.float32))

    write_tensors(folder, {name: uneven(shape) for name, shape in shapes.items()})
    (folder / "config.json").write_text("{}")
    return folder


def size_bytes(weight):
    return sum(part.nbytes for part in weight.tensors.values())


def random_cuts(count, step, seed):
    rng = random.Random(seed)
    cuts = (range(*sorted(rng.sample(range(0, count + 1, step), 2))) for _ in range(12))
    return [range(count), *cuts]


def assert_matches(weight, expected, rows, columns):
    cut = expected[rows.start : rows.stop, columns.start : columns.stop]
    np.testing.assert_allclose(weight.dequantize().numpy(), cut, rtol=5e-7)


def edit(folder, changes):
    tensors = read_tensors(folder)
    for name, change in changes.items():
        tensors[name] = change(tensors.get(name))
    write_tensors(folder, {name: each for name, each in tensors.items() if each is not None})


def test_the_dequantizers_fp8_table_is_torchs():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    np.testing.assert_array_equal(E4M3, values.numpy())


@pytest.mark.parametrize("kind", FORMATS)
def test_any_cut_has_the_dequantizers_values_in_the_bytes_that_sizing_counts(
    plain, tmp_path, monkeypatch, kind
):
    monkeypatch.setattr(reader, "SLAB_BYTES", 5000)
    weights = StoredWeights.open(quantize(plain, tmp_path, kind))
    widened, original = dequantized_tensors(tmp_path, kind=kind), read_tensors(plain)
    for module in (DENSE, EXPERT):
        expected, before = widened[f"{module}.weight"].data, original[f"{module}.weight"].data
        assert 0 < np.linalg.norm(expected - before) < 0.3 * np.linalg.norm(before)
        for rows, columns in zip(random_cuts(200, 1, 1), random_cuts(352, 16, 2), strict=True):
            weight = weights.matrix(module, SHAPE, "float32", rows=rows, columns=columns)
            assert_matches(weight, expected, rows, columns)
            counted = weights.catalog.packed_bytes(module, len(rows), columns, SHAPE[1], "float32")
            assert size_bytes(weight) == counted
        assert weights.catalog.format_of(module) == weights.catalog.quantization.format_of(module)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [(0.25, ("fp8_static", 0.25)), (0.0, (None, 1)), (np.nan, (None, 1)), (None, (None, 1))],
)
def test_activations_are_quantized_only_with_a_usable_scale(plain, tmp_path, stored, expected):
    scale = None if stored is None else Stored("F32", np.float32([stored]))
    edit(quantize(plain, tmp_path, "fp8-tensor"), {f"{DENSE}.input_scale": lambda _: scale})
    weights = StoredWeights.open(tmp_path)
    dense = weights.matrix(DENSE, SHAPE, "float32")
    assert (dense.activations, dense.input_scale) == expected
    fused = weights.expert(FUSED, 1, FUSED_SHAPE, "float32")
    assert (fused.activations, fused.input_scale) == ("fp8_static", pytest.approx(0.01))


def test_fused_projections_take_the_largest_input_scale(plain, tmp_path):
    weight = StoredWeights.open(quantize(plain, tmp_path, "fp8-tensor")).matrix(
        DENSE, SHAPE, "float32"
    )
    assert stack_rows([weight, replace(weight, input_scale=0.5), weight]).input_scale == 0.5
    assert stack_rows([weight, replace(weight, activations=None)]).activations is None


@pytest.mark.parametrize("kind", ["nvfp4", "fp8-tensor"])
def test_an_expert_of_modelopts_fused_tensor_is_turned_and_cut(plain, tmp_path, kind):
    weights = StoredWeights.open(quantize(plain, tmp_path, kind))
    widened = dequantized_tensors(tmp_path)[FUSED].data
    for index, expected in enumerate(widened):
        for rows, columns in zip(random_cuts(80, 1, 3), random_cuts(96, 16, 4), strict=True):
            cut = {"rows": rows, "columns": columns}
            weight = weights.expert(FUSED, index, FUSED_SHAPE, "float32", **cut)
            assert_matches(weight, expected.T, rows, columns)


@pytest.mark.parametrize(
    ("parts", "inline", "expected"),
    [
        (
            # Codes 1, 2, 7 and 15, low half first; a block scale of 2, and 0.25 overall.
            {
                "weight": Stored("U8", np.uint8([[0x21, 0xF7, 0, 0, 0, 0, 0, 0]])),
                "weight_scale": Stored("F8_E4M3", np.uint8([[0x40]])),
                "weight_scale_2": Stored("F32", np.float32([0.25])),
            },
            {"quant_algo": "NVFP4"},
            [0.25, 0.5, 3, -3],
        ),
        (
            {
                "weight_packed": Stored("I32", np.int32([[0x0888_F890, 0]])),
                "weight_scale": Stored("F16", np.float16([[0.5]])),
            },
            {
                "quant_method": "compressed-tensors",
                "format": "pack-quantized",
                "config_groups": {
                    "a": {"weights": {"type": "int", "num_bits": 4, "group_size": 16}}
                },
            },
            [-4, 0.5, 0, 3.5],
        ),
        (
            # Codes 0, 9, 8 and 15. The first format's 2 is a zero point of 3.
            {
                "qweight": Stored("I32", np.int32([[0x0888_F890], [0]])),
                "qzeros": Stored("I32", np.int32([[2]])),
                "scales": Stored("F16", np.float16([[0.5]])),
            },
            {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": False},
            [-1.5, 3, 2.5, 6],
        ),
    ],
    ids=["nvfp4", "int4", "gptq"],
)
def test_bytes_worked_out_by_hand(tmp_path, parts, inline, expected):
    write_tensors(tmp_path, {f"m.{part}": stored for part, stored in parts.items()})
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": inline}))
    weight = StoredWeights.open(tmp_path).matrix("m", (1, 16), "float32")
    assert weight.dequantize()[0, :4].tolist() == expected


def test_a_cut_of_rows_reads_only_its_own_bytes(plain, tmp_path):
    sizes = []
    weights = StoredWeights(Catalog.open(quantize(plain, tmp_path, "nvfp4")), on_read=sizes.append)
    weights.matrix(DENSE, SHAPE, "float32", rows=range(50, 60))
    assert sum(sizes) == 10 * (352 // 2 + 352 // 16) + 2 * 4  # Both overall scales.


def test_columns_cannot_be_cut_within_sixteen_that_share_a_scale(plain, tmp_path):
    weights = StoredWeights.open(quantize(plain, tmp_path, "nvfp4"))
    with pytest.raises(ConfigError, match="only at multiples of 16, and a rank would get 88"):
        weights.matrix(DENSE, SHAPE, "float32", columns=range(88, 176))


def removed(stored):
    return None


def filled(value):
    return lambda stored: stored._replace(data=np.full_like(stored.data, value))


def backwards(stored):
    return stored._replace(data=stored.data[::-1])


def ones(stored):
    return Stored("I8", np.ones((SHAPE[0], 1), np.uint8))


def halved(stored):
    return stored._replace(data=stored.data[: len(stored.data) // 2])


@pytest.mark.parametrize(
    ("kind", "part", "damage", "words"),
    [
        ("nvfp4", "weight_scale", removed, "is missing"),
        ("nvfp4", "weight_scale_2", removed, "is missing"),
        ("nvfp4", "weight_scale", halved, "is [100, 22], not [200, 22]"),
        ("nvfp4", "weight_scale", lambda old: old._replace(dtype="U8"), "is U8, not F8_E4M3"),
        ("nvfp4", "weight_scale", filled(0x7F), "has values that cannot be scales"),
        ("nvfp4", "weight_scale_2", filled(np.inf), "has values that cannot be scales"),
        ("nvfp4", "weight", halved, "is [100, 176], not [200, 176]"),
        ("compressed-nvfp4", "weight_global_scale", filled(0), "has values that cannot be"),
        ("compressed-nvfp4", "weight_scale", removed, "is missing"),
        ("int4", "weight_scale", removed, "is missing"),
        ("awq", "qzeros", removed, "is missing"),
        ("awq", "qweight", halved, "is [176, 25], not [352, 25]"),
        ("awq", "scales", filled(np.inf), "has values that cannot be scales"),
        ("gptq", "qzeros", filled(0), "has zero points other than 8, yet by sym and checkpoint_f"),
        ("gptq", "g_idx", backwards, "reorders the columns, yet by desc_act and static_groups"),
        ("gptq-desc-act", "g_idx", removed, "is missing"),
        ("gptq-desc-act", "g_idx", filled(99), "has values that are not groups of 64 columns"),
        ("w4a16-asymmetric", "weight_zero_point", removed, "is missing"),
        ("w4a16-asymmetric", "weight_zero_point", halved, "is [12, 11], not [25, 11]"),
        ("w8a8", "weight_zero_point", ones, "has zero points other than 128, yet by symmetric"),
        ("fp8-tensor", "weight_scale", removed, "is missing"),
        ("fp8-channel", "weight_scale", halved, "is [100, 1], not [200, 1]"),
        ("fp8-block", "weight_scale_inv", removed, "is missing"),
        ("fp8-block", "weight_scale_inv", halved, "is [1, 3], not [2, 3]"),
        ("fp8-block", "weight_scale_inv", filled(np.nan), "has values that cannot be scales"),
        ("v4", "scale", filled(255), "has values that cannot be scales"),
    ],
)
def test_a_damaged_or_missing_tensor_is_named(plain, tmp_path, kind, part, damage, words):
    edit(quantize(plain, tmp_path, kind), {f"{DENSE}.{part}": damage})
    with pytest.raises(ConfigError) as caught:
        StoredWeights.open(tmp_path).matrix(DENSE, SHAPE, "float32")
    assert f"tensor '{DENSE}.{part}' {words}" in str(caught.value)


def test_gptqmodel_may_give_some_modules_other_bits(plain, tmp_path):
    eight = quantize(plain, tmp_path / "eight", "gptq-int8")
    four = quantize(plain, tmp_path / "four", "gptq")
    expected = {
        DENSE: dequantized_tensors(eight, kind="gptq-int8"),
        EXPERT: dequantized_tensors(four, kind="gptq"),
    }
    dense = {name: each for name, each in read_tensors(eight).items() if name.startswith(DENSE)}
    write_tensors(four, read_tensors(four) | dense)
    (four / "config.json").write_text("{}")
    fields = {"bits": 4, "group_size": 32, "dynamic": {"+:.*attn": {"bits": 8, "sym": False}}}
    (four / "quantize_config.json").write_text(json.dumps(fields))
    for module, widened in expected.items():
        weight = StoredWeights.open(four).matrix(module, SHAPE, "float32")
        assert_matches(weight, widened[f"{module}.weight"].data, *map(range, SHAPE))


def test_whole_numbers_that_would_wrap_are_refused(tmp_path):
    write_tensors(tmp_path, {"ids": Stored("I64", np.int64([1, 2 + 2**32]))})
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ConfigError, match="tensor 'ids' has values that do not fit int32"):
        StoredWeights.open(tmp_path).tensor("ids", (2,), "int32")


def test_tensors_in_a_format_that_no_config_names_are_refused(plain, tmp_path):
    beside = quantize(plain, tmp_path, "nvfp4") / "hf_quant_config.json"
    beside.write_text(json.dumps({"quant_algo": "FP8"}))
    with pytest.raises(ConfigError, match=r"as in NVFP4, but .*hf_quant_config.json says FP8"):
        StoredWeights.open(tmp_path).matrix(DENSE, SHAPE, "float32")


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": [2]}, KvScales(0.5, 2)),
        ({"k_scale": 0.5, "v_scale": 2}, KvScales(0.5, 2)),
        ({"kv_scale": 4}, KvScales(4, 4)),
        ({}, None),
    ],
)
def test_kv_scales_are_found_under_each_name_and_only_for_fp8(tmp_path, scales, expected):
    stored = {f"a.{name}": Stored("F32", np.array(x, np.float32)) for name, x in scales.items()}
    write_tensors(tmp_path, stored)
    (tmp_path / "config.json").write_text("{}")
    assert StoredWeights.open(tmp_path, kv_dtype="fp8").kv_scales("a") == expected
    assert StoredWeights.open(tmp_path, kv_dtype="bfloat16").kv_scales("a") is None
