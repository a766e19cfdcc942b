"""The real HTTP server, joined over real gRPC to scripted workers, on the test's own loop."""

import asyncio
from concurrent.futures import Future
from contextlib import AsyncExitStack
from types import SimpleNamespace

import aiohttp
import openai
import pytest

from disagg_api import rpc
from disagg_api.model_files import fetch
from disagg_router.discovery import Endpoint, StaticDiscovery
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.http.server import bind, serving
from disagg_router.text.served import ServedTokenizer
from disagg_router.text.tokenizer import Tokenizer
from tests.router.scripted import TOKEN, ScriptedWorker, make_spec
from tests.support.models import REAL_MODEL
from tests.support.polling import until
from tests.support.ports import reserved_port


@pytest.fixture(scope="session")
def model_folder():
    return fetch(REAL_MODEL, None, weights=False)


@pytest.fixture(scope="session")
def tokenizer(model_folder):
    return Tokenizer(model_folder)


@pytest.fixture
async def cleanup():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start_worker(cleanup):
    async def start(**info):
        worker, port = ScriptedWorker(**info), reserved_port()
        worker.endpoint = Endpoint("decode", f"127.0.0.1:{port}")
        worker.server = rpc.create_server(worker, TOKEN, "127.0.0.1", port)
        await worker.server.start()
        cleanup.push_async_callback(worker.server.stop, None)
        return worker

    return start


@pytest.fixture
def start_router(cleanup, tokenizer):
    async def start(*workers, token=TOKEN, tokenizer=tokenizer, **settings):
        spec = make_spec(**settings)
        dispatcher = Dispatcher(spec, rpc.GrpcDialer(token))
        listener = cleanup.enter_context(bind("127.0.0.1", 0))
        loaded = Future()
        loaded.set_result(tokenizer)
        served = ServedTokenizer(loaded, spec.router, dispatcher.fleet)
        await cleanup.enter_async_context(serving(listener, spec, dispatcher, served))
        task = asyncio.create_task(dispatcher.run(StaticDiscovery(w.endpoint for w in workers)))
        cleanup.push_async_callback(asyncio.wait, [task])
        cleanup.callback(task.cancel)
        if token == TOKEN:
            await until(lambda: dispatcher.health.is_serving)
        port = listener.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        return SimpleNamespace(
            port=port,
            dispatcher=dispatcher,
            client=await cleanup.enter_async_context(client),
            http=await cleanup.enter_async_context(aiohttp.ClientSession(url)),
        )

    return start


@pytest.fixture
async def worker(start_worker):
    return await start_worker()


@pytest.fixture
async def router(start_router, worker):
    return await start_router(worker)
