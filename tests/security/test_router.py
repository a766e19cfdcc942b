"""API keys and TLS at the real router, and mutual TLS on real gRPC."""

import asyncio
import contextlib
import logging
import re
import ssl

import aiohttp
import grpc
import openai
import pytest
import trustme
import uvloop

from disagg_api import rpc
from disagg_api.security.certificates import mutual_tls
from disagg_api.spec.security import MutualTls
from disagg_api.spec_file import parse_spec
from tests.router.scripted import ScriptedWorker, undisturbed
from tests.support.certificates import issue, trusting
from tests.support.polling import until
from tests.support.routers import listening, running_router
from tests.support.workers import TOKEN


def spec_with(**security):
    return parse_spec({"model": {"name": "m"}, "prefill": {"replicas": 0}, "security": security})


@contextlib.asynccontextmanager
async def secured(tokenizer, **security):
    async with (
        listening(ScriptedWorker()) as worker,
        running_router(spec_with(**security), tokenizer, [worker]) as router,
    ):
        await until(lambda: router.dispatcher.health.is_serving)
        yield router


async def ask(router, key="none", trust=True, count=3):
    http = openai.DefaultAsyncHttpxClient(verify=trust, trust_env=False)
    options = {"api_key": key, "max_retries": 0, "http_client": http}
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", **options) as api:
        request = {"model": "m", "prompt": [5], "temperature": 0, "max_tokens": count}
        request["extra_body"] = {"return_token_ids": True}
        whole = (await api.completions.create(**request)).choices[0].token_ids
        chunks = await api.completions.create(**request, stream=True)
        assert [token async for chunk in chunks for token in chunk.choices[0].token_ids] == whole
    assert whole == undisturbed([5], count)


async def status_of(url, method="GET", **options):
    async with aiohttp.ClientSession() as http, http.request(method, url, **options) as response:
        return response.status


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_text("sk-one\nsk-two\n")
    return tmp_path / "keys"


async def test_keys_are_checked_and_rotated_and_never_logged(tokenizer, keys, caplog):
    caplog.set_level(logging.DEBUG)
    async with secured(tokenizer, apiKeys={"path": str(keys)}) as router:
        await ask(router, "sk-one")
        await ask(router, "sk-two")
        keys.write_text("sk-two\nsk-three")
        await ask(router, "sk-three")
        with pytest.raises(openai.AuthenticationError) as refused:
            await ask(router, "sk-one")
        assert refused.value.code == "invalid_api_key"
        assert refused.value.response.headers["WWW-Authenticate"] == "Bearer"
        for spoil in (lambda: keys.write_text(""), keys.unlink):
            spoil()
            with pytest.raises(openai.InternalServerError, match="cannot read its API keys"):
                await ask(router, "sk-two")
        keys.write_text("sk-two")
        await ask(router, "sk-two")
        assert b" 400 " in await first_line(router, b"Authorization: Bearer sk-two\0")
    assert "has no key" in caplog.text
    # asyncio may log of a "Task-7" that an earlier test left behind.
    assert not re.search("(?<!Ta)sk-", caplog.text)


async def first_line(router, header):
    reader, writer = await asyncio.open_connection("127.0.0.1", router.port)
    writer.write(
        b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n%s\r\n\r\n" % header
    )
    with contextlib.closing(writer):
        return await reader.readline()


async def test_the_refusal_comes_before_the_body(tokenizer, keys):
    offers = [b"", b"Bearer", b"Bearer ", b"Basic sk-one", b"sk-one", b"Bearer \xff\xfe"]
    async with secured(tokenizer, apiKeys={"path": str(keys)}) as router:
        for offer in offers:
            assert b" 401 " in await first_line(router, b"Authorization: " + offer), offer


async def test_only_probes_and_static_files_are_open(tokenizer, keys):
    probes = ["/livez", "/readyz", "/health", "/metrics", "/status/load"]
    page, reports = ["/", "/live/page.js"], ["/status", "/status/requests", "/v1/models/m"]
    reports += ["/tokenizer_info", "/version"]
    async with secured(tokenizer, apiKeys={"path": str(keys)}) as router:

        async def answering(url, **options):
            paths = [*probes, *page, *reports]
            return [path for path in paths if await status_of(url + path, **options) == 200]

        assert await answering(router.url) == probes + page
        key = {"Authorization": "bearer sk-one"}
        assert await answering(router.url, headers=key) == probes + page + reports
        assert await answering(router.plain_url) == [*probes, "/status"]
        for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize", "/x"):
            assert await status_of(router.url + path, "POST") == 401
            assert await status_of(router.plain_url + path, "POST", headers=key) == 404


def test_https_serves_and_takes_a_renewed_certificate(tokenizer, tmp_path, authority, caplog):
    async def scenario():
        tls, successor = issue(tmp_path, authority, "127.0.0.1"), trustme.CA()
        async with secured(tokenizer, tls=tls) as router:
            await ask(router, trust=trusting(authority), count=500)
            with pytest.raises(aiohttp.ClientError):
                await status_of(f"http://127.0.0.1:{router.port}/livez")
            (tmp_path / "tls.key").write_text("half written")
            await ask(router, trust=trusting(authority))
            issue(tmp_path, successor.create_child_ca(), "127.0.0.1")
            await ask(router, trust=trusting(successor))
            with pytest.raises(ssl.SSLCertVerificationError):
                await status_of(f"{router.url}/livez", ssl=trusting(authority))

    uvloop.run(scenario())  # Its TLS is its own.
    assert "spec.security.tls: " in caplog.text


async def first_contact(tokenizer, worker, ours):
    async with running_router(spec_with(mutualTls=ours), tokenizer, [worker]) as router:
        fleet = router.dispatcher.fleet
        await until(lambda: fleet.workers and fleet.workers[0].detail != "not reached yet")
        async with aiohttp.request("GET", f"{router.url}/status") as response:
            return "{state}: {detail}".format(**(await response.json())["workers"][0])


async def test_status_tells_why_a_router_and_a_worker_cannot_meet(tokenizer, tmp_path, authority):
    right, stranger = issue(tmp_path / "right", authority), trustme.CA()
    wrong = {
        "does only the peer have": None,
        "the same ca.crt": issue(tmp_path / "ca", stranger),
        "peerName": issue(tmp_path / "name", authority, "other") | {"peerName": "other"},
    }
    async with listening(ScriptedWorker(), mutual_tls(MutualTls(**right))) as worker:
        assert await first_contact(tokenizer, worker, right) == "ready: "
        for words, ours in wrong.items():
            assert words in await first_contact(tokenizer, worker, ours)
    async with listening(ScriptedWorker()) as worker:
        assert "spec.security.mutualTls" in await first_contact(tokenizer, worker, right)


async def is_greeted(worker, authority, certificate):
    pair = (
        (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes())
        if certificate
        else ()
    )
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *pair)
    options = [("grpc.ssl_target_name_override", "disagg"), ("grpc.enable_http_proxy", 0)]
    async with grpc.aio.secure_channel(worker.address, credentials, options) as channel:
        session = channel.stream_stream(f"/{rpc.SERVICE}/Session")
        with contextlib.suppress(grpc.aio.AioRpcError):
            return bool(await session(metadata=[("authorization", f"Bearer {TOKEN}")]).read())
    return False


async def test_the_token_is_not_enough_without_a_certificate_of_the_ca(tmp_path, authority):
    tls, stranger = mutual_tls(MutualTls(**issue(tmp_path, authority))), trustme.CA()
    async with listening(ScriptedWorker(), tls) as worker:
        assert await is_greeted(worker, authority, authority.issue_cert("disagg"))
        assert not await is_greeted(worker, authority, None)
        assert not await is_greeted(worker, authority, stranger.issue_cert("disagg"))


async def test_both_ends_of_grpc_take_renewed_files(tmp_path, authority):
    source, successor = MutualTls(**issue(tmp_path, authority)), trustme.CA()
    dialer = rpc.GrpcDialer(TOKEN, mutual_tls(source))
    async with listening(ScriptedWorker(), mutual_tls(source)) as worker:
        issue(tmp_path, successor)
        for file in tmp_path.iterdir():
            file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
        with contextlib.closing(dialer.session(worker.address)) as session:
            assert (await session.read()).info.role == "decode"
        assert not await is_greeted(worker, authority, authority.issue_cert("disagg"))
