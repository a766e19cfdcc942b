"""Placement by cache and load: the index, several routers, and fleets too large to scan."""

import asyncio
import random
from asyncio import sleep
from collections import Counter

import pytest

from disagg_api.blocks import MAX_KEYS, block_hashes, cache_key, salt_hash
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.discovery import Endpoint, StaticDiscovery
from disagg_router.dispatch import placement
from disagg_router.dispatch.dispatcher import Dispatcher
from disagg_router.dispatch.generation import TOKENS_PER_TURN, EngineRequest, PromptHashes
from disagg_router.dispatch.prefix_index import PrefixIndex
from disagg_router.dispatch.topology import PEERS
from disagg_router.dispatch.worker import Worker
from tests.router.scripted import make_spec
from tests.router.virtual import in_virtual_time

TEXT = list(range(1000))


def keys_of(tokens, size=16, looks_ahead=False, salt=b""):
    hashes = block_hashes(salt_hash(salt), tokens, size, looks_ahead=looks_ahead)
    return [cache_key(each) for each in hashes]


def holding(tokens, size=16, looks_ahead=False, salt=b""):
    scheme = pb.CacheScheme(block_tokens=size, looks_ahead=looks_ahead)
    return pb.CacheChanges(reset=scheme, stored=keys_of(tokens, size, looks_ahead, salt))


async def report(worker, cache=None, **load):
    worker._frames.put_nowait(pb.WorkerFrame(cache=cache, load=pb.WorkerLoad(**load)))
    await sleep(0.001)


async def start_with_empty_caches(cluster, *addresses, **router):
    workers = await cluster.start(*addresses, **router)
    for worker in workers:
        await report(worker, holding([]))
    return workers


async def placed(cluster, prompt=TEXT, **request):
    record = cluster.submit(prompt, max_tokens=1, **request).records[0]
    await sleep(1)
    return record.decode, record.prefill


def names(letter, count):
    return [f"{letter}{n:03}" for n in range(count)]


# ---- The index ----


@pytest.mark.parametrize("seed", range(5))
def test_the_index_agrees_with_a_plain_record_of_every_worker(seed):
    dice, index = random.Random(seed), PrefixIndex()
    workers = [Worker(Endpoint(("decode", "prefill")[n % 2], str(n))) for n in range(6)]
    texts = [[*TEXT[:shared], *[tail] * 20] for shared in (0, 9, 30) for tail in (1, 2)]
    schemes, held, promises = {}, {worker: set() for worker in workers}, []
    for _ in range(300):
        worker, text, roll = dice.choice(workers), dice.choice(texts), dice.random()
        if roll < 0.05:
            index.forget(worker)
            schemes.pop(worker, None)
            held[worker].clear()
        elif roll < 0.1 or worker not in schemes:
            schemes[worker] = dice.choice([4, 8]), dice.random() < 0.5
            index.apply(worker, holding([], *schemes[worker]))
            held[worker].clear()
        else:
            keys = keys_of(text, *schemes[worker])
            some = set(dice.sample(keys, dice.randint(0, len(keys))))
            index.apply(worker, pb.CacheChanges(**{"stored" if roll < 0.6 else "removed": some}))
            held[worker] = held[worker] | some if roll < 0.6 else held[worker] - some
        while promises:
            promises.pop()()
        prompt, expected = PromptHashes(text, b""), dict.fromkeys(workers, 0)
        assert prompt.hash_more(index.schemes)
        for each, scheme in schemes.items():
            found = [n for n, key in enumerate(keys_of(text, *scheme), 1) if key in held[each]]
            expected[each] = scheme[0] * max(found, default=0)
        match = index.match(prompt)
        assert {each: match.tokens_on(each) for each in workers} == expected
        best = [expected[each] for each in match.best("decode", dice.randrange(99))]
        assert best == sorted(filter(None, map(expected.get, workers[::2])), reverse=True)
        assert len(index) == len(set().union(*held.values()))
        promises += [index.add_pending(dice.choice(workers), prompt, 0) for _ in range(3)]


def test_workers_with_the_same_prefix_are_each_first_as_often():
    index = PrefixIndex()
    prefills = (2, 3, 9)
    workers = [Worker(Endpoint(["decode", "prefill"][n in prefills], str(n))) for n in range(10)]
    for worker in workers:
        index.apply(worker, holding(TEXT))
    prompt = PromptHashes(TEXT, b"")
    prompt.hash_more(index.schemes)
    firsts = Counter(next(index.match(prompt).best("prefill", start)) for start in range(30))
    assert firsts == {workers[n]: 10 for n in prefills}


def test_a_worker_cannot_fill_the_routers_memory():
    index, worker = PrefixIndex(), Worker(Endpoint("decode", "d"))
    index.apply(worker, holding([]))
    for start in range(0, 3 * MAX_KEYS, 5000):
        index.apply(worker, pb.CacheChanges(stored=range(start, start + 5000)))
    assert len(index) == MAX_KEYS


# ---- Choosing ----


@pytest.mark.parametrize(("size", "looks_ahead"), [(16, False), (64, True)])
@in_virtual_time
async def test_a_prompt_goes_where_its_start_is_cached(cluster, size, looks_ahead):
    _, d2, p1, p2 = await cluster.start("d1", "d2", "p1", "p2")
    await report(d2, holding(TEXT[:500], size, looks_ahead))
    await report(p1, holding(TEXT[:100], 8, looks_ahead))
    await report(p2, holding(TEXT[:500], 8, looks_ahead))
    assert [await placed(cluster) for _ in range(2)] == [("d2", "p2")] * 2
    assert await placed(cluster, cache_salt=b"another tenant") == ("d1", "p1")


@pytest.mark.parametrize("loss", ["eviction", "restart"])
@in_virtual_time
async def test_a_prefix_that_is_gone_draws_nothing(cluster, loss):
    _, d2 = await cluster.start("d1", "d2")
    await report(d2, holding(TEXT))
    assert await placed(cluster) == ("d2", "")
    if loss == "eviction":
        await report(d2, pb.CacheChanges(removed=keys_of(TEXT)))
    else:
        cluster.kill("d2")
        cluster.spawn("d2")
        await sleep(1)
    assert await placed(cluster) == ("d1", "")
    assert not len(cluster.dispatcher.fleet.prefix_index)


@in_virtual_time
async def test_round_robin_heeds_neither_cache_nor_load(cluster):
    d1, *_ = await cluster.start("d1", "d2", "p1", "p2", "p3", placement="roundRobin")
    await report(d1, holding(TEXT), requests=7)
    records = [cluster.submit(TEXT).records[0] for _ in range(4)]
    assert [v.decode + v.prefill for v in records] == ["d1p1", "d2p2", "d1p3", "d2p1"]


@pytest.mark.parametrize(("backlog", "chosen"), [(1000, "p2"), (10_000, "p1")])
@in_virtual_time
async def test_a_cached_prefix_is_worth_only_so_long_a_wait(cluster, backlog, chosen):
    *_, p2 = await cluster.start("d1", "p1", "p2")
    await report(p2, holding(TEXT), pending_tokens=backlog)
    assert await placed(cluster) == ("d1", chosen)


@in_virtual_time
async def test_a_hot_prefix_does_not_crowd_one_worker(cluster):
    for address in names("d", 4):
        cluster.spawn(address, max_batch_size=64)
    holder, *_ = await cluster.start(*names("d", 4))
    await report(holder, holding(TEXT))
    counts = Counter(cluster.submit([*TEXT, n]).records[0].decode for n in range(40))
    assert 10 < counts["d000"] <= 16


@in_virtual_time
async def test_a_burst_shares_a_prefix_that_no_worker_has_reported_yet(cluster):
    await start_with_empty_caches(cluster, "d1", "p1", "p2", "p3")
    sharing = [cluster.submit([*TEXT, n]).records[0].prefill for n in range(5)]
    others = [cluster.submit([n, *TEXT]).records[0].prefill for n in range(2)]
    assert (sharing, others) == (["p1"] * 5, ["p2", "p3"])
    await sleep(5)
    assert not len(cluster.dispatcher.fleet.prefix_index)


@pytest.mark.parametrize(("new_tokens", "owed"), [(20, (20, 0)), (40, (0, 1000))])
@in_virtual_time
async def test_a_short_remainder_counts_as_the_decode_workers_load(cluster, new_tokens, owed):
    _, d2, _ = await cluster.start("d1", "d2", "p1", localPrefillTokens=32)
    await report(d2, holding(TEXT[:960]))
    cluster.submit(TEXT[: 960 + new_tokens])
    _, decode, prefill = cluster.dispatcher.fleet.workers
    assert (decode.backlog.estimate, prefill.backlog.estimate) == owed
    await sleep(5)
    assert d2.submits[0].prefill.address == "p1"  # In case the blocks were evicted meanwhile.
    assert (decode.backlog.estimate, prefill.backlog.estimate) == (0, 0)


@pytest.mark.parametrize(("told_of", "least", "most"), [(4, 4, 10), (1, 24, 24)])
@in_virtual_time
async def test_routers_do_not_all_rush_to_the_emptiest_worker(cluster, told_of, least, most):
    """Each places six requests before any hears of the others'. One worker has room for eight."""
    busy, empty = await cluster.start("d1", "d2")
    routers, counts = [Dispatcher(make_spec(), cluster, seed) for seed in range(4)], Counter()
    listing = StaticDiscovery([Endpoint("decode", "d1"), Endpoint("decode", "d2")])
    for worker in (busy, empty):
        worker.info.max_batch_size = 64
    for router in routers:
        running = asyncio.create_task(router.run(listing))
        await sleep(0.01)
        await report(busy, requests=8, routers=told_of)
        await report(empty, routers=told_of)
        with router.admit(6) as admission:
            generations = router.start(admission, [EngineRequest([1], 1)] * 6)
            counts.update(generation.records[0].decode for generation in generations)
        running.cancel()
    assert least <= counts["d2"] - counts["d1"] <= most


# ---- What it costs ----


@pytest.fixture
def hashed(monkeypatch):
    """The number of tokens in each run that is hashed."""
    runs = []

    def counting(parent, tokens, *args, **kwargs):
        runs.append(len(tokens))
        return block_hashes(parent, tokens, *args, **kwargs)

    monkeypatch.setattr("disagg_router.dispatch.generation.block_hashes", counting)
    return runs


@in_virtual_time
async def test_a_long_prompt_is_hashed_once_and_over_several_turns(cluster, hashed):
    prompt = list(range(3 * TOKENS_PER_TURN))
    for address in ("d1", "d2"):
        cluster.spawn(address, max_seq_len=1 << 20)
    _, d2 = await cluster.start("d1", "d2")
    await report(d2, holding(prompt))
    with cluster.dispatcher.admit(2) as admission:
        generations = cluster.dispatcher.start(admission, [EngineRequest(prompt, 1)] * 2)
        assert hashed == [TOKENS_PER_TURN]
        await sleep(0.001)
        assert [generation.records[0].decode for generation in generations] == ["d2", "d2"]
    assert sum(hashed) == len(prompt)


@in_virtual_time
async def test_nothing_is_hashed_when_there_is_no_choice(cluster, hashed):
    await start_with_empty_caches(cluster, "d1", "p1")
    assert (await placed(cluster), hashed) == (("d1", "p1"), [])


@in_virtual_time
async def test_a_large_fleet_is_neither_scanned_nor_paired_all_with_all(cluster, monkeypatch):
    decodes, prefills = names("d", 90), names("p", 45)
    workers = await cluster.start(*decodes, *prefills)
    await sleep(1)
    assert cluster.state == "ready"
    assert {len(worker.peers) for worker in workers[:90]} == {PEERS}
    uses = Counter(peer.address for worker in workers for peer in worker.peers)
    assert uses == dict.fromkeys(prefills, 2 * PEERS)
    await report(cluster.workers["p030"], holding(TEXT))
    fits, asked = placement.fits, []
    monkeypatch.setattr(placement, "fits", lambda *args: asked.append(args) or fits(*args))
    assert {(await placed(cluster))[1] for _ in range(10)} == {"p030"}
    assert len(asked) <= 10 * (placement.BY_LOAD + 2 * placement.BY_CACHE)


@in_virtual_time
async def test_a_large_fleet_fills_every_place_and_none_on_a_dead_worker(cluster):
    for address in names("d", 70):
        cluster.spawn(address, max_batch_size=1)
    await cluster.start(*names("d", 70))
    await sleep(1)
    cluster.kill("d007")
    await sleep(0.001)
    records = [record for _ in range(70) for record in cluster.submit().records]
    assert sorted(record.decode for record in records) == [d for d in names("d", 70) if d != "d007"]
    await sleep(0.2)
    assert cluster.state == "degraded"


@in_virtual_time
async def test_one_decode_worker_uses_any_number_of_prefill_workers(cluster):
    decode, *_ = await cluster.start("d1", *names("p", 2 * PEERS))
    await sleep(1)
    assert len(decode.peers) == 2 * PEERS
