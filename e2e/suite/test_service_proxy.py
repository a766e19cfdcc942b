"""The test node's Service proxy must lose no connection, or a test would blame the product."""

import asyncio
import socket

from e2e.harness.node.proxy import ServiceProxy
from tests.support.ports import reserved_port

HOST = "127.0.0.1"


async def greet(reader, writer):
    writer.write(await reader.readline())
    writer.close()


async def test_a_service_that_is_listed_again_keeps_the_connections_that_wait():
    pod_server = await asyncio.start_server(greet, HOST)
    address = HOST, reserved_port()
    meta = {"uid": "1", "namespace": "default", "labels": {}}
    pod = {
        "metadata": meta,
        "spec": {"containers": [{}]},
        "status": {"podIP": HOST, "conditions": [{"type": "Ready", "status": "True"}]},
    }
    port = {"port": address[1], "targetPort": pod_server.sockets[0].getsockname()[1]}
    service = {"metadata": meta, "spec": {"selector": {}, "clusterIP": HOST, "ports": [port]}}
    replies = []

    class RestartedApi:
        async def changes(self, path):
            if path.endswith("pods"):
                yield pod, True
                return
            yield service, True
            with socket.create_connection(address) as client:
                client.sendall(b"hello\n")
                yield service, True
                replies.append(await asyncio.to_thread(client.recv, 100))
            yield service, False

    async with pod_server:
        await ServiceProxy(RestartedApi()).run()

    assert replies == [b"hello\n"]
