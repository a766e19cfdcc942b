"""`router.split: auto`: the costs that the router learns, and what it chooses by them."""

import random
from asyncio import sleep

import pytest

from disagg_api.spec import Spec
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.discovery import Endpoint
from disagg_router.dispatch.costs import TRANSFER_MEMORY_S, Costs
from disagg_router.dispatch.topology import PEERS, SPARE_SOURCES
from disagg_router.dispatch.worker import Worker
from disagg_router.telemetry.request_log import work_stats
from tests.router.scripted import undisturbed
from tests.router.test_placement import TEXT, holding, names, report
from tests.router.virtual import in_virtual_time

FIXED_S, ROW_S, TOKEN_S = 0.006, 0.0001, 0.00005


def run_steps(costs, worker, steps, slowness=1):
    costs.record_steps(worker)
    work = worker.load.work
    for rows, tokens in steps:
        work.steps += 20
        work.batch += 20 * rows
        work.generated_tokens += 20 * rows * (tokens < 2000)
        work.computed_tokens += 20 * (rows + tokens)
        work.busy_s += 20 * slowness * (FIXED_S + rows * ROW_S + tokens * TOKEN_S)
        costs.record_steps(worker)


def mixed_steps(count):
    rng = random.Random(0)
    return [(rng.randint(1, 64), rng.choice([0, 100, 500])) for _ in range(count)]


def test_a_worker_s_step_costs_are_learned_and_follow_a_change():
    costs, worker = Costs(), Worker(Endpoint("decode", "d"))
    run_steps(costs, worker, mixed_steps(50))
    assert costs.step(worker) == pytest.approx((FIXED_S, ROW_S, TOKEN_S), rel=0.05)
    run_steps(costs, worker, mixed_steps(800), slowness=3)
    assert costs.step(worker).token_s == pytest.approx(3 * TOKEN_S, rel=0.05)


def test_what_a_worker_has_never_done_is_priced_by_the_fleet_s_steps():
    costs, decode, prefill = (
        Costs(),
        Worker(Endpoint("decode", "d")),
        Worker(Endpoint("prefill", "p")),
    )
    run_steps(costs, decode, [(rows, 0) for rows, _ in mixed_steps(50)])
    run_steps(costs, prefill, [(1, 2000)] * 50)
    assert costs.compute_s(decode, 1000) == pytest.approx(1000 * TOKEN_S, rel=0.1)
    assert costs.step(prefill).of(32) == pytest.approx(FIXED_S + 32 * ROW_S, rel=0.1)


def test_a_prompt_beside_streams_gets_only_what_the_step_s_target_leaves():
    costs, worker = Costs(), Worker(Endpoint("decode", "d"))
    run_steps(costs, worker, mixed_steps(50))
    worker.requests.add(20)
    worker.load.step_target_s = 1.25 * (FIXED_S + 20 * ROW_S)
    assert costs.compute_s(worker, 1000) == pytest.approx(5000 * TOKEN_S, rel=0.1)


def test_a_transfer_s_cost_is_learned_and_then_forgotten():
    costs = Costs()
    for tokens in [100, 1000, 8000] * 5:
        costs.handoff.record(tokens, 0.003 + tokens * 2e-6, now=0)
    assert costs.handoff.seconds(4000, now=1) == pytest.approx(0.011, rel=0.05)
    assert costs.handoff.seconds(4000, now=TRANSFER_MEMORY_S) == 0


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1.0, 1e300])
def test_a_broken_report_leaves_every_cost_positive_and_finite(bad):
    costs, worker = Costs(), Worker(Endpoint("decode", "d"))
    costs.record_steps(worker)
    worker.load.work.MergeFrom(pb.Work(steps=1, batch=1, computed_tokens=1, busy_s=bad))
    worker.load.step_target_s = bad
    worker.requests.add(1)
    costs.record_steps(worker)
    costs.handoff.record(10, bad, now=0)
    assert 0 < costs.compute_s(worker, 10) < 1e6
    assert costs.handoff.seconds(10, now=0) == 0


async def pooled(cluster, *addresses, device_id="", **router):
    for address in addresses:
        if address not in cluster.workers:
            cluster.spawn(address, takes_both_roles=True, device_id=device_id)
    return await cluster.start(*addresses, **router)


def measure_transfers(cluster, took_s=0.01):
    cluster.dispatcher.fleet.costs.handoff.record(len(TEXT), took_s, cluster.task.get_loop().time())


def went(generation):
    record = generation.records[-1]
    return record.decode, record.prefill, work_stats([generation])["path"][-1]["why"]


@pytest.mark.parametrize("device_id", ["", "cores"])
@in_virtual_time
async def test_a_lone_request_is_handed_off_until_that_has_been_measured(cluster, device_id):
    decode, _ = await pooled(cluster, "d1", "p1", device_id=device_id)
    decode.stats = pb.Stats(prefill_s=0.3, transfer_s=0.01)
    with cluster.admissions:
        first = cluster.submit(TEXT)
        await sleep(2)
    assert went(first) == ("d1", "p1", "unmeasured")
    assert cluster.dispatcher.legs == {("handoff", "unmeasured"): 1}
    why = "shared_device" if device_id else "cheaper"
    assert went(cluster.submit(TEXT))[1:] == ("", why)


@pytest.mark.parametrize(("transfer_s", "prefill"), [(0.01, "p1"), (5, "")])
@in_virtual_time
async def test_beside_streams_a_prompt_is_handed_off_unless_the_link_is_slow(
    cluster, transfer_s, prefill
):
    cluster.spawn("p1")
    decode, _ = await pooled(cluster, "d1", "p1")
    await report(decode, requests=4)
    measure_transfers(cluster, transfer_s)
    assert went(cluster.submit(TEXT)) == ("d1", prefill, "cheaper")
    assert cluster.dispatcher.attempts.local_prefills == 0


@in_virtual_time
async def test_a_prefill_worker_decodes_and_a_decode_worker_computes_for_another(cluster):
    d1, d2, p1 = await pooled(cluster, "d1", "d2", "p1")
    measure_transfers(cluster)
    await report(d1, requests=8)
    await report(d2, requests=8)
    assert went(cluster.submit(TEXT))[:2] == ("p1", "")
    await sleep(2)
    await report(p1, requests=8)
    await report(d1, requests=1, pending_tokens=50_000)
    await report(d2, holding(TEXT), requests=7)
    # It has the prompt, but the step that a stream would get there is far slower.
    cluster.dispatcher.fleet.costs.answer_tokens = 1e6
    assert went(cluster.submit(TEXT, max_tokens=1000))[:2] == ("d1", "d2")


@pytest.mark.parametrize(
    ("rounding", "fetch_s", "waiting", "decode", "source"),
    [
        ("a", 0.01, 500, "p1", "d1"),
        ("a", None, 500, "p1", "d1"),
        ("a", None, 0, "d1", ""),
        ("a", 5, 500, "d1", ""),
        ("b", 0.01, 500, "d1", ""),
    ],
    ids=["a busy holder", "unmeasured", "an idle holder", "a slow link", "other kernels"],
)
@in_virtual_time
async def test_a_prefix_that_a_peer_holds_is_priced_as_a_fetch(
    cluster, rounding, fetch_s, waiting, decode, source
):
    holder = cluster.spawn("d1", takes_both_roles=True, rounding="a")
    cluster.spawn("p1", takes_both_roles=True, rounding=rounding)
    await pooled(cluster, "d1", "p1")
    await report(holder, holding(TEXT), pending_tokens=waiting)
    measure_transfers(cluster, 5)
    if fetch_s:
        cluster.dispatcher.fleet.costs.fetch.record(1000, fetch_s, cluster.task.get_loop().time())
    assert went(cluster.submit(TEXT))[0] == decode
    await sleep(1)
    assert cluster.workers[decode].submits[0].source.peer.address == source


@in_virtual_time
async def test_a_prefix_that_is_still_being_computed_is_not_priced_as_a_fetch(cluster):
    workers = [cluster.spawn(each, takes_both_roles=True, rounding="a") for each in ("d1", "p1")]
    await pooled(cluster, "d1", "p1")
    for worker, waiting in zip(workers, (0, len(TEXT)), strict=True):
        await report(worker, holding([]), pending_tokens=waiting)
    measure_transfers(cluster, 5)
    assert [went(cluster.submit(TEXT, max_tokens=1))[0] for _ in range(2)] == ["d1", "d1"]


@in_virtual_time
async def test_on_shared_cores_one_worker_does_everything_until_it_is_full(cluster):
    await pooled(cluster, "d1", "p1", device_id="cores")
    first, *rest = (cluster.submit(TEXT[n:], max_tokens=50) for n in range(9))
    assert went(first) == ("d1", "p1", "unmeasured")
    assert [went(each)[:2] for each in rest] == [("d1", "")] * 7 + [("p1", "")]


@pytest.mark.parametrize(("streams", "decode"), [(0, "d1"), (1, "p1")])
@in_virtual_time
async def test_on_shared_cores_work_begins_on_the_decode_worker_and_stays_where_it_is(
    cluster, streams, decode
):
    _, prefill = await pooled(cluster, "d1", "p1", device_id="cores")
    await report(prefill, requests=streams)
    measure_transfers(cluster)
    assert went(cluster.submit(TEXT, max_tokens=1)) == (decode, "", "shared_device")


@in_virtual_time
async def test_with_only_prefill_workers_left_answers_go_on(cluster):
    await pooled(cluster, "d1", "p1")
    generation = cluster.submit([1, 2, 3], max_tokens=20)
    await sleep(0.5)
    cluster.kill("d1")
    await cluster.list("p1")
    await sleep(3)
    assert (generation.tokens, generation.migrations) == (undisturbed([1, 2, 3], 20), 1)
    assert cluster.state == "degraded"


@in_virtual_time
async def test_a_prefill_worker_with_other_weights_than_were_served_never_decodes(cluster):
    for address, weights in (("d1", "new"), ("p1", "old")):
        source = pb.ModelSource(weights=weights)
        cluster.spawn(address, takes_both_roles=True, fingerprint=weights, source=source)
    await cluster.start("d1", "p1")
    await sleep(20)
    cluster.kill("d1")
    await sleep(20)
    assert cluster.state == "unavailable"


@pytest.mark.parametrize(
    ("router", "unable", "why"),
    [
        ({"split": "always"}, "", "always"),
        ({"fallback": "never"}, "", "always"),
        ({}, "d1", "fixed_roles"),
    ],
)
@in_virtual_time
async def test_roles_are_kept_if_the_spec_or_a_decode_worker_says_so(cluster, router, unable, why):
    if unable:
        cluster.spawn(unable)
    _, prefill = await pooled(cluster, "d1", "p1", **router)
    measure_transfers(cluster, 100)
    generations = [cluster.submit(TEXT, max_tokens=2) for _ in range(12)]
    await sleep(2)
    assert {went(each) for each in generations} == {("d1", "p1", why)}
    assert not prefill.peers


@in_virtual_time
async def test_a_prefill_worker_that_cannot_decode_is_never_asked_to(cluster):
    prefill = cluster.spawn("p1")
    await pooled(cluster, "d1", "p1")
    generations = [cluster.submit(TEXT, max_tokens=2) for _ in range(12)]
    await sleep(2)
    assert all(each.finish for each in generations)
    assert not prefill.submits


@pytest.mark.parametrize(
    ("fields", "roles"),
    [
        ({}, {"prefill", "decode"}),
        ({"prefill": {"engine": {"maxBatchSize": 4}}}, {"prefill", "decode"}),
        ({"decode": {"engine": {"speculation": {"method": "ngram"}}}}, {"decode"}),
        ({"engine": {"device": "cpu"}, "decode": {"parallel": {"tensor": 2}}}, set()),
        (
            {"engine": {"device": "cuda"}, "decode": {"parallel": {"tensor": 2}}},
            {"prefill", "decode"},
        ),
        ({"prefill": {"engine": {"device": "cuda"}}}, set()),
        ({"engine": {"batchGate": 4}}, set()),
    ],
)
def test_only_workers_that_would_serve_alike_offer_to_take_both_roles(fields, roles):
    spec = Spec.model_validate({"model": {"name": "some/model"}} | fields)
    assert {role for role in ("prefill", "decode") if spec.takes_both_roles(role)} == roles


@in_virtual_time
async def test_a_large_fleet_has_few_pairs_and_spreads_its_requests(cluster):
    workers = await pooled(cluster, *names("d", 60), *names("p", 40))
    await sleep(1)
    assert max(len(worker.peers) for worker in workers) == PEERS + SPARE_SOURCES
    generations = [cluster.submit(TEXT, max_tokens=50) for _ in range(200)]
    await sleep(10)
    assert all(each.finish for each in generations)
    assert max(worker.most_running for worker in workers) <= 5
