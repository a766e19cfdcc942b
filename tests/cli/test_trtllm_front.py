"""A server's port and an orchestrator's claims on it, with no worker behind them."""

import itertools
from contextlib import AsyncExitStack, aclosing
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from disagg_api.errors import ConfigError
from disagg_api.spec import ROLES
from disagg_api.spec_file import parse_spec
from disagg_cli.launcher import supervisor
from disagg_cli.trtllm.serving import orchestrator, processes
from disagg_cli.trtllm.serving.front import Front
from disagg_cli.trtllm.serving.orchestrator import Servers

TOKEN = "shared"


@pytest.fixture
async def start(monkeypatch):
    numbers = itertools.count(1)

    def post(role, host, tools, after):
        return SimpleNamespace(role=role, host=host, address=f"worker:{next(numbers)}")

    monkeypatch.setattr(processes, "RoleWorker", post)
    monkeypatch.setattr(orchestrator, "CLAIM_PERIOD_S", 0.01)
    async with AsyncExitStack() as stack:

        async def start(*settings):
            specs = dict.fromkeys(ROLES, parse_spec({"model": {"name": "a/b"}}, settings))
            own, app = processes.ServerProcesses(None, None), web.Application()
            app.add_routes(Front(own, specs, TOKEN, None, None).routes())
            http = await stack.enter_async_context(TestClient(TestServer(app)))
            return SimpleNamespace(http=http, processes=own, url=f"127.0.0.1:{http.port}")

        yield start


async def test_a_role_is_for_life_and_only_the_token_s_holders_give_one(start):
    server = await start()
    await Servers({"prefill": [server.url]}, TOKEN).wait_for_all(60)
    for secret, words in ((TOKEN, "gave it the other role"), ("guess", "has another token")):
        with pytest.raises(ConfigError, match=words):
            await Servers({"decode": [server.url]}, secret).wait_for_all(60)
    reply = await server.http.post("/v1/completions")
    assert (reply.status, "this is a context server" in await reply.text()) == (400, True)


async def test_a_server_that_has_started_again_is_claimed_and_found(start):
    server = await start()
    servers = Servers({"decode": [server.url]}, TOKEN)
    await servers.wait_for_all(60)
    async with aclosing(servers.watch()) as changes:
        assert [each.address for each in await anext(changes)] == ["worker:1"]
        server.processes.__init__(None, None)
        assert [each.address for each in await anext(changes)] == ["worker:2"]
    assert server.processes.role == "decode"


async def test_a_server_is_no_way_around_its_orchestrator_s_keys(start):
    server = await start()
    assert (await server.http.get("/v1/models")).status == 200
    servers = Servers({"decode": [server.url]}, TOKEN)
    servers.keyed = True
    await servers.wait_for_all(60)
    assert (await server.http.post("/v1/completions")).status == 401


async def test_without_one_of_its_keys_a_server_tells_nothing_and_loads_nothing(start, tmp_path):
    (tmp_path / "keys").write_text("right")
    server = await start(f"security.apiKeys.path={tmp_path}/keys")
    assert (await server.http.get("/v1/models")).status == 401
    assert (await server.http.post("/v1/completions")).status == 401
    assert server.processes.worker is None
    reply = await server.http.get("/v1/models", headers={"Authorization": "Bearer right"})
    assert (await reply.json())["data"][0]["id"] == "a/b"


def test_a_server_with_no_transceiver_is_a_whole_deployment(disagg, model, tmp_path, monkeypatch):
    layouts = []

    async def supervise(layout):
        layouts.append(layout)

    monkeypatch.setattr(supervisor, "_supervise", supervise)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ran = disagg("trtllm-serve", model, "--port=0", "--report_addr", tmp_path / "address")
    assert ran.exit_code == 0, ran.output
    (layout,) = layouts
    assert [worker.name for worker in layout.workers.values()] == ["decode-0"]
    port = layout.router.url.rpartition(":")[2]
    assert (tmp_path / "address").read_text() == f"localhost:{port}\n"
