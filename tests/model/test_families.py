"""Each family, option and layout of ranks against transformers, on tiny random models."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from disagg_worker.checkpoint.tensor_index import read_index
from disagg_worker.core.topology import Topology
from tests.model.harness import (
    BACK_ENDS,
    dequantized_gpt_oss,
    edit_config,
    is_for_vision,
    logits_at,
    logits_in_random_batches,
    random_tokens,
    runner_for,
    transformers_logits,
    transformers_model,
)
from tests.model.split import split_logits
from tests.support.families import FAMILIES, LLAMA3_ROPE
from tests.support.models import SMALL_VOCABULARY, tiny_model
from tests.support.quantize import as_gpt_oss

SEQUENCES = [random_tokens(147, SMALL_VOCABULARY, seed) for seed in range(2)]
TOKENS = SEQUENCES[0]
# Prefill chunks that end inside and on the edges of blocks and windows. Then decode steps cross
# position 144, where a block and a chunk of Llama 4's attention begin.
ENDS = [1, 16, 21, 96, 141, *range(142, 148)]
HANDED_OFF = 141
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
SLIDING = {"sliding_window": 24, "use_sliding_window": True}
OPTIONS = {
    "tied head": ("llama", {"tie_word_embeddings": True}),
    "one KV head": ("llama", {"num_key_value_heads": 1}),
    "no grouping": ("llama", {"num_key_value_heads": 4}),
    "odd sizes": ("llama", {"hidden_size": 100, "intermediate_size": 77, "head_dim": 24}),
    "attention bias": ("llama", {"attention_bias": True}),
    "mlp bias": ("llama", {"mlp_bias": True}),
    "large epsilon": ("llama", {"rms_norm_eps": 0.1}),
    "old theta": ("llama", {"rope_theta": 100, "rope_scaling": None}),
    "new theta": ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}),
    "old linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "old llama3": ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE}),
    "new llama3": ("llama", {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}}),
    "llama3 as a step": ("llama4_scout", {"rope_scaling": LLAMA3_ROPE | {"high_freq_factor": 1.0}}),
    "yarn": ("llama", {"rope_scaling": YARN}),
    "yarn ramp": (
        "llama",
        {"rope_scaling": YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False}},
    ),
    "yarn mscale": ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "yarn attention factor": ("llama", {"rope_scaling": YARN | {"attention_factor": 0.8}}),
    "qwen2": ("qwen2", {"rope_theta": 1e6, "sliding_window": 8, "use_sliding_window": False}),
    "qwen2 window in no layer": (
        "qwen2",
        {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 2},
    ),
    "qwen3 bias and yarn": ("qwen3", {"attention_bias": True, "rope_scaling": YARN}),
    "qwen2 window in later layers": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen3 window in listed layers": (
        "qwen3",
        SLIDING | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen3_moe with a window": ("qwen3_moe", SLIDING | {"norm_topk_prob": False}),
    "qwen3_moe with dense layers": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "queries in one step": ("deepseek_v3", {"q_lora_rank": None, "v_head_dim": 24}),
    "latent rope in halves": ("deepseek_v3", {"rope_interleave": False, "rope_scaling": None}),
    "latent mscale": (
        "deepseek_v3",
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}, "rms_norm_eps": 0.1},
    ),
    "two shared experts": ("deepseek_v3", {"n_shared_experts": 2, "norm_topk_prob": False}),
    "glm-4.5-air's attention": ("glm4_moe", {"use_qk_norm": False, "partial_rotary_factor": 0.25}),
    "yarn over part of a head": (
        "qwen3_5",
        {"rope_parameters": FAMILIES["qwen3_5"].config["rope_parameters"] | YARN},
    ),
    "llama4 with listed layers": (
        "llama4_scout",
        {"no_rope_layers": [0, 1, 0, 1], "moe_layers": [0, 2], "attn_scale": 0.5},
    ),
    "llama4 with bias and yarn": (
        "llama4_scout",
        {"attention_bias": True, "rope_scaling": YARN, "attn_temperature_tuning": False},
    ),
    "llama4 with two experts for each token": ("llama4_maverick", {"num_experts_per_tok": 2}),
}
# Of the prefill and the decode worker.
LAYOUTS = [
    (Topology(tensor=4, expert=2), Topology(tensor=2, sharded_embedding=False)),
    (Topology(tensor=2, pipeline=2), Topology(tensor=4, expert=4, attention_data=True)),
]


class Case(NamedTuple):
    folder: Path
    model: torch.nn.Module
    expected: np.ndarray

    @classmethod
    def of(cls, folder, family, **config):
        model = transformers_model(tiny_model(folder, family, small_vocabulary=True, **config))
        return cls.loaded(folder, model)

    @classmethod
    def loaded(cls, folder, model):
        expected = [transformers_logits(model, tokens, ENDS) for tokens in SEQUENCES]
        return cls(folder, model, np.stack(expected))

    def check(self, *topologies, **settings):
        found = split_logits(self.folder, SEQUENCES, ENDS, HANDED_OFF, *topologies, **settings)
        np.testing.assert_allclose(found, self.expected, atol=3e-4, rtol=0)

    def check_layouts(self, **settings):
        dense = not any("experts" in name for name in self.model.state_dict())
        for pair in LAYOUTS:
            self.check(*(replace(each, expert=1) if dense else each for each in pair), **settings)


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, tmp_path_factory):
    return Case.of(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_logits_equal_those_of_transformers_through_prefill_hand_off_and_decode(case, kernels):
    case.check(kernels=kernels)


def test_several_ranks_give_those_logits_too(case):
    case.check_layouts(kernels="cpu")


def test_transformers_saves_the_same_tensors_and_a_config_that_means_the_same(case, tmp_path):
    case.model.save_pretrained(tmp_path)
    ours, theirs = (
        {
            name: tensor.shape
            for name, tensor in read_index(folder).items()
            if not is_for_vision(name)
        }
        for folder in (case.folder, tmp_path)
    )
    assert ours == theirs
    case._replace(folder=tmp_path).check(kernels="cpu")


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_gives_the_logits_of_transformers(tmp_path, option):
    family, config = OPTIONS[option]
    Case.of(tmp_path, family, **config).check(kernels="cpu")


def test_ranks_add_each_bias_once_and_share_a_tied_head(tmp_path):
    options = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    Case.of(tmp_path, "llama", **options).check_layouts(kernels="reference")


def test_gpt_oss_in_mxfp4_gives_the_logits_of_transformers_own_dequantization(tmp_path):
    """Two ranks divide an expert's 96 columns inside a group of 32."""
    plain = tiny_model(tmp_path / "plain", "gpt_oss", small_vocabulary=True, intermediate_size=96)
    folder = as_gpt_oss(plain, tmp_path / "mxfp4")
    case = Case.loaded(folder, dequantized_gpt_oss(folder))
    case.check(Topology(tensor=2), kernels="cpu")
    case.check(Topology(tensor=2, expert=2), kernels="reference")


@pytest.mark.parametrize("family", ["minimax_m2", "gpt_oss"])
def test_a_family_s_own_kernels_give_the_same_bits_in_any_batch(tmp_path, family):
    runner = runner_for(tiny_model(tmp_path, family, small_vocabulary=True), kernels="cpu")
    sequences = [random_tokens(count, SMALL_VOCABULARY) for count in (700, 61, 1)]
    alone = np.concatenate([logits_at(runner, each, [len(each)]) for each in sequences])
    np.testing.assert_array_equal(logits_in_random_batches(runner, sequences, 0), alone)
    assert "torch" not in runner.model.ops.kernel_names().values()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_text_model_that_transformers_took_from_a_multimodal_one_loads(tmp_path, family):
    """It is what fine-tuning through AutoModelForCausalLM leaves."""
    whole, text = tiny_model(tmp_path / "whole", family, small_vocabulary=True), tmp_path / "text"
    (model := AutoModelForCausalLM.from_pretrained(whole)).save_pretrained(text)
    assert "model.language_model.norm.weight" in read_index(text)
    found = logits_at(runner_for(text), TOKENS, ENDS)
    np.testing.assert_allclose(found, transformers_logits(model, TOKENS, ENDS), atol=3e-4, rtol=0)


def test_llama4_experts_may_be_stored_one_by_one(tmp_path):
    case = Case.of(tmp_path / "fused", "llama4_maverick")
    folder = tiny_model(
        tmp_path / "apart", "llama4_maverick", small_vocabulary=True, for_llm_compressor=True
    )
    index = read_index(folder)
    assert "language_model.model.layers.1.feed_forward.experts.7.up_proj.weight" in index
    case._replace(folder=folder).check(*LAYOUTS[0], kernels="reference")


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize(
    ("family", "stored", "kv_dtype", "cached_as", "tolerance"),
    [
        ("llama", torch.float16, "auto", "float32", 3e-4),
        ("llama", torch.float32, "bfloat16", "bfloat16", 0.2),
        ("qwen2", torch.bfloat16, "auto", "bfloat16", 0.3),
        ("qwen3", torch.bfloat16, "float32", "float32", 0.3),
    ],
)
def test_sharded_checkpoints_that_transformers_saved_load_in_each_precision(
    tmp_path, kernels, family, stored, kv_dtype, cached_as, tolerance
):
    source = tiny_model(tmp_path / "source", family, small_vocabulary=True, rope_theta=500.0)
    folder = tmp_path / "saved"
    transformers_model(source).to(stored).save_pretrained(folder, max_shard_size="80KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    runner = runner_for(folder, kernels=kernels, kv_dtype=kv_dtype)
    assert runner.sizing.layout.dtype == cached_as
    expected = transformers_logits(transformers_model(folder), TOKENS, ENDS)
    np.testing.assert_allclose(logits_at(runner, TOKENS, ENDS), expected, atol=tolerance, rtol=0)


def test_fields_that_old_configs_leave_out_get_the_defaults_of_transformers(tmp_path):
    folder = tiny_model(tmp_path, small_vocabulary=True, num_key_value_heads=4)
    optional = ["head_dim", "num_key_value_heads", "rms_norm_eps", "tie_word_embeddings", "dtype"]
    edit_config(folder, without=optional)
    expected = transformers_logits(transformers_model(folder), TOKENS, ENDS)
    found = logits_at(runner_for(folder), TOKENS, ENDS)
    np.testing.assert_allclose(found, expected, atol=3e-4, rtol=0)


def test_one_wrong_block_of_context_changes_the_tiny_models_tokens(folder):
    """Otherwise the tests that compare tokens would miss a wrong hand-off."""
    runner, ends = runner_for(folder), list(range(115, 148))
    other = random_tokens(16, SMALL_VOCABULARY, seed=1) + TOKENS[16:]
    right, wrong = (logits_at(runner, tokens, ends).argmax(1) for tokens in (TOKENS, other))
    assert np.mean(right != wrong) > 0.25


def test_the_small_vocabulary_has_a_tokenizer_for_any_text_and_a_chat_template(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": "héllo 世界"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert len(tokenizer) == SMALL_VOCABULARY
    assert (
        tokenizer.decode(ids) == "<|im_start|>user\nhéllo 世界<|im_end|>\n<|im_start|>assistant\n"
    )
