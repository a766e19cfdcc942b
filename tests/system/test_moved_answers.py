"""With unequal ranks the roles round differently, and a moved answer still keeps its tokens."""

import asyncio
import os
import signal
from functools import partial

from tests.support.deployment import deploy
from tests.support.models import tiny_model
from tests.support.traffic import arguments, client, metric
from tests.support.trouble import held_streams, until


async def test_from_one_prefill_rank_to_two_decode_ranks(tmp_path, faults):
    model = tiny_model(tmp_path, small_vocabulary=True, dtype="bfloat16")
    scored = {"max_tokens": 60, "logprobs": 0}
    requests = [arguments(model, f"{index} is the prompt", **scored) for index in range(4)]
    answers = [[] for _ in requests]

    async def read(api, request, answer):
        """Logprobs show the rounding long before a token would."""
        async for chunk in await api.completions.create(**request, stream=True):
            answer += chunk.choices[0].logprobs.token_logprobs

    settings = {"decode.parallel.tensor": 2, "engine.kvCache.prefixReuse": False}
    with deploy(model, settings=settings, env=faults.env) as fleet:
        async with client(fleet) as api:
            await asyncio.gather(*map(partial(read, api), requests, answers))
            expected, answers = answers, [[] for _ in requests]
            streams = map(partial(read, api), requests, answers)
            async with held_streams(fleet, faults, 30, streams) as moving:
                await until(fleet, lambda: min(map(len, answers)) >= 20)
                os.kill(fleet.workers("decode")[0]["pid"], signal.SIGKILL)
            await moving
        assert metric(fleet.url, "disagg_migrations_total") > 0
    assert answers == expected
