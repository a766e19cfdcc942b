"""Each family, option and kind of rope against transformers, on tiny random models."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.model.harness import (
    BACK_ENDS,
    edit_config,
    logits_at,
    random_tokens,
    runner_for,
    transformers_logits,
    transformers_model,
)
from tests.support.models import SMALL_VOCABULARY, tiny_model

TOKENS = random_tokens(150, SMALL_VOCABULARY)
# Prefill chunks that end inside and on the edges of blocks, and then decode steps.
ENDS = [1, 16, 21, 64, 143, *range(144, 151)]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
CASES = {
    "llama": ("llama", {}),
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
    "old llama3": ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3}),
    "new llama3": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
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
    "qwen3": ("qwen3", {}),
    "qwen3 bias and yarn": ("qwen3", {"attention_bias": True, "rope_scaling": YARN}),
}


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize("case", CASES)
def test_float32_logits_equal_those_of_transformers(tmp_path, case, kernels):
    family, config = CASES[case]
    folder = tiny_model(tmp_path, family, small_vocabulary=True, **config)
    runner = runner_for(folder, kernels=kernels)
    assert runner.kernels_name.startswith(kernels)
    expected = transformers_logits(transformers_model(folder), TOKENS, ENDS)
    np.testing.assert_allclose(logits_at(runner, TOKENS, ENDS), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize(
    ("family", "stored", "kv_dtype", "element_bytes", "tolerance"),
    [
        ("llama", torch.float16, "auto", 4, 3e-4),
        ("llama", torch.float32, "bfloat16", 2, 0.2),
        ("qwen2", torch.bfloat16, "auto", 2, 0.3),
        ("qwen3", torch.bfloat16, "float32", 4, 0.3),
    ],
)
def test_sharded_checkpoints_that_transformers_saved_load_in_each_precision(
    tmp_path, kernels, family, stored, kv_dtype, element_bytes, tolerance
):
    source = tiny_model(tmp_path / "source", family, small_vocabulary=True, rope_theta=500.0)
    folder = tmp_path / "saved"
    transformers_model(source).to(stored).save_pretrained(folder, max_shard_size="80KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    runner = runner_for(folder, kernels=kernels, kv_dtype=kv_dtype)
    assert runner.layout.element_bytes == element_bytes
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
    runner, ends = runner_for(folder), list(range(118, 151))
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
