"""/livez, /readyz and /metrics, and the same readiness as gRPC health.

They are answered on the event loop and never wait for a step, so a long prefill does not fail them
and a hung loop does.
"""

import socket
from collections.abc import Sequence
from typing import Any, Protocol

import grpc
from aiohttp import web
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler
from prometheus_client.registry import Collector

from disagg_api.errors import ConfigError
from disagg_api.rpc import SERVICE, join_address
from disagg_api.v1 import worker_pb2 as pb


class Probed(Protocol):
    state: "pb.WorkerState.ValueType"
    detail: str


def probe_listener(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first
        return socket.create_server(address, family=family)
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {join_address(host, port)}: {error.strerror}. "
            "Choose another --http-port or --host"
        ) from None


async def serve_probes(
    worker: Probed, metrics: Sequence[Collector], listener: socket.socket
) -> web.AppRunner:
    def answer(good: bool) -> web.Response:
        state = pb.WorkerState.Name(worker.state).removeprefix("WORKER_STATE_").lower()
        body = {"state": state, "detail": worker.detail}
        return web.json_response(body, status=200 if good else 503)

    async def live(_: web.Request) -> web.Response:
        return answer(worker.state != pb.WORKER_STATE_UNAVAILABLE)

    async def ready(_: web.Request) -> web.Response:
        return answer(worker.state == pb.WORKER_STATE_READY)

    registry = CollectorRegistry()
    for collector in metrics:
        registry.register(collector)
    ProcessCollector(namespace="disagg_worker", registry=registry)
    app = web.Application()
    app.router.add_get("/livez", live)
    app.router.add_get("/readyz", ready)
    app.router.add_get("/metrics", make_aiohttp_handler(registry))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    return runner


def add_grpc_health(worker: Probed, server: grpc.aio.Server) -> None:
    class Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
        async def Check(self, request: Any, context: Any) -> Any:  # noqa: N802
            if request.service not in ("", SERVICE):
                await context.abort(grpc.StatusCode.NOT_FOUND, f"the only service is {SERVICE}")
            ready = worker.state == pb.WORKER_STATE_READY
            return health_pb2.HealthCheckResponse(status="SERVING" if ready else "NOT_SERVING")

    health_pb2_grpc.add_HealthServicer_to_server(Health(), server)
