"""The router as a process: start-up errors, signals and what it imports."""

import asyncio
import contextlib
import os
import signal
import socket
import sys

import aiohttp
import openai
import pytest

from disagg_api.errors import ConfigError
from disagg_api.rpc import TOKEN_VARIABLE
from disagg_router.http.server import bind
from tests.router.scripted import TOKEN
from tests.support.ports import reserved_port

PROGRAM = """
import resource, sys
from disagg_api.errors import ConfigError
from disagg_router.discovery import Endpoint, StaticDiscovery
from disagg_router.main import run
from tests.router.scripted import make_spec
from tests.support.ports import reserved_port

folder, port, address = sys.argv[1:]
spec, workers = make_spec(folder, drainTimeout="1s"), [Endpoint("decode", address)]
_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (256, most_files))
try:
    run(spec, host="127.0.0.1", port=int(port), discovery=StaticDiscovery(workers))
    status = 0
except ConfigError as error:
    print(error)
    status = 2
assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == most_files
assert not {"torch", "transformers"} & set(sys.modules)
sys.exit(status)
"""


@pytest.fixture
def spawn(cleanup, worker, pytestconfig):
    async def start(folder, port):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", PROGRAM, folder, str(port), worker.endpoint.address),
            cwd=pytestconfig.rootpath,
            env=os.environ | {TOKEN_VARIABLE: TOKEN},
            stdout=asyncio.subprocess.PIPE,
        )
        cleanup.callback(lambda: process.returncode is None and process.kill())
        return process

    return start


async def wait_for_state(http, state):
    async with asyncio.timeout(120):
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                response = await http.get("/health")
                if (await response.json())["state"] == state:
                    return response.status
            await asyncio.sleep(0.02)


async def test_sigterm_drains_then_fails_what_is_left_and_exits_cleanly(
    spawn, worker, model_folder, cleanup
):
    url = f"http://127.0.0.1:{(port := reserved_port())}"
    process = await spawn(model_folder, port)
    http = await cleanup.enter_async_context(aiohttp.ClientSession(url))
    client = await cleanup.enter_async_context(
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x")
    )
    assert await wait_for_state(http, "ready") == 200
    worker.hold_after = 1
    stream = await client.chat.completions.create(
        model="org/model", messages=[{"role": "user", "content": "Hi"}], stream=True
    )
    await anext(stream)
    process.send_signal(signal.SIGTERM)
    with pytest.raises(openai.APIError, match=r"router\.drainTimeout"):
        await anext(stream)
    assert await process.wait() == 0


async def test_a_model_without_a_tokenizer_is_a_config_error(spawn, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    process = await spawn(tmp_path, 0)
    output, _ = await process.communicate()
    assert process.returncode == 2
    assert b"tokenizer" in output


def test_a_busy_port_is_a_config_error():
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(ConfigError, match="--port"):
        bind(*busy.getsockname())
