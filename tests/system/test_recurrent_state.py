"""Recurrent state through real processes: a hand-off, a killed worker, and a second turn."""

import asyncio
import os
import signal
from functools import partial

from tests.support.deployment import deploy
from tests.support.models import tiny_model
from tests.support.traffic import arguments, client, metric, total
from tests.support.trouble import held_streams, until


async def test_answers_survive_a_kill_and_the_next_turn_reuses_the_first(tmp_path, faults):
    model = tiny_model(tmp_path, "qwen3_5", small_vocabulary=True, dtype="bfloat16")
    prompts = [f"{index} is a prompt that fills more than two blocks" for index in range(3)]
    requests = [arguments(model, prompt, max_tokens=60, logprobs=0) for prompt in prompts]
    answers = [[] for _ in requests]

    async def read(api, request, answer):
        async for chunk in await api.completions.create(**request, stream=True):
            answer += chunk.choices[0].logprobs.token_logprobs

    with deploy(model, env=faults.env) as fleet:
        async with client(fleet) as api:
            await asyncio.gather(*map(partial(read, api), requests, answers))
            assert total(fleet, "decode", "handoffs") == len(requests)
            expected, answers = answers, [[] for _ in requests]
            streams = map(partial(read, api), requests, answers)
            async with held_streams(fleet, faults, 30, streams) as moving:
                await until(fleet, lambda: min(map(len, answers)) >= 20)
                os.kill(fleet.workers("decode")[0]["pid"], signal.SIGKILL)
            await moving
            turn = arguments(model, f"{prompts[0]}, and then goes on", max_tokens=1)
            reply = await api.completions.create(**turn)
        assert metric(fleet.url, "disagg_migrations_total") > 0
    assert answers == expected
    assert reply.usage.prompt_tokens_details.cached_tokens == len(prompts[0]) // 16 * 16
