"""What API keys share, and their rate limits."""

import contextlib

import aiohttp
import pytest

from disagg_router.http import access
from tests.router.scripted import ScriptedWorker
from tests.security.test_router import spec_with
from tests.support.polling import until
from tests.support.routers import listening, running_router

KEYS = """
alone
other
old group=team
new group=team
boss operator
few requestsPerMinute=2
short tokensPerMinute=60
"""


@pytest.fixture
async def api(tokenizer, tmp_path):
    (tmp_path / "keys").write_text(KEYS)
    spec, worker = spec_with(apiKeys={"path": str(tmp_path / "keys")}), ScriptedWorker()
    async with contextlib.AsyncExitStack() as stack:
        endpoint = await stack.enter_async_context(listening(worker))
        router = await stack.enter_async_context(running_router(spec, tokenizer, [endpoint]))
        http = await stack.enter_async_context(aiohttp.ClientSession(router.url))
        await until(lambda: router.dispatcher.health.is_serving)

        async def call(key, path="/v1/completions", **fields):
            body = {"prompt": [5], "max_tokens": 1} | fields if "v1" in path else None
            headers = {"Authorization": f"Bearer {key}"}
            reply = await http.request("POST" if body else "GET", path, json=body, headers=headers)
            reply.data = await reply.json()
            return reply

        call.worker, call.http = worker, http
        yield call


async def test_only_keys_of_one_group_share_a_cache(api):
    for key in ("alone", "other", "boss", "old", "new"):
        await api(key)
        await api(key, cache_salt="known to all")
    salts = [submit.cache_salt for submit in api.worker.submits]
    assert len(set(salts[:8])) == 8
    assert salts[6:8] == salts[8:]


async def test_a_key_sees_its_group_s_figures_and_an_operator_s_sees_all(api):
    ids = {key: (await api(key)).data["id"] for key in ("alone", "old", "new")}

    async def seen_by(key):
        return {each["id"] for each in (await api(key, "/status/requests")).data["requests"]}

    assert await seen_by("other") == set()
    assert await seen_by("alone") == {ids["alone"]}
    assert await seen_by("old") == {ids["old"], ids["new"]}
    assert await seen_by("boss") == set(ids.values())


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(access, "time", clock := Clock())
    return clock


async def test_a_limit_on_requests(api, clock):
    replies = [await api(key) for key in ("few", "few", "few", "other")]
    assert [reply.status for reply in replies] == [200, 200, 429, 200]
    assert replies[2].data["error"]["code"] == "rate_limit_exceeded"
    assert replies[2].headers["Retry-After"] == "30"
    clock.now = 30
    assert [(await api("few")).status for _ in range(2)] == [200, 429]


async def test_a_limit_on_tokens_counts_the_prompt_and_the_answer(api, clock):
    assert (await api("short", prompt=[5] * 50, max_tokens=20)).status == 200
    assert (await api("short")).headers["Retry-After"] == "11"
    clock.now = 11
    assert (await api("short")).status == 200


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
async def test_the_other_dialects_have_the_same_keys_tenants_and_limits(api, clock, path):
    anthropic = path == "/v1/messages"
    body = {"messages" if anthropic else "input": [{"role": "user", "content": "word " * 60}]}
    body["max_tokens" if anthropic else "max_output_tokens"] = 1
    counting = path + ("/count_tokens" if anthropic else "/input_tokens")

    async def status(key, route=path):
        return (await api.http.post(route, json=body, headers={"x-api-key": key})).status

    assert [await status(key, to) for key in ("", "wrong") for to in (path, counting)] == [401] * 4
    assert [await status("few", to) for to in (path, counting) * 2] == [200, 200, 429, 429]
    assert [await status("short") for _ in range(2)] == [200, 429]
    await api("other")
    await status("other")
    few, short, other, same = (submit.cache_salt for submit in api.worker.submits)
    assert (len({few, short, other}), same) == (3, other)


async def test_a_key_sees_only_its_own_failures(api):
    await api("alone", temperature=9)
    await api("wrong")

    async def seen_by(key):
        return [each["reason"] for each in (await api(key, "/status/requests")).data["failures"]]

    assert (await seen_by("alone"), await seen_by("other")) == (["bad_value"], [])
    assert await seen_by("boss") == ["invalid_api_key", "bad_value"]
