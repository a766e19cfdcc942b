"""Real workers fetch each other's KV, and move answers with it. Logprobs show any rounding."""

import asyncio
import json
import os
import random
import signal

import pytest

from tests.support.deployment import DIRECT, deploy
from tests.support.models import SMALL_VOCABULARY, tiny_model
from tests.support.traffic import arguments, client, metric, total, wait_until_no_block_is_held
from tests.support.trouble import busy, until

DRAIN = {"engine.drainTimeout": "200ms"}


def ids(count, seed):
    return random.Random(seed).choices(range(3, SMALL_VOCABULARY), k=count)


def scored(model, prompt, max_tokens, salt="one"):
    request = arguments(model, prompt, max_tokens, logprobs=0)
    request["extra_body"]["cache_salt"] = salt
    return request


async def read(api, request, answer):
    async for chunk in await api.completions.create(**request, stream=True):
        (choice,) = chunk.choices
        answer += zip(choice.token_ids, choice.logprobs.token_logprobs, strict=True)
    return answer


async def ask(fleet, request):
    async with client(fleet) as api:
        return await read(api, request, [])


async def drained_in_mid_answer(fleet, faults, request):
    """Returns the answer, and how many tokens the successor fetched and the prefill workers ran."""
    answer = []
    async with client(fleet) as api:
        with faults.order("hold", 40):
            reading = asyncio.create_task(read(api, request, answer))
            await until(fleet, lambda: len(answer) >= 40 and busy(fleet, "decode"))
            victim = busy(fleet, "decode")
            (heir,) = (each for each in fleet.workers("decode") if each["id"] != victim["id"])

            def fetched():
                return metric(heir["probes"], "disagg_worker_fetched_tokens_total")

            before, prefilled = fetched(), total(fleet, "prefill", "computed_tokens")
            os.kill(victim["pid"], signal.SIGTERM)
            # The victim's step is held too, so a fetch that waited for it would never end.
            await until(fleet, lambda: fetched() > before)
        await reading
    return answer, fetched() - before, total(fleet, "prefill", "computed_tokens") - prefilled


@pytest.fixture(scope="module")
def fleet(model, faults):
    settings = DRAIN | {"prefill.engine.kvCache.blockSize": 32}
    with deploy(model, decode=2, settings=settings, env=faults.env) as deployment:
        yield deployment


async def test_a_next_turn_computes_no_earlier_answer_again_under_the_same_salt(
    fleet, plain, model
):
    first = ids(70, seed=1)
    answer = await ask(fleet, scored(model, first, 91))
    second = [*first, *(token for token, _ in answer), *ids(40, seed=2)]
    expected = await ask(plain, scored(model, second, 8))
    for salt, cached in (("one", 160), ("another", 0)):
        before = total(fleet, None, "computed_tokens")
        assert await ask(fleet, scored(model, second, 8, salt)) == expected
        assert total(fleet, None, "computed_tokens") - before == len(second) + 7 - cached
    third = scored(model, [*second[:160], 5, 6], 1)
    async with client(fleet) as api:
        reply = await api.completions.create(**third)
    assert reply.usage.prompt_tokens_details.cached_tokens == 160
    assert total(fleet, None, "fetched_tokens") == total(fleet, None, "lent_tokens") >= 96
    wait_until_no_block_is_held(fleet)


def last_path(fleet):
    with DIRECT.open(f"{fleet.url}/status/requests", timeout=30) as response:
        last = max(json.load(response)["requests"], key=lambda each: each["arrived_at"])
    return [leg["way"] for leg in last["path"]]


async def test_a_lone_prefill_worker_fetches_an_earlier_answer_from_decode(plain, model):
    first = ids(70, seed=5)
    with deploy(model) as fleet:
        answer = await ask(fleet, scored(model, first, 91))
        second = scored(model, [*first, *(token for token, _ in answer), *ids(40, seed=6)], 8)
        before = total(fleet, "prefill", "computed_tokens")
        assert await ask(fleet, second) == await ask(plain, second)
        # It had the first prompt's four whole blocks, and the last token is decode's.
        assert total(fleet, "prefill", "fetched_tokens") == 160 - 64
        assert total(fleet, "prefill", "computed_tokens") - before == 40
        await until(fleet, lambda: last_path(fleet) == ["fetch", "handoff"])
        wait_until_no_block_is_held(fleet)


async def test_a_draining_worker_s_answer_moves_with_its_kv(fleet, plain, model, faults):
    request = scored(model, ids(200, seed=3), 80)
    answer, fetched, prefilled = await drained_in_mid_answer(fleet, faults, request)
    assert answer == await ask(plain, request)
    assert (fetched, prefilled) == (240, 0)
    assert metric(fleet.url, "disagg_moves_total") == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_5", {}), ("mistral", {}), ("llama", {"decode.parallel.tensor": 2})],
    ids=["recurrent", "windows", "unequal-ranks"],
)
async def test_other_caches_move_too(tmp_path, faults, family, settings):
    model = tiny_model(tmp_path, family, small_vocabulary=True, dtype="bfloat16")
    prompt = ids(100, seed=4)
    with deploy(model, decode=2, settings=DRAIN | settings, env=faults.env) as fleet:
        expected = await ask(fleet, scored(model, prompt, 80, "undisturbed"))
        turn = [*prompt, *(token for token, _ in expected), 5, 6]
        await ask(fleet, scored(model, turn, 1, "undisturbed"))
        # Roles that round differently keep their KV apart.
        assert (total(fleet, "prefill", "fetched_tokens") > 0) == (not settings)
        moved = await drained_in_mid_answer(fleet, faults, scored(model, prompt, 80))
    assert moved == (expected, 128, 0)


@pytest.mark.long
async def test_an_answer_that_outgrows_its_pool_moves_to_a_worker_with_room(plain, model, faults):
    # The second has the longest context, so the third joins the first. Then the second ends.
    sizes = [(20, 200), (150, 4), (20, 200)]
    requests = [scored(model, ids(prompt, n), new) for n, (prompt, new) in enumerate(sizes)]
    settings = {"engine.maxSeqLen": 256, "engine.kvCache.maxTokens": 256}
    with deploy(model, prefill=0, decode=2, settings=settings, env=faults.env) as fleet:
        asking = []
        with faults.order("hold", 1):
            for request in requests:
                asking.append(asyncio.create_task(ask(fleet, request)))
                await until(
                    fleet, lambda: sum(w["requests"] for w in fleet.workers()) == len(asking)
                )
        answers = await asyncio.gather(*asking)
        assert metric(fleet.url, "disagg_moves_total") == 1
        needed = sum(prompt + new - 1 for prompt, new in sizes)
        assert total(fleet, None, "computed_tokens") - needed <= 3 * 16
        wait_until_no_block_is_held(fleet)
    assert answers == [await ask(plain, request) for request in requests]
