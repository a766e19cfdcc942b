"""Which peers a router names as sources of KV, and when it moves an answer."""

from asyncio import sleep

import pytest

from disagg_api.errors import Code
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.costs import TRANSFER_MEMORY_S
from disagg_router.dispatch.moves import MAX_MOVES
from disagg_router.dispatch.sources import MIN_FETCH_TOKENS
from disagg_router.telemetry.request_log import work_stats
from tests.router.scripted import undisturbed
from tests.router.test_placement import TEXT, holding, report
from tests.router.virtual import in_virtual_time

ROOMY = {"free_tokens": 4096}


async def start(cluster, **roundings):
    for address, rounding in roundings.items():
        cluster.spawn(address, rounding=rounding)
    return await cluster.start(*roundings)


def ask_to_move(worker, reason=pb.MOVE_REASON_FULL):
    stats = pb.Stats(wants_move=reason)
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


async def report_steps(worker, token_s):
    """Prompts of 1,000 tokens, one to a step."""
    for steps in range(0, 1000, 100):
        sums = {"steps": steps, "batch": steps, "computed_tokens": 1000 * steps}
        await report(worker, work=pb.Work(busy_s=steps * 1000 * token_s, **sums))


def measure_fetches(cluster, fixed_s, token_s):
    for tokens in [16, 200, 4000] * 5:
        now = cluster.task.get_loop().time()
        cluster.dispatcher.fleet.costs.fetch.record(tokens, fixed_s + tokens * token_s, now)


def path_of(generation):
    return [f"{leg['way']}/{leg['why']}" for leg in work_stats([generation])["path"]]


@pytest.mark.parametrize("split", ["auto", "always"])
@pytest.mark.parametrize(("token_s", "fewest"), [(1e-2, MIN_FETCH_TOKENS), (1e-4, 128), (4e-6, 0)])
@in_virtual_time
async def test_a_fetch_is_priced_against_the_taker_s_own_speed(cluster, split, token_s, fewest):
    for address in ("d", "p"):
        cluster.spawn(address, rounding="a")
    decode, prefill = await cluster.start("d", "p", split=split)
    await report_steps(prefill, token_s)
    measure_fetches(cluster, fixed_s=0.02, token_s=1e-5)
    cluster.submit(TEXT, max_tokens=1)
    await sleep(1)
    assert decode.submits[0].prefill_source.min_tokens == fewest


@in_virtual_time
async def test_a_dear_fetch_is_learned_from_a_request_and_tried_again_later(cluster):
    decode, _ = await start(cluster, d="a", p="a")
    decode.stats = pb.Stats(prefill_s=0.1, fetched_tokens=500, fetched_bytes=1, fetch_s=5)
    with cluster.admissions:
        cluster.submit(TEXT, max_tokens=1)
        await sleep(1)
    for _ in range(2):
        cluster.submit(TEXT, max_tokens=1)
        await sleep(TRANSFER_MEMORY_S)
    assert [each.HasField("prefill_source") for each in decode.submits] == [True, False, True]


@in_virtual_time
async def test_waits_for_sources_leave_half_of_the_queue_timeout(cluster):
    taker, holder, _ = (cluster.spawn(each, rounding="a") for each in ("d0", "d1", "p"))
    await cluster.start("d0", "d1", "p", queueTimeout="1s")
    await report(holder, holding(TEXT), requests=8)
    cluster.submit(TEXT, max_tokens=1)
    await sleep(1)
    (submit,) = taker.submits
    assert 0 < submit.source.limit_s == submit.prefill_source.limit_s <= 0.25


@in_virtual_time
async def test_an_answer_moves_only_to_a_worker_that_fetches_and_whatever_that_costs(cluster):
    first, cacheless, heir = await start(cluster, d0="a", d1="", d2="a")
    cluster.submit(TEXT, max_tokens=20)
    await sleep(0.5)
    measure_fetches(cluster, fixed_s=10, token_s=1)
    await report(cacheless, **ROOMY)
    await report(heir, requests=1, **ROOMY)
    ask_to_move(first)
    await sleep(5)
    assert [each.source.peer.address for each in heir.submits] == ["d0"]


@pytest.mark.parametrize(
    ("stats", "path"),
    [
        ({"fetched_tokens": 32, "transfer_s": 0.1}, ["fetch/cached", "handoff/always"]),
        (
            {"disk_tokens": 32, "fetched_tokens": 32},
            ["disk/cached", "fetch/cached", "local/cached"],
        ),
    ],
)
@in_virtual_time
async def test_the_path_names_each_source_of_the_prompt_s_kv(cluster, stats, path):
    decode, _ = await cluster.start("d", "p", split="always")
    decode.stats = pb.Stats(prefill_s=0.1, **stats)
    generation = cluster.submit(TEXT, max_tokens=1)
    await sleep(1)
    assert path_of(generation) == path


@pytest.mark.parametrize(
    ("cause", "path"),
    [
        ("asks", ["move/full"]),
        ("asks as it drains", ["move/draining"]),
        ("asks for room as it drains", ["move/full"]),
        ("gives back as it drains", ["move/draining"]),
        ("dies", ["fetch/cached"]),
    ],
)
@in_virtual_time
async def test_the_path_says_why_an_answer_moved_and_calls_no_replay_a_move(cluster, cause, path):
    first, heir = await start(cluster, d0="a", d1="a")
    heir.stats = pb.Stats(prefill_s=0.1, fetched_tokens=992, moved=True)
    generation = cluster.submit(TEXT, max_tokens=20)
    await sleep(0.5)
    await report(heir, **ROOMY)
    if "drains" in cause:
        first.update(state=pb.WORKER_STATE_DRAINING)
    if cause == "dies":
        cluster.kill("d0")
    elif cause == "asks as it drains":
        ask_to_move(first, pb.MOVE_REASON_DRAINING)
    elif "asks" in cause:
        ask_to_move(first)
    else:
        first.fail_all(Code.DRAINING, "time is up")
    await sleep(10)
    assert path_of(generation) == ["local/unsplit", *path]
    assert cluster.dispatcher.attempts.moves == (cause != "dies")
    assert generation.records[-1].sent_tokens > len(TEXT)
