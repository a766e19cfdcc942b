"""Groups of real processes, of unequal layouts, give the tokens of a single rank in float32."""

import asyncio
import functools
import random

import pytest

from tests.support.deployment import deploy
from tests.support.models import SMALL_VOCABULARY, tiny_model
from tests.support.traffic import (
    all_at_once,
    arguments,
    one_by_one,
    total,
    wait_until_no_block_is_held,
)

SETTINGS = {"engine.device": "cpu", "engine.maxSeqLen": 256, "engine.transport": "tcp"}
LAYOUTS = {
    "tp1-to-tp2": ("llama", {}, {"tensor": 2}, {"engine.transport": "ucx"}),
    "tp2-ep2-to-tp1": ("qwen3_moe", {"tensor": 2, "expert": 2}, {}, {}),
    "tp4-ep2-to-tp2": ("llama4_maverick", {"tensor": 4, "expert": 2}, {"tensor": 2}, {}),
    "tp4-to-tp4": ("llama", {"tensor": 4}, {"tensor": 4, "shardedEmbedding": False}, {}),
    "tp4-to-adp4-ep4": (
        "deepseek_v3",
        {"tensor": 4},
        {"tensor": 4, "expert": 4, "attentionData": True},
        {},
    ),
    "adp2-pp2-to-pp2-of-other-blocks": (
        "qwen3_moe",
        {"tensor": 2, "pipeline": 2, "attentionData": True},
        {"pipeline": 2},
        {"decode.engine.kvCache.blockSize": 32},
    ),
}


def requests_for(model):
    """Prompts of several chunks and windows. The last two find a part of theirs in the cache."""
    rng = random.Random(2)
    prompts = [[rng.randrange(3, SMALL_VOCABULARY) for _ in range(n)] for n in (130, 2, 17, 49, 75)]
    prompts += [prompts[0][:100] + prompts[2], prompts[0] + prompts[1]]
    return [arguments(model, p, 20, seed=i if i % 2 else None) for i, p in enumerate(prompts)]


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory):
    @functools.cache
    def answer(family):
        model = tiny_model(tmp_path_factory.mktemp(family), family, small_vocabulary=True)
        with deploy(model, prefill=0, settings=SETTINGS) as single:
            answers = asyncio.run(one_by_one(single, requests_for(model)))
        assert len({tuple(each) for each in answers}) == len(answers)
        return model, answers

    return answer


@pytest.mark.parametrize(("family", "prefill", "decode", "more"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_hand_off_between_groups_gives_the_tokens_of_one_rank(
    on_one_rank, family, prefill, decode, more
):
    model, expected = on_one_rank(family)
    layouts = {"prefill.parallel": prefill, "decode.parallel": decode}
    settings = SETTINGS | layouts | {"engine.maxBatchTokens": 48} | more
    first, *rest = requests_for(model)
    with deploy(model, settings=settings) as fleet:
        # Alone, it leaves all ranks but one idle under attention data parallelism.
        answers = asyncio.run(one_by_one(fleet, [first])) + asyncio.run(all_at_once(fleet, rest))
        assert answers == expected
        assert total(fleet, "decode", "handoffs") == len(expected)
        assert total(fleet, "decode", "handoff_failures") == 0
        assert total(fleet, "decode", "computed_tokens") == sum(map(len, expected))
        wait_until_no_block_is_held(fleet)
        ranks = {worker["role"]: len(set(worker["rank_pids"])) for worker in fleet.workers()}
    for role, layout in (("prefill", prefill), ("decode", decode)):
        assert ranks[role] == layout.get("tensor", 1) * layout.get("pipeline", 1)
