"""DeepSeek-V4 in its published format, through real workers."""

import random

from tests.model.harness import transformers_logits, transformers_model
from tests.support.deepseek_v4 import CONFIG, tiny_v4
from tests.support.deployment import deploy
from tests.support.quantize import plain_twin, quantize
from tests.support.traffic import all_at_once, arguments, client, total, wait_until_no_block_is_held

SETTINGS = {
    "engine.maxBatchTokens": 100,
    "engine.maxBatchSize": 8,
    "engine.speculation.method": "mtp",
    "engine.speculation.draftTokens": 3,
}


async def test_split_and_drafting_it_gives_the_greedy_tokens_of_transformers(tmp_path):
    model = quantize(tiny_v4(tmp_path / "plain", mtp=True), tmp_path / "v4", "v4")
    shared = random.Random(0).choices(range(CONFIG["vocab_size"]), k=380)
    prompts = [shared[:length] for length in (2, 120, 129, 257, 380)]
    requests = [arguments(model, prompt, max_tokens=14) for prompt in prompts]
    with deploy(model, settings=SETTINGS, wait=False) as deployment:
        reference = transformers_model(plain_twin(model, tmp_path / "twin"))
        deployment.wait_until_ready()
        cold, cached = [await all_at_once(deployment, requests) for _ in range(2)]
        assert total(deployment, "decode", "handoffs") >= 4
        assert total(deployment, "decode", "reused_tokens") > 0
        async with client(deployment) as api:
            messages = [{"role": "user", "content": "Hi"}]
            chat = await api.chat.completions.create(
                model=str(model), messages=messages, max_tokens=2
            )
        assert chat.usage.prompt_tokens == 6
        wait_until_no_block_is_held(deployment)
    assert cached == cold
    for prompt, answer in zip(prompts, cold, strict=True):
        ends = range(len(prompt), len(prompt) + 14)
        assert answer == transformers_logits(reference, prompt + answer, ends).argmax(1).tolist()
