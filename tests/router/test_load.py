"""The figures that the autoscaler reads."""

import openai
import pytest

from disagg_api.load import LOAD_PATH, parse_load
from tests.router.test_http import complete, open_raw
from tests.support.polling import until


async def load_of(router):
    async with router.http.get(LOAD_PATH) as response:
        return parse_load(await response.read())


async def test_prompts_that_stay_with_decode_are_counted_apart(start_router, worker):
    router = await start_router(worker, localPrefillTokens=10)
    for length in (12, 13):  # The worker has two of their tokens cached.
        await complete(router, list(range(10, 10 + length)))
    traffic = (await load_of(router)).traffic
    assert (traffic.local_tokens, traffic.prompt_tokens) == (10, 11)


async def test_served_waiting_refused_and_abandoned_choices_are_each_counted_once(
    start_router, start_worker, cleanup
):
    worker = await start_worker(max_batch_size=1)
    router = await start_router(worker, maxQueue=1)
    usage = (await complete(router, list(range(10, 30)), n=2)).usage
    uncached = 20 - usage.prompt_tokens_details.cached_tokens
    worker.hold_after = 0
    connection = await open_raw(router, cleanup, '{"prompt": "Hi", "n": 2}')
    await until(lambda: router.dispatcher.waiting)
    with pytest.raises(openai.RateLimitError):
        await complete(router)

    load = await load_of(router)
    traffic = load.traffic
    assert (sum(traffic.first_tokens.values()), load.waiting, traffic.turned_away) == (2, 2, 1)
    assert (traffic.prompt_tokens, traffic.prompt_tokens_squared) == (uncached, uncached**2)
    assert [(w.id, w.max_batch_size, w.kv_total) for w in load.workers] == [
        (worker.info.incarnation, 1, 64)
    ]

    connection.close()
    await until(lambda: not router.dispatcher.running)
    later = await load_of(router)
    assert (later.id, later.waiting, later.traffic.turned_away) == (load.id, 0, 3)
