"""Copying a model's files between two caches, over real gRPC and real links."""

import asyncio
import json
import threading
from contextlib import AsyncExitStack
from functools import partial
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from disagg_api import rpc
from disagg_api.errors import DownloadError
from disagg_api.model_files import download, fetch
from disagg_api.model_files.source import File, Listing
from disagg_api.v1 import weights_pb2 as pb
from disagg_worker.kv_transfer.transport import open_transport
from disagg_worker.weight_transfer import CHUNK_BYTES, receiver, sender
from disagg_worker.weight_transfer.receiver import PeerNetwork, PeerSource
from disagg_worker.weight_transfer.sender import Offer, WeightSender
from tests.model.test_model_files import hub  # noqa: F401
from tests.support.hub import COMMIT, INDEX, NAME, SHARDS, SMALL, digest
from tests.support.ports import reserved_port

SHARD = "model-1.safetensors"


class Rig:
    def __init__(self, server, tmp_path, stack):
        self.hub, self.tmp_path, self._stack = server, tmp_path, stack
        self.peers = []
        server.files[SHARD] = b"".join(bytes([n]) * CHUNK_BYTES for n in range(3)) + b"tail"

    async def transport(self):
        transport = await open_transport("tcp", "127.0.0.1")
        self._stack.push_async_callback(transport.close)
        return transport

    async def add_peer(self):
        constants.HF_HUB_CACHE = str(self.tmp_path / f"peer-{len(self.peers)}")
        folder = await asyncio.to_thread(fetch, NAME, None, weights=True)
        self.hub.downloads.clear()
        self.hub.requests.clear()
        crashes, transport, port = [], await self.transport(), reserved_port()
        self._stack.callback(lambda: crashes and pytest.fail(repr(crashes)))
        serving, offer = WeightSender(crashes.append), Offer.of(NAME, None, folder)
        serving.offer([offer], transport)
        server = rpc.create_server(SimpleNamespace(session=0, prefill=0), "a", "127.0.0.1", port)
        rpc.add_weights(server, serving.serve, "a")
        await server.start()
        self._stack.push_async_callback(server.stop, None)
        self.peers.append(SimpleNamespace(address=f"127.0.0.1:{port}", offer=offer, server=server))
        return self.peers[-1]

    async def start(self, commit=COMMIT, token="a", revision=None, **options):
        """Fetches as a new worker does, and checks what it got."""
        constants.HF_HUB_CACHE = str(self.tmp_path / "new")
        addresses = [peer.address for peer in self.peers]
        network = PeerNetwork(lambda: addresses, rpc.GrpcDialer(token).copy, await self.transport())
        options = {"patience_s": 0, "peers": partial(PeerSource, network, NAME, revision)} | options
        try:
            folder = await asyncio.to_thread(
                fetch, NAME, revision, weights=True, commit=commit, **options
            )
        finally:
            assert not list(self.tmp_path.rglob("*.incomplete"))
        for name in SMALL | SHARDS | {INDEX}:
            assert (folder / name).read_bytes() == self.hub.at(folder.name)[1][name]
        return folder


@pytest.fixture
async def rig(request, tmp_path):
    async with AsyncExitStack() as stack:
        yield Rig(request.getfixturevalue("hub"), tmp_path, stack)


async def ask(peer, file):
    call = rpc.GrpcDialer("a").copy(peer.address)
    await call.write(pb.CopyRequest(model=NAME, commit=COMMIT, file=file))
    return call, await call.read()


async def test_a_peer_gives_everything_and_the_hub_is_not_asked(rig):
    peer = await rig.add_peer()
    folder = await rig.start()
    assert not rig.hub.requests
    assert Offer.of(NAME, None, folder).digests == peer.offer.digests


async def test_with_no_commit_named_and_the_hub_down_the_peer_s_commit_is_taken(rig):
    await rig.add_peer()
    rig.hub.broken = True
    with pytest.raises(DownloadError, match="has not loaded that model and revision"):
        await rig.start(commit="", revision="v1")
    assert (await rig.start(commit="")).name == COMMIT


async def test_a_peer_with_another_commit_gives_nothing(rig):
    await rig.add_peer()
    rig.hub.push("d" * 40, rig.hub.files | {SHARD: b"other"})
    assert (await rig.start(revision="d" * 40)).name == "d" * 40
    assert set(rig.hub.downloads) == SMALL | SHARDS | {INDEX}


async def test_another_deployment_s_token_gets_nothing(rig):
    await rig.add_peer()
    rig.hub.broken = True
    with pytest.raises(DownloadError, match="DISAGG_WORKER_TOKEN"):
        await rig.start(token="b")


@pytest.mark.parametrize("name", [SHARD, "config.json"])
@pytest.mark.parametrize("change", [lambda data: data[:-1] + b"!", lambda data: data[:-1], None])
async def test_a_file_that_changed_on_the_peer_comes_from_the_hub_or_not_at_all(rig, name, change):
    path = (await rig.add_peer()).offer.folder / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    rig.hub.broken = True
    with pytest.raises(DownloadError, match="peer 127"):
        await rig.start()
    assert not list((rig.tmp_path / "new").rglob(name))
    rig.hub.broken = False
    await rig.start()
    assert name in rig.hub.downloads


async def test_a_peer_s_word_for_a_digest_does_not_count_against_the_hub_s(rig):
    offer = (await rig.add_peer()).offer
    path = offer.folder / SHARD
    path.write_bytes(other := path.read_bytes()[::-1])
    offer.digests[SHARD] = digest(SHARD, other)
    await rig.start()
    assert set(rig.hub.downloads) == {SHARD}


@pytest.mark.parametrize("fate", ["dies", "hangs"])
async def test_a_peer_that_is_lost_mid_way_costs_a_retry_with_the_next(rig, monkeypatch, fate):
    await rig.add_peer()
    await rig.add_peer()
    rig.hub.broken, thaw, lost, real_open = True, threading.Event(), [], sender._open
    loop = asyncio.get_running_loop()

    def open_for_one_chunk(path):
        file, size_bytes = real_open(path)

        def readinto(chunk):
            if file.tell() and not lost:
                lost.extend(p for p in rig.peers if p.offer.folder == path.parent)
                if fate == "dies":
                    asyncio.run_coroutine_threadsafe(lost[0].server.stop(None), loop)
                thaw.wait()
            return file.readinto(chunk)

        return SimpleNamespace(readinto=readinto, close=file.close), size_bytes

    monkeypatch.setattr(sender, "_open", open_for_one_chunk)
    if fate == "hangs":
        monkeypatch.setattr(receiver, "STALL_S", 2)
    try:
        await rig.start(patience_s=60)
    finally:
        thaw.set()
    assert lost


async def test_a_peer_sends_two_files_at_a_time_and_is_waited_for_if_it_must_be(rig, monkeypatch):
    monkeypatch.setattr(download, "FIRST_RETRY_S", 0.01)
    peer, loop, lines = await rig.add_peer(), asyncio.get_running_loop(), []
    calls, replies = zip(*[await ask(peer, SHARD) for _ in range(3)], strict=True)
    assert [reply.WhichOneof("reply") for reply in replies] == ["offer", "offer", "busy"]

    def progress(line):
        lines.append(line)
        for call in calls:
            loop.call_soon_threadsafe(call.close)

    rig.hub.broken = True
    await rig.start(progress=progress)
    assert "the peers are busy" in lines[0]


async def test_names_lead_out_of_the_folder_at_neither_end(rig):
    peer = await rig.add_peer()
    for name in ("../../refs/main", str(peer.offer.folder / SHARD)):
        call, reply = await ask(peer, name)
        call.close()
        assert reply.refusal
    outside = [
        "chat_template./../../../../../x",
        "additional_chat_templates/../../../../../x.jinja",
    ]
    for name in outside:
        peer.offer.listing.files[name] = File()
        peer.offer.digests[name] = peer.offer.digests[INDEX]
    folder = await rig.start()
    listed = json.loads((folder.parents[1] / f"listings/{COMMIT}.json").read_text())
    assert listed.keys().isdisjoint(outside)
    with pytest.raises(ValueError, match="not a commit"):
        Listing.of("../..", {})
