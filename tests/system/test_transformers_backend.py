"""Models with no family of ours give transformers' greedy tokens through `disagg serve`."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.deployment import deploy
from tests.support.models import OTHER_REAL_MODEL, other_real_model
from tests.support.traffic import all_at_once, arguments, client, total
from tests.support.transformers_models import greedy_tokens, tiny_transformers_model

TEXT = "The lighthouse keeper climbed the stairs each night, and wrote down the ships he saw. "
TOKENS = 12


async def assert_served_like_transformers(name, folder, reference, settings):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [TEXT * 2 + "One morning", "In winter, " + TEXT, TEXT * 2 + "Nobody knew that"]
    prompts = [tokenizer(text)["input_ids"] for text in texts]
    expected = [greedy_tokens(reference, prompt, TOKENS) for prompt in prompts]
    *together, later = (arguments(name, text, TOKENS) for text in texts)
    small = {"engine.maxBatchTokens": 24, "engine.maxBatchSize": 4, "engine.threads": 1}
    with deploy(name, settings=small | settings) as split:
        assert await all_at_once(split, together) == expected[:2]
        assert total(split, "decode", "handoffs") == 2
        async with client(split) as api:
            reply = await api.completions.create(**later)
        assert reply.choices[0].token_ids == expected[2]
        assert reply.usage.prompt_tokens_details.cached_tokens >= 32
        assert "slower path" in split.log
    return reply.choices[0].text, tokenizer.decode(expected[2])


async def test_the_real_distilgpt2():
    folder = other_real_model()
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    text, expected = await assert_served_like_transformers(OTHER_REAL_MODEL, folder, reference, {})
    assert text == expected


@pytest.mark.long
@pytest.mark.parametrize(
    ("model_type", "changes", "settings"),
    [
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"] * 2}, {}),
        ("phi3", {"sliding_window": None}, {}),
        ("olmo", {}, {"engine.speculation.method": "ngram"}),
    ],
)
async def test_tiny_models(tmp_path, model_type, changes, settings):
    reference = tiny_transformers_model(tmp_path, model_type, tie_word_embeddings=False, **changes)
    await assert_served_like_transformers(tmp_path, tmp_path, reference, settings)
