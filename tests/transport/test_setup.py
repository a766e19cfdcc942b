"""Opening a transport, reading a handshake and cutting up messages."""

import itertools
import re
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg_api.errors import ConfigError
from disagg_worker.kv_transfer.transport import open_transport
from disagg_worker.kv_transfer.transport.interface import LinkError
from disagg_worker.kv_transfer.transport.rendezvous import Ticket
from disagg_worker.kv_transfer.transport.tcp import BATCH_BYTES, BATCH_PIECES, batches
from disagg_worker.kv_transfer.transport.ucx_library import device_settings
from disagg_worker.server.worker import PROTOCOL_VERSION
from tests.support.properties import seeded
from tests.transport.peer import Peer, assert_carries, open_link

SECRET = "ab" * 16
POOL = memoryview(bytes(range(251)) * (3 * BATCH_BYTES // 251))


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


def test_the_interface_imports_no_transport():
    code = "import sys, disagg_worker.kv_transfer.transport.interface; print(*sys.modules)"
    modules = set(run_python(code).stdout.split())
    assert "disagg_worker.kv_transfer.transport.interface" in modules
    assert not modules & {"ucxx", "numpy", "torch", "asyncio"}


def test_without_ucxx_the_error_says_to_use_tcp():
    result = run_python(
        "import asyncio, sys; sys.modules['ucxx'] = None\n"
        "from disagg_worker.kv_transfer.transport import open_transport\n"
        "asyncio.run(open_transport('ucx', '127.0.0.1'))"
    )
    assert "ConfigError: engine.transport: ucx needs UCXX" in result.stderr
    assert "set engine.transport to tcp" in result.stderr


async def test_without_ucxx_auto_is_tcp_and_says_so(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "ucxx", None)
    transport = await open_transport("auto", "127.0.0.1")
    await transport.close()
    assert transport.name == "tcp"
    assert "Using the tcp transport: UCX is not installed" in caplog.text


def test_without_nixl_the_error_says_how_to_install_it():
    result = run_python(
        "import asyncio, sys; sys.modules['nixl_cu13'] = None\n"
        "from disagg_worker.kv_transfer.transport import open_transport\n"
        "asyncio.run(open_transport('nixl', '127.0.0.1'))"
    )
    assert "ConfigError: engine.transport: nixl needs NIXL" in result.stderr
    assert "pip install '.[nixl]'" in result.stderr


def test_nixl_loads_without_torch_and_keeps_the_other_ucx_out():
    result = run_python(
        "import asyncio, sys\n"
        "from disagg_worker.kv_transfer.transport import open_transport\n"
        "asyncio.run(open_transport('nixl', '127.0.0.1'))\n"
        "try: asyncio.run(open_transport('ucx', '127.0.0.1'))\n"
        "finally: print(sys.modules.keys() & {'torch', 'ucxx'})"
    )
    assert "ConfigError: engine.transport: ucx cannot share a process with nixl" in result.stderr
    assert result.stdout == "set()\n"


@pytest.mark.parametrize("name", ["ucx", "nixl"])
def test_a_ucx_setting_that_cannot_work_fails_at_the_start(name):
    with Peer(name, {"UCX_TLS": "carrier_pigeon"}) as peer:
        assert peer.exit() == 1
        assert f"ConfigError: engine.transport: {name.upper()} cannot start" in peer.output()


@pytest.mark.parametrize(
    ("name", "host", "words"),
    [("mpi", "127.0.0.1", "use ucx, nixl or tcp"), ("tcp", "0.0.0.0", "--host: .*wildcard")],
)
async def test_a_bad_name_or_host_is_a_config_error(name, host, words):
    with pytest.raises(ConfigError, match=words):
        await open_transport(name, host)


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"\xff\x00" * 5000,
        b"tcp 127.0.0.1 9 abcd",
        f"tcp 127.0.0.1 0 {SECRET}".encode(),
        f"tcp 127.0.0.1 65536 {SECRET}".encode(),
        f"tcp localhost 9 {SECRET}".encode(),
        f"tcp 127.0.0.1.1 9 {SECRET}".encode(),
        f"tcp 127.0.0.1 9 {SECRET}\n".encode(),
    ],
    ids=range(8),
)
def test_a_garbled_handshake_is_a_link_error(text):
    with pytest.raises(LinkError, match="malformed"):
        Ticket.decode(text)


async def test_a_handshake_of_another_transport_or_a_closed_one_is_a_link_error():
    ours, gone = await open_transport("tcp", "localhost"), await open_transport("tcp", "127.0.0.1")
    handshake = gone.new_handshake()
    with pytest.raises(LinkError, match="the peer uses transport ucx, and this one tcp"):
        await ours.connect(handshake.text.replace(b"tcp", b"ucx"))
    await gone.close()
    with pytest.raises(LinkError, match="withdrawn"):
        await handshake.accepted()
    with pytest.raises(LinkError, match="Connection refused"):
        await ours.connect(handshake.text)
    await ours.close()


@pytest.mark.parametrize(
    ("host", "environment", "expected"),
    [
        ("127.8.0.1", {}, {"TLS": "^posix,tcp"}),
        ("127.8.0.1", {"UCX_TLS": "all"}, {"NET_DEVICES": "lo,mlx5_0:1"}),
        ("10.0.0.5", {}, {"TLS": "^posix", "NET_DEVICES": "net1,mlx5_0:1"}),
        ("10.0.0.5", {"UCX_TLS": "rc", "UCX_NET_DEVICES": "mlx5_1:1"}, {}),
    ],
)
def test_ucx_keeps_to_the_hosts_interface_and_rdma_unless_the_user_says_otherwise(
    monkeypatch, host, environment, expected
):
    interfaces = {
        name: [SimpleNamespace(address=address)]
        for name, address in (("eth0", "10.0.0.4"), ("net1", "10.0.0.5"))
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    assert device_settings(host, ["mlx5_0:1"], environment) == expected


@seeded(30)
@given(st.lists(st.integers(0, len(POOL)) | st.integers(0, 99), max_size=3 * BATCH_PIECES))
def test_batches_are_bounded_and_hold_every_byte_in_order(cuts):
    edges = [0, *sorted(cuts), len(POOL)]
    cut = list(batches([POOL[start:end] for start, end in itertools.pairwise(edges)]))
    assert b"".join(itertools.chain(*cut)) == POOL.obj
    for batch in cut:
        assert all(batch)
        assert len(batch) <= BATCH_PIECES
        assert sum(map(len, batch)) <= BATCH_BYTES
    fewest = sum(len(range(start, end, BATCH_BYTES)) for start, end in itertools.pairwise(edges))
    assert sum(map(len, cut)) == fewest


def test_the_cuts_are_those_of_this_protocol_version():
    """If this fails, old and new workers would hang on each other: raise PROTOCOL_VERSION."""
    mib = 1 << 20
    cut = batches([POOL[:size] for size in (3 * mib, 2 * mib, 5 * mib, *[1] * 32)])
    sizes = [[len(piece) for piece in batch] for batch in cut]
    assert sizes == [[3 * mib], [2 * mib], [4 * mib], [mib, *[1] * 31], [1]]
    assert PROTOCOL_VERSION == 7


@pytest.mark.parametrize(("environment", "medium"), [({}, "/memory"), ({"UCX_TLS": "tcp"}, "tcp/")])
def test_ucx_never_sends_eagerly_or_writes_into_the_peer(environment, medium):
    with Peer("ucx", {"UCX_PROTO_INFO": "y", **environment}) as peer:
        assert_carries(peer, peer, open_link(peer, peer))
        assert peer.exit() == 0
        # The rows of UCX's protocol tables, each for a range of sizes.
        rows = [line for line in peer.output().splitlines() if re.search(r"\| +[1-9]\w*\.\.", line)]
    assert rows
    for row in rows:
        assert medium in row
        assert "eager" not in row
        assert "write to remote" not in row
