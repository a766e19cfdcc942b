"""The real router on the test's own loop, for a whole spec."""

import asyncio
import contextlib
from concurrent.futures import Future
from types import SimpleNamespace

from disagg_api import rpc
from disagg_api.security.certificates import mutual_tls
from disagg_router.discovery import Endpoint, StaticDiscovery
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.http.server import bind, serving
from disagg_router.text.served import ServedTokenizer
from tests.support.ports import reserved_port
from tests.support.workers import TOKEN


@contextlib.asynccontextmanager
async def running_router(spec, tokenizer, endpoints):
    """If the dispatcher crashes, so does the block."""
    dispatcher = Dispatcher(spec, rpc.GrpcDialer(TOKEN, mutual_tls(spec.security.mutual_tls)))
    loaded = Future()
    loaded.set_result(tokenizer)
    served = ServedTokenizer(loaded, spec.router, dispatcher.fleet)
    with bind("127.0.0.1", 0) as listener, bind("127.0.0.1", 0) as plain:
        port, plain_port = listener.getsockname()[1], plain.getsockname()[1]
        async with serving(listener, spec, dispatcher, served, plain), asyncio.TaskGroup() as tasks:
            dispatching = tasks.create_task(dispatcher.run(StaticDiscovery(endpoints)))
            yield SimpleNamespace(
                dispatcher=dispatcher,
                port=port,
                url=f"{'https' if spec.security.tls else 'http'}://127.0.0.1:{port}",
                plain_url=f"http://127.0.0.1:{plain_port}",
            )
            dispatching.cancel()


@contextlib.asynccontextmanager
async def listening(service, tls=None):
    """Serves a stand-in for a worker over real gRPC."""
    port = reserved_port()
    server = rpc.create_server(service, TOKEN, "127.0.0.1", port, tls)
    await server.start()
    try:
        yield Endpoint("decode", f"127.0.0.1:{port}")
    finally:
        await server.stop(None)
