"""The router's view of its workers, against a scripted API server on loopback."""

import asyncio
import json
from contextlib import aclosing
from datetime import timedelta

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from kubernetes_asyncio.config import incluster_config

from disagg_api import kubernetes_client
from disagg_api.errors import ConfigError
from disagg_api.kubernetes import ROLE_LABEL, WORKER_INDEX_LABEL
from disagg_router import pod_discovery
from disagg_router.discovery import Endpoint
from disagg_router.pod_discovery import PodDiscovery, endpoint_of


def pod(name, address, role="decode", index="0", **status):
    labels = {ROLE_LABEL: role, WORKER_INDEX_LABEL: index}
    return {"metadata": {"name": name, "labels": labels}, "status": {"podIP": address, **status}}


class ApiServer:
    """Lists one pod to a page. A watch sends what is put in `events`, and ends at None."""

    def __init__(self):
        self.pods = []
        self.events = asyncio.Queue()
        self.token = "first"
        self.is_down = False
        self.refused = asyncio.Event()

    async def handle(self, request):
        assert request.query["labelSelector"] == "app=chat"
        if self.is_down or request.headers["Authorization"] != f"Bearer {self.token}":
            self.refused.set()
            return web.Response(status=503, text="not JSON")
        if "watch" not in request.query:
            start = int(request.query.get("continue", 0))
            more = str(start + 1) if start + 1 < len(self.pods) else ""
            metadata = {"resourceVersion": "7", "continue": more}
            return web.json_response({"metadata": metadata, "items": self.pods[start : start + 1]})
        assert request.query["resourceVersion"] == "7"
        response = web.StreamResponse()
        await response.prepare(request)
        while event := await self.events.get():
            await response.write(
                json.dumps({"type": event[0], "object": event[1]}).encode() + b"\n"
            )
        return response


@pytest.fixture
async def api(tmp_path, monkeypatch):
    api, app = ApiServer(), web.Application()
    app.router.add_get("/api/v1/namespaces/team/pods", api.handle)
    monkeypatch.setattr(pod_discovery, "RETRY_S", 0.01)
    async with Server(app, host="127.0.0.1") as server:
        api.url = f"http://127.0.0.1:{server.port}"
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": api.url}}],
            "users": [{"name": "u", "user": {"token": api.token}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        yield api


@pytest.fixture
async def changes(api):
    async with aclosing(PodDiscovery("team", "app=chat").watch()) as changes:
        yield changes


async def addresses(changes):
    return {each.address for each in await asyncio.wait_for(anext(changes), 60)}


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (pod("a", "10.0.0.1", "prefill"), Endpoint("prefill", "10.0.0.1:9000")),
        (pod("a", "fd00::1"), Endpoint("decode", "[fd00::1]:9000")),
        (pod("a", None), None),
        (pod("a", "10.0.0.1", index="1"), None),
        (pod("a", "10.0.0.1", role="router"), None),
        (pod("a", "10.0.0.1", phase="Failed"), None),
    ],
)
def test_a_worker_is_a_living_leader_with_an_address(item, expected):
    assert endpoint_of(item) == expected


async def test_the_set_follows_the_pods_and_is_not_repeated(api, changes):
    api.pods = [pod("a", "10.0.0.1"), pod("b", "10.0.0.2")]
    assert await addresses(changes) == {"10.0.0.1:9000", "10.0.0.2:9000"}
    api.events.put_nowait(("ADDED", pod("c", None)))
    api.events.put_nowait(("DELETED", pod("a", "10.0.0.1")))
    assert await addresses(changes) == {"10.0.0.2:9000"}
    api.events.put_nowait(("MODIFIED", pod("c", "10.0.0.3")))
    assert await addresses(changes) == {"10.0.0.2:9000", "10.0.0.3:9000"}


@pytest.mark.parametrize("end", [None, ("ERROR", {"code": 410, "message": "too old"})])
async def test_the_last_set_stands_while_the_api_server_is_away(api, changes, end):
    api.pods = [pod("a", "10.0.0.1")]
    api.events.put_nowait(("ADDED", pod("b", "10.0.0.2")))
    await addresses(changes)
    await addresses(changes)
    api.is_down = True
    api.events.put_nowait(end)
    upcoming = asyncio.create_task(addresses(changes))
    await api.refused.wait()
    api.pods, api.is_down = [pod("c", "10.0.0.3")], False
    assert await upcoming == {"10.0.0.3:9000"}


async def test_a_stalled_watch_is_given_up_for_a_new_list(api, changes, monkeypatch):
    monkeypatch.setattr(pod_discovery, "RELIST_S", 0)
    monkeypatch.setattr(kubernetes_client, "REQUEST_TIMEOUT_S", 0.5)
    assert await addresses(changes) == set()
    api.pods = [pod("a", "10.0.0.1")]
    assert await addresses(changes) == {"10.0.0.1:9000"}


@pytest.fixture
def token(api, tmp_path, monkeypatch):
    """The file of a pod's service account."""
    token = tmp_path / "token"
    token.write_text("first")
    load = incluster_config.load_incluster_config

    def load_from_folder(configuration):
        load(configuration, token_filename=token, cert_filename=token)
        configuration.host, configuration.ssl_ca_cert = api.url, None

    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", api.url.rpartition(":")[2])
    monkeypatch.setattr(kubernetes_client.config, "load_incluster_config", load_from_folder)
    return token


async def test_a_proxy_for_the_model_hub_is_not_used_for_the_api_server(
    api, token, changes, monkeypatch
):
    proxy = web.Application()
    page = {"metadata": {"resourceVersion": "7"}, "items": [pod("via-proxy", "10.0.0.9")]}

    async def answer(_):
        return web.json_response(page)

    proxy.router.add_get("/{path:.*}", answer)
    async with Server(proxy, host="127.0.0.1") as server:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{server.port}")
        monkeypatch.setenv("no_proxy", "127.0.0.0/8")
        assert await addresses(changes) == set()


async def test_a_rotated_service_account_token_is_picked_up(api, token, changes, monkeypatch):
    monkeypatch.setattr(incluster_config, "TOKEN_REFRESH_PERIOD", timedelta(0))
    assert await addresses(changes) == set()
    token.write_text("second")
    api.token, api.pods = "second", [pod("a", "10.0.0.1")]
    api.events.put_nowait(None)
    assert await addresses(changes) == {"10.0.0.1:9000"}


@pytest.mark.parametrize("content", [None, "", "clusters: [", "just text"])
async def test_missing_credentials_are_a_config_error(changes, tmp_path, monkeypatch, content):
    path = tmp_path / "other"
    if content is not None:
        path.write_text(content)
    monkeypatch.setenv("KUBECONFIG", str(path))
    with pytest.raises(ConfigError, match="set KUBECONFIG"):
        await anext(changes)
