"""Web pages can neither drive a router nor read it, unless the spec allows them."""

import contextlib
from unittest import mock

import aiohttp
import pytest
from aiohttp.test_utils import make_mocked_request

from disagg_api.errors import RequestError
from disagg_api.spec_file import parse_spec
from disagg_router.http.browsers import BrowserGuard
from tests.router.scripted import ScriptedWorker
from tests.support.polling import until
from tests.support.routers import listening, running_router

PAGE = "https://page.example"
BODY = '{"prompt": [5], "max_tokens": 1}'


def spec_with(**router):
    return parse_spec({"model": {"name": "m"}, "prefill": {"replicas": 0}, "router": router})


@contextlib.asynccontextmanager
async def served(tokenizer, **router):
    async with (
        listening(worker := ScriptedWorker()) as endpoint,
        running_router(spec_with(**router), tokenizer, [endpoint]) as running,
        aiohttp.ClientSession(running.url) as http,
    ):
        await until(lambda: running.dispatcher.health.is_serving)
        yield http, worker, running


async def test_a_cross_site_post_does_not_run(tokenizer):
    async with served(tokenizer) as (http, worker, router):
        for origin in (PAGE, "null", "http://127.0.0.1:1"):
            reply = await http.post("/v1/completions", data=BODY, headers={"Origin": origin})
            assert reply.status == 403
            assert "router.allowedOrigins" in await reply.text()
            assert "Access-Control-Allow-Origin" not in reply.headers
        assert not worker.submits
        for headers in ({}, {"Origin": router.url}):
            assert (await http.post("/v1/completions", data=BODY, headers=headers)).status == 200


async def test_an_allowed_origin_gets_cors_headers(tokenizer):
    async with served(tokenizer, allowedOrigins=[PAGE]) as (http, _, _):
        asking = {"Origin": PAGE, "Access-Control-Request-Headers": "authorization"}
        preflight = await http.options("/v1/completions", headers=asking)
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
        replies = [preflight]
        for body in (BODY, BODY.replace("}", ', "stream": true}'), "bad"):
            replies.append(await http.post("/v1/completions", data=body, headers={"Origin": PAGE}))
        assert [reply.status for reply in replies] == [204, 200, 200, 400]
        assert {reply.headers["Access-Control-Allow-Origin"] for reply in replies} == {PAGE}


async def test_a_foreign_host_reads_nothing_on_either_port(tokenizer):
    allowed = ["localhost:80", "[::1]:80", "10.1.2.3", "chat", "chat.ns.svc", "LLM.mine.example"]
    foreign = [
        "page.example",
        "localhost.page.example:80",
        "127.0.0.1.page.example",
        "mine.example",
    ]
    async with served(tokenizer, allowedHosts=["*.mine.example"]) as (http, _, router):
        for url in ("/status", f"{router.plain_url}/status"):
            statuses = [
                (await http.get(url, headers={"Host": h})).status for h in allowed + foreign
            ]
            assert statuses == [200] * len(allowed) + [403] * len(foreign)


@pytest.mark.parametrize(
    ("address", "agent", "on_cluster", "passes"),
    [
        ("127.0.0.1", "curl/8", True, False),
        ("10.0.0.1", "Mozilla/5.0", False, False),
        ("10.0.0.1", "curl/8", False, True),
        ("10.0.0.1", "Mozilla/5.0", True, True),
    ],
)
async def test_with_no_list_programs_elsewhere_may_use_any_name(address, agent, on_cluster, passes):
    transport = mock.Mock(get_extra_info=lambda name, *_: {"sockname": (address, 80)}.get(name))
    headers = {"Host": "llm.example", "User-Agent": agent}
    request = make_mocked_request("GET", "/status", headers, transport=transport)
    handler = mock.AsyncMock()
    with contextlib.suppress(RequestError):
        await BrowserGuard(spec_with(), on_cluster=on_cluster).check(request, handler)
    assert handler.called == passes
