"""What a UCX link reports: the transport in use, a failure, and an abort that does not end."""

import gc
import mmap
import os
import subprocess
import sys
import weakref
from unittest.mock import AsyncMock, Mock

import pytest

from disagg_worker.kv_transfer.transport import ucx
from disagg_worker.kv_transfer.transport.interface import LinkError, Routes, UnsafeBuffersError
from disagg_worker.kv_transfer.transport.ucx_routes import RouteLog

REQUEST, IN_PROGRESS, FAILED = 4096, 1, -3
TWO_LINKS = """
import asyncio, logging
from disagg_worker.kv_transfer.transport import open_transport

async def main():
    transport = await open_transport("ucx", "127.0.0.1")
    for _ in range(2):
        handshake = transport.new_handshake()
        out, back = await asyncio.gather(handshake.accepted(), transport.connect(handshake.text))
        data = [memoryview(bytearray(16))]
        await asyncio.gather(out.send(data), back.receive(data))
    logging.info("routes: %s", transport.routes.names)
    await transport.close()

logging.basicConfig(level="INFO", format="%(levelname)s %(message)s")
asyncio.run(main())
"""


def table(memory, route):
    """As UCX 1.22 prints it, with the title on a line of its own. The real links use 1.21."""
    return (
        "# | ucp_context_1 inter-node cfg#0 |\n"
        f"# | tagged message by ucp_tag_send* from {memory} |\n"
        "# |    1..99 | (?) rendezvous fragmented copy-in copy-out | tcp/eth0 |\n"
        f"# | 100..inf | (?) rendezvous zero-copy read from remote  | {route} |\n"
    )


@pytest.mark.parametrize(
    ("allowed", "level", "route"),
    [("sysv", "INFO", "over sysv/memory"), ("tcp", "WARNING", "over TCP (tcp/lo)")],
)
def test_the_transport_in_use_is_logged_once_for_a_peer_and_tcp_is_a_warning(allowed, level, route):
    result = subprocess.run(
        [sys.executable, "-c", TWO_LINKS],
        env=os.environ | {"UCX_TLS": allowed},
        capture_output=True,
        text=True,
        timeout=60,
    )
    for way in ("to", "from"):
        line = f"{level} UCX moves KV {way} 127.0.0.1 (host memory) {route}"
        assert result.stderr.count(line) == 1, result.stderr
    assert f"routes: {{'{allowed}/" in result.stderr


def test_a_pods_transfer_to_itself_says_nothing_of_its_network():
    routes = Routes("10.0.0.1")
    routes.add("10.0.0.1", ["cma/memory"])
    routes.add("10.0.0.2", ["tcp/eth0"])
    assert routes.names == {"tcp/eth0"}


def test_gpu_memory_has_a_route_of_its_own_and_a_change_is_logged(caplog):
    caplog.set_level("INFO")
    routes = RouteLog()
    for route in ("50% on rc/mlx5_0:1 and 50% on rc/mlx5_1:1", "tcp/eth0", "tcp/eth0"):
        description = table("cuda/GPU0", route) + table("host memory", "cma/memory")
        routes.note("peer", description, sending=True, on_gpu=True)
    assert [record.levelname for record in caplog.records] == ["INFO", "WARNING"]
    assert caplog.messages[0].endswith("(GPU memory) over rc/mlx5_0:1, rc/mlx5_1:1")


async def test_an_abort_that_never_ends_is_fatal_and_keeps_its_buffers(monkeypatch):
    monkeypatch.setattr(ucx, "_ABORT_ATTEMPTS", 20)
    library, block = Mock(), mmap.mmap(-1, 5)
    library.calls.send.return_value, library.calls.status.return_value = REQUEST, IN_PROGRESS
    link, kept = ucx.UcxLink(library, Mock(), Mock()), weakref.ref(block)
    link._endpoint, link._worker = Mock(), Mock()
    link._post(*link._located([memoryview(block)]), sending=True)
    library.calls.array.reset_mock()
    del block
    with pytest.raises(UnsafeBuffersError):
        await link.close()
    assert link._worker.progress.call_count == 20
    gc.collect()
    assert kept() is not None
    library.calls.free.assert_not_called()


@pytest.mark.parametrize(("posted", "status"), [(FAILED, 0), (REQUEST, FAILED)])
async def test_a_message_that_fails_at_once_or_later_fails_the_link(posted, status):
    library, channel = Mock(), Mock(write=AsyncMock(), read_nowait=lambda _: b"")
    library.api.UCXError = RuntimeError
    library.calls.send.return_value, library.calls.status.return_value = posted, status
    library.calls.describe = {FAILED: b"Input/output error"}.get
    link = ucx.UcxLink(library, Mock(), channel)
    link._endpoint, link._worker = Mock(), Mock()
    with pytest.raises(LinkError, match="UCX failed: Input/output error"):
        await link.send([memoryview(b"block")])
    assert library.calls.free.call_count == (posted == REQUEST)
