"""What a real scheduler has cached, as a router comes to know it through a session."""

import asyncio
from types import SimpleNamespace

import pytest

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.discovery import Endpoint
from disagg_router.dispatch.generation import PromptHashes
from disagg_router.dispatch.prefix_index import PrefixIndex
from disagg_router.dispatch.worker import Worker
from disagg_worker.server import messages as cache_report
from disagg_worker.server.messages import KVEventEncoder
from disagg_worker.server.session import Session
from tests.worker.driving import add, finish, scheduler


class Listener:
    def __init__(self):
        self.index, self.worker = PrefixIndex(), Worker(Endpoint("decode", "d"))

    def hear(self, encoder):
        while encoder.subscription.pending:
            self.index.apply(self.worker, encoder.next_changes() or pb.CacheChanges())

    def cached(self, tokens, salt=b""):
        prompt = PromptHashes(tokens, salt)
        assert prompt.hash_more(self.index.schemes)
        return self.index.match(prompt).tokens_on(self.worker)


def serve(on, tokens, salt=b""):
    request = add(on, tokens, new=1, salt=salt)
    finish(on)
    return request.cached


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_a_router_foretells_what_the_worker_reuses(looks_ahead):
    s, router = scheduler(12, looks_ahead=looks_ahead), Listener()
    serve(s, [1] * 18)
    encoder, reused = KVEventEncoder(s), []
    for tokens, salt in [
        ([1] * 22, b""),
        ([1] * 12 + [2] * 6, b""),
        ([1] * 22, b"another tenant"),
        ([3] * 39, b""),
        ([1] * 22, b"another tenant"),
    ]:
        router.hear(encoder)
        reused.append(router.cached(tokens, salt))
        assert serve(s, tokens, salt) == reused[-1]
    assert reused == [16, 8 if looks_ahead else 12, 0, 0, 8]


def test_a_large_cache_is_told_by_a_sample_that_covers_all_of_it(monkeypatch):
    monkeypatch.setattr(cache_report, "SAMPLED_KEYS", 64)
    s, router = scheduler(512), Listener()
    encoder = KVEventEncoder(s)
    for token in range(3):
        serve(s, [token] * 2000)
        router.hear(encoder)
        assert 32 < len(router.index) < 96
        assert 1850 < router.cached([token] * 2000) <= 2000
    assert not router.cached([0] * 2000)


async def test_a_session_tells_the_cache_only_if_asked_and_in_bounded_frames(monkeypatch):
    monkeypatch.setattr(cache_report, "HASHES_PER_FRAME", 4)
    s, inbox, frames = scheduler(12), asyncio.Queue(), asyncio.Queue()
    serve(s, [1] * 41)
    host = SimpleNamespace(
        info=pb.WorkerInfo, load=pb.WorkerLoad, subscribe_kv_events=lambda: KVEventEncoder(s)
    )
    session = Session(host, SimpleNamespace(read=inbox.get, write=frames.put))
    running = asyncio.create_task(session.run())
    assert not (await frames.get()).HasField("cache")
    inbox.put_nowait(pb.RouterFrame(watch_cache=True))
    told = [(await frames.get()).cache for _ in range(3)]
    assert [(c.reset.block_tokens, len(c.stored)) for c in told] == [(4, 4), (0, 4), (0, 2)]
    running.cancel()
    await asyncio.wait([running])
    assert not s.kv_events.subscriptions
