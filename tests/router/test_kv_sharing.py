"""Which peers a router names as sources of KV, and when it moves an answer."""

from asyncio import sleep

import pytest

from disagg_api.errors import Code
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.moves import MAX_MOVES
from disagg_router.dispatch.sources import MIN_FETCH_TOKENS
from tests.router.scripted import undisturbed
from tests.router.test_placement import TEXT, holding, report
from tests.router.virtual import in_virtual_time

ROOMY = {"free_tokens": 4096}


async def start(cluster, **roundings):
    for address, rounding in roundings.items():
        cluster.spawn(address, rounding=rounding)
    return await cluster.start(*roundings)


def ask_to_move(worker):
    stats = pb.Stats(wants_move=pb.MOVE_REASON_FULL)
    worker.send(*(pb.Output(id=attempt, stats=stats) for attempt in worker.running))


def view_of(cluster, address):
    return next(w for w in cluster.dispatcher.fleet.workers if w.endpoint.address == address)


@pytest.mark.parametrize(
    ("of_decode", "of_prefill", "source"), [("a", "a", "d"), ("a", "b", ""), ("", "", "")]
)
@in_virtual_time
async def test_prefill_fetches_from_decode_only_if_they_round_alike(
    cluster, of_decode, of_prefill, source
):
    decode, _ = await start(cluster, d=of_decode, p=of_prefill)
    cluster.submit(TEXT, max_tokens=1)
    cluster.submit(TEXT[:MIN_FETCH_TOKENS], max_tokens=1)
    await sleep(1)
    assert [each.prefill_source.peer.address for each in decode.submits] == [source, ""]


@in_virtual_time
async def test_the_source_is_the_longest_prefix_that_rounds_alike(cluster):
    taker, *others = await start(cluster, d0="a", d1="a", d2="a", d3="b")
    for worker, tokens in zip(others, (160, 320, 480), strict=True):
        await report(worker, holding(TEXT[:tokens]), requests=8)
    cluster.submit(TEXT, max_tokens=1)
    cluster.submit(TEXT, max_tokens=1, cache_salt=b"another")
    await sleep(1)
    named = [(each.source.peer.address, each.source.tokens) for each in taker.submits]
    assert named == [("d2", 320), ("", 0)]


@in_virtual_time
async def test_an_answer_stays_until_there_is_room_and_never_moves_back(cluster):
    first, second = await start(cluster, d0="a", d1="a")
    generation = cluster.submit(TEXT, max_tokens=40)
    await sleep(0.5)
    ask_to_move(first)
    await sleep(0.5)
    assert not second.submits
    await report(second, **ROOMY)
    await sleep(0.5)
    assert second.submits[0].source.peer.address == "d0"
    await report(first, **ROOMY)
    ask_to_move(second)
    await sleep(10)
    assert [record.decode for record in generation.records] == ["d0", "d1"]
    assert generation.tokens == undisturbed(TEXT, 40)
    assert not cluster.dispatcher.attempts.retries


@in_virtual_time
async def test_a_few_answers_move_at_a_time_and_their_worker_stays_for_them(cluster):
    (leaving,) = await start(cluster, d0="a")
    generations = [cluster.submit(TEXT[:100], max_tokens=40) for _ in range(MAX_MOVES + 2)]
    await sleep(0.5)
    heir = cluster.spawn("d1", rounding="a")
    heir.step_s = 1
    await cluster.list("d1")
    await report(heir, **ROOMY)
    leaving.update(state=pb.WORKER_STATE_DRAINING)
    ask_to_move(leaving)
    await sleep(0.3)
    assert (len(heir.submits), len(leaving.running)) == (MAX_MOVES, 2)
    leaving.fail_all(Code.DRAINING, "time is up")
    await sleep(0.3)
    assert [each.source.peer.address for each in heir.submits] == ["d0"] * len(generations)
    assert view_of(cluster, "d0").connected
    await sleep(1)
    assert [worker.endpoint.address for worker in cluster.dispatcher.fleet.workers] == ["d1"]
