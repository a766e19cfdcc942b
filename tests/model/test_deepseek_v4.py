"""DeepSeek-V4 against transformers, past its window, both ratios and the indexer's limit."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from disagg_api.errors import ConfigError
from disagg_worker.checkpoint.config import read_config
from disagg_worker.core.sequence import ScheduledSeq
from disagg_worker.core.topology import Topology
from disagg_worker.loader.weight_counter import why_impossible
from disagg_worker.models.registry import describe
from tests.model.harness import (
    BACK_ENDS,
    GREEDY,
    block_tables,
    logits_at,
    logits_in_random_batches,
    logits_of,
    random_tokens,
    runner_for,
    transformers_logits,
    transformers_model,
)
from tests.model.split import split_logits
from tests.support.deepseek_v4 import CONFIG, ODD, tiny_v4
from tests.support.quantize import plain_twin, quantize

VOCABULARY = CONFIG["vocab_size"]
SEQUENCES = [random_tokens(390, VOCABULARY, seed) for seed in range(2)]
TOKENS = SEQUENCES[0]
# Chunks that end inside and on the edges of groups. Decode then ends a group of 128 tokens.
ENDS = [1, 3, 4, 9, 53, 127, 129, 256, 258, 381, *range(382, 391)]
SMALL = {"kv_max_tokens": 4096, "max_batch_size": 8, "max_batch_tokens": 512}
LAYOUTS = {
    "tensor 4 to 2": (Topology(tensor=4), Topology(tensor=2, expert=2)),
    "pipeline to attention data": (
        Topology(tensor=2, pipeline=2),
        Topology(tensor=4, expert=4, attention_data=True),
    ),
    "attention data to pipeline": (Topology(tensor=2, attention_data=True), Topology(pipeline=4)),
}


def expected_of(folder):
    model = transformers_model(folder)
    return np.stack([transformers_logits(model, tokens, ENDS) for tokens in SEQUENCES])


def assert_split_gives(expected, folder, *topologies, handed_off=381, **settings):
    found = split_logits(folder, SEQUENCES, ENDS, handed_off, *topologies, **SMALL | settings)
    np.testing.assert_allclose(found, expected, atol=3e-4, rtol=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_v4(tmp_path_factory.mktemp("v4"), mtp=True)


@pytest.fixture(scope="module")
def expected(folder):
    return expected_of(folder)


@pytest.mark.parametrize(("handed_off", "block_tokens"), [(381, None), (3, 256)])
def test_logits_through_prefill_hand_off_and_decode(folder, expected, handed_off, block_tokens):
    settings = {"kernels": "cpu", "block_tokens": block_tokens}
    assert_split_gives(expected, folder, handed_off=handed_off, **settings)


def test_the_reference_kernels_give_them_too(folder, expected):
    found = split_logits(folder, [TOKENS], ENDS[:9], 256, kernels="reference", **SMALL)
    np.testing.assert_allclose(found, expected[:1, :9], atol=3e-4, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_those_logits_too(folder, expected, layout):
    assert_split_gives(expected, folder, *LAYOUTS[layout], kernels="cpu")


def test_the_reference_runs_on_ranks_that_own_no_row(folder, expected):
    idle = Topology(tensor=2, attention_data=True)
    found = split_logits(folder, [TOKENS], ENDS[:4], 4, idle, idle, kernels="reference", **SMALL)
    np.testing.assert_allclose(found, expected[:1, :4], atol=3e-4, rtol=0)


def test_odd_sizes_and_other_options(tmp_path):
    assert_split_gives(expected_of(tiny_v4(tmp_path, **ODD)), tmp_path, kernels="cpu")


def test_the_indexer_s_picks_matter_to_these_logits(tmp_path, expected):
    runner = runner_for(tiny_v4(tmp_path, index_topk=CONFIG["index_topk"] + 1), **SMALL)
    assert np.abs(logits_at(runner, TOKENS, ENDS) - expected[0]).max(1)[4:].min() > 0.01


@pytest.mark.parametrize("kind", ["v4", "v4-nvfp4"])
def test_the_published_formats_give_the_logits_of_their_plain_twins(folder, tmp_path, caplog, kind):
    packed = quantize(folder, tmp_path / "packed", kind, block=(32, 32))
    twin = expected_of(plain_twin(packed, tmp_path / "twin", block=(32, 32)))
    assert_split_gives(twin, packed, Topology(tensor=2), kernels="cpu")
    assert "not stored as its config says" not in caplog.text


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "fp8"])
def test_narrow_caches_round_as_the_reference_does(folder, expected, kv_dtype):
    reference, native = (
        logits_at(runner_for(folder, kernels=name, kv_dtype=kv_dtype, **SMALL), TOKENS, ENDS[:7])
        for name in BACK_ENDS
    )
    # A value on the edge between two codes may round either way, so few rows are wholly alike.
    rounding = np.median(np.abs(reference - expected[0, :7]))
    assert np.median(np.abs(native - reference)) < rounding / 4 < 0.1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_bit_depends_on_the_batch_the_chunks_the_blocks_or_the_threads(folder, dtype):
    sequences = [*SEQUENCES, TOKENS[:131], TOKENS[:2]]
    alone = runner_for(folder, kernels="cpu", dtype=dtype, **SMALL)
    whole = np.concatenate([logits_at(alone, tokens, [len(tokens)]) for tokens in sequences])
    shared = runner_for(folder, kernels="cpu", dtype=dtype, threads=3, block_tokens=256, **SMALL)
    np.testing.assert_array_equal(logits_in_random_batches(shared, sequences, 0), whole)


def test_rejected_drafts_leave_no_trace_in_any_group_that_they_ended(folder, expected):
    runner = runner_for(folder, kernels="cpu", **SMALL)
    (tables,) = block_tables(runner, [140])
    logits_of(runner, [ScheduledSeq(TOKENS[:122], 0, tables)])
    for position in range(122, 129):
        guesses = [TOKENS[position], *random_tokens(6, VOCABULARY, position)]
        first, *_ = logits_of(runner, [ScheduledSeq(guesses, position, tables, GREEDY, drafts=6)])
    np.testing.assert_allclose(first, expected[0, ENDS.index(129)], atol=3e-4, rtol=0)


def test_a_prompt_goes_on_from_the_blocks_that_another_left(folder, expected):
    runner = runner_for(folder, **SMALL)
    first, second = block_tables(runner, [390, 390])
    logits_at(runner, TOKENS[:256] + SEQUENCES[1][256:], [390], first)
    tables = [first[0][:2] + second[0][2:], [-1, first[1][1], *second[1][2:]]]
    found = logits_of(runner, [ScheduledSeq(TOKENS[256:258], 256, tables, GREEDY)])
    np.testing.assert_allclose(found[0], expected[0, ENDS.index(258)], atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("start", "tables", "words"),
    [
        (128, [[0, 1], [-1, 1]], "outside the pool"),
        (256, [[-1, 1, 2], [-1, 1, 2]], "outside the pool"),
        (128, [[0], [0, 1]], "outside the pool"),
        (1024, [[0] * 9] * 2, "outside the rope"),
    ],
)
def test_native_code_reads_nothing_that_a_batch_does_not_cover(folder, start, tables, words):
    with pytest.raises(ValueError, match=words):
        logits_of(runner_for(folder, kernels="cpu", **SMALL), [ScheduledSeq([0], start, tables)])


def test_blocks_and_layouts_that_cannot_work_are_refused_by_name(folder):
    with pytest.raises(ConfigError, match=r"engine\.kvCache\.blockSize.*128"):
        runner_for(folder, block_tokens=64)
    model, wide = describe(read_config(folder)), Topology(tensor=8)
    assert "o_groups (4)" in why_impossible(model, wide)
    assert why_impossible(model, replace(wide, attention_data=True)) is None


@pytest.mark.parametrize(
    "change",
    [
        {"compress_ratios": [0, 4, 128, 4]},
        {"compress_ratios": [0, 4, 64, 4, 0]},
        {"compress_ratios": None},
        {"hc_mult": 3},
        {"head_dim": 1024},
        {"index_head_dim": 4},
        {"o_groups": 3},
        {"num_key_value_heads": 2},
        {"n_shared_experts": 2},
        {"scoring_func": "softmax"},
    ],
    ids=str,
)
def test_a_config_that_we_would_misread_is_refused_by_its_field(folder, change):
    config = read_config(folder)
    with pytest.raises(ConfigError, match=f"{next(iter(change))} is"):
        describe(replace(config, values=config.values | change))


def test_a_table_that_names_an_expert_that_is_not_there_is_refused(tmp_path):
    path = tiny_v4(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors["layers.0.ffn.gate.tid2eid"][200, 1] = CONFIG["n_routed_experts"]
    save_file(tensors, path)
    with pytest.raises(ConfigError, match="tid2eid"):
        runner_for(tmp_path, **SMALL)
