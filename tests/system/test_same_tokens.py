"""Whatever path a request takes, it gets the tokens of a plain run."""

import asyncio
import contextlib
import random

import pytest

from tests.support.deployment import deploy
from tests.support.traffic import (
    all_at_once,
    arguments,
    client,
    one_by_one,
    tokens,
    total,
    wait_until_no_block_is_held,
)


@pytest.fixture(scope="module")
def split(model):
    settings = {"engine.maxBatchTokens": 24, "engine.chunking": "equalShare"}
    with deploy(model, settings=settings | {"engine.kvCache.maxTokens": 2048}) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def all_expected(plain, workload, expected):
    return expected + asyncio.run(one_by_one(plain, workload[len(expected) :]))


async def test_in_a_batch_of_32(plain, workload, expected):
    steps = total(plain, "decode", "steps")
    assert await all_at_once(plain, workload[:32]) == expected[:32]
    assert total(plain, "decode", "steps") - steps < sum(map(len, expected[:32]))


async def test_split_and_chunked_both_cold_and_cached(split, workload, expected):
    assert await all_at_once(split, workload[:32]) == expected[:32]
    reused = total(split, "decode", "reused_tokens")
    assert await all_at_once(split, workload[:32]) == expected[:32]
    assert total(split, "decode", "reused_tokens") > reused
    assert total(split, "decode", "handoffs") > 32


async def test_incident_a_500_requests_one_at_a_time_with_block_reuse_and_chunks(
    split, workload, all_expected
):
    workers = [worker["id"] for worker in split.workers()]
    failures = total(split, "decode", "handoff_failures")
    assert await one_by_one(split, workload) == all_expected
    assert total(split, "decode", "handoff_failures") == failures
    assert [worker["id"] for worker in split.workers()] == workers


async def test_500_requests_of_which_a_third_are_cancelled_leave_no_block_held(
    split, workload, all_expected
):
    rng, places = random.Random(2), asyncio.Semaphore(32)
    workers = [worker["id"] for worker in split.workers()]

    async def give_up(api, request, after_s):
        """Too long to finish, so it is cut off while queued, in its hand-off or in its stream."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(after_s):
                reply = await api.completions.create(**request | {"max_tokens": 1500})
                async for _ in reply if request["stream"] else ():
                    pass

    async def send(api, index):
        async with places:
            if index % 3 == 0:
                request = workload[index] | {"stream": rng.random() < 0.5}
                await give_up(api, request, after_s=rng.uniform(0.05, 0.5) ** 2)
            else:
                assert await tokens(api, workload[index]) == all_expected[index]

    async with client(split) as api:
        await asyncio.gather(*(send(api, index) for index in range(500)))
    wait_until_no_block_is_held(split)
    assert [worker["id"] for worker in split.workers()] == workers


async def test_preempted_in_a_tiny_pool_over_tcp_with_unequal_blocks(model, workload, expected):
    settings = {
        "engine.transport": "tcp",
        "engine.kvCache.maxTokens": 256,
        "prefill.engine.kvCache.blockSize": 32,
        "decode.engine.kvCache.blockSize": 8,
    }
    with deploy(model, settings=settings) as tight:
        assert await all_at_once(tight, workload[:96]) == expected[:96]
        assert total(tight, "decode", "preemptions") > 0
        assert total(tight, "decode", "handoff_failures") == 0
        assert {worker["transport"] for worker in tight.workers()} == {"tcp"}
        wait_until_no_block_is_held(tight)


async def test_stop_tokens_end_an_answer_at_the_same_place_with_overlap(split, workload, expected):
    requests, answers = [], []
    for request, answer in zip(workload[:64], expected, strict=False):
        stop = answer[len(answer) // 2]
        body = request["extra_body"] | {"stop_token_ids": [stop]}
        requests.append(request | {"extra_body": body})
        answers.append(answer[: answer.index(stop) + 1])
    assert await all_at_once(split, requests) == answers
    wait_until_no_block_is_held(split)


async def test_no_token_is_special_a_stop_string_or_a_limit_can_end_an_answer_at_its_first(
    split, model
):
    async with client(split) as api:
        # The shortest prompt, which needs no hand-off, and longer ones that do.
        for prompt in ("a", "ab", "a longer prompt that fills a block"):
            seen = []
            for seed in range(8):
                first = (await api.completions.create(**arguments(model, prompt, 1, seed))).choices[
                    0
                ]
                assert (len(first.token_ids), first.finish_reason) == (1, "length")
                if first.text.isascii() and first.text:
                    request = arguments(model, prompt, 9, seed, stop=first.text)
                    (cut,) = (await api.completions.create(**request)).choices
                    seen.append((cut.text, cut.finish_reason, cut.token_ids == first.token_ids))
            assert set(seen) == {("", "stop", True)}


@pytest.mark.long
async def test_incident_d_two_prefill_workers_hand_off_without_overlap_too(
    model, workload, expected
):
    with deploy(model, prefill=2, settings={"engine.overlap": False}) as example:
        assert await all_at_once(example, workload[:32]) == expected[:32]
        example.wait_for(lambda: all(worker["handoffs"] for worker in example.workers()))


async def test_full_pools_on_both_sides_do_not_wait_for_each_other(model, workload, expected):
    settings = {"engine.admission": "reserve", "engine.kvCache.maxTokens": 256}
    with deploy(model, decode=2, settings=settings) as tight:
        assert await all_at_once(tight, workload[:96]) == expected[:96]
        assert total(tight, "decode", "preemptions") == 0
        wait_until_no_block_is_held(tight)
