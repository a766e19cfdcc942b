"""Placement, the queue, states and migration, in virtual time."""

import asyncio
import random
from asyncio import sleep

import pytest

from disagg_api.errors import Code, RequestError
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.retries import MAX_FAILURES
from tests.router.scripted import undisturbed
from tests.router.virtual import in_virtual_time

POISON = (6, 6, 6)


def is_right(generation):
    request = generation.request
    expected = undisturbed(request.prompt, request.max_tokens, request.sampling)
    return (generation.tokens, generation.finish) == (expected, pb.FINISH_LENGTH)


def refusal(code):
    return pb.Error(code=code.value, message="the worker's words")


def refused_with(action):
    with pytest.raises(RequestError) as caught:
        action()
    return caught.value


def dies_of_poison(cluster, address):
    def on_submit(submit):
        if tuple(submit.token_ids) == POISON:
            asyncio.get_running_loop().call_later(0.05, cluster.kill, address)

    cluster.workers[address].on_submit = on_submit


# ---- Placement and the queue ----


@in_virtual_time
async def test_equally_loaded_workers_take_turns(cluster):
    d1, d2, _, _ = await cluster.start("d1", "d2", "p1", "p2")
    for _ in range(4):
        cluster.submit(max_tokens=1)
        await sleep(1)
    assert len(d1.submits) == len(d2.submits) == 2
    assert sorted(s.prefill.address for s in d1.submits + d2.submits) == ["p1", "p1", "p2", "p2"]


@in_virtual_time
async def test_load_from_other_routers_counts(cluster):
    d1, d2 = await cluster.start("d1", "d2")
    d1.running = {-n: asyncio.Future() for n in range(1, 4)}
    d1.send()
    await sleep(0.01)
    for _ in range(3):
        cluster.submit()
    await sleep(0.01)
    assert (len(d1.submits), len(d2.submits)) == (0, 3)


@in_virtual_time
async def test_the_queue_is_first_in_first_out_and_bounded(cluster):
    worker = cluster.spawn("d1", max_batch_size=2)
    await cluster.start("d1", maxQueue=3)
    generations = [cluster.submit([n]) for n in range(5)]
    assert refused_with(cluster.submit).code is Code.OVERLOADED
    await sleep(10)
    assert all(map(is_right, generations))
    assert [submit.token_ids[0] for submit in worker.submits] == [0, 1, 2, 3, 4]
    assert worker.most_running == 2


@in_virtual_time
async def test_places_are_reserved_all_or_nothing_and_come_back(cluster):
    await cluster.start("d1", maxQueue=2)
    with cluster.dispatcher.admit(7):
        assert refused_with(cluster.dispatcher.admit(4).__enter__).code is Code.OVERLOADED
        with cluster.dispatcher.admit(3):
            pass
    with cluster.dispatcher.admit(10):
        pass


@in_virtual_time
async def test_a_cancel_frees_its_place_before_the_next_request_takes_it(cluster):
    worker = cluster.spawn("d1", max_batch_size=1)
    await cluster.start("d1")
    first, second = cluster.submit([1]), cluster.submit([2])
    await sleep(0.25)
    cluster.dispatcher.cancel([first])
    await sleep(5)
    assert (len(first.tokens), is_right(second), worker.most_running) == (2, True, 1)


@in_virtual_time
async def test_a_wait_in_the_queue_has_a_deadline(cluster):
    cluster.spawn("d1", max_batch_size=1).hold_after = 0
    await cluster.start("d1", queueTimeout="3s")
    _, waiting = cluster.submit(), cluster.submit()
    await sleep(2.9)
    assert waiting.error is None
    await sleep(0.2)
    assert waiting.error.code is Code.OVERLOADED
    assert "router.queueTimeout" in waiting.error.message


@in_virtual_time
async def test_a_worker_filled_by_other_routers_is_waited_for_without_spinning(cluster):
    (worker,) = await cluster.start("d1", queueTimeout="5s")
    worker.on_submit = lambda _: refusal(Code.OVERLOADED)
    unlucky = cluster.submit()
    await sleep(3)
    lucky = cluster.submit()
    await sleep(3)
    assert unlucky.error.code is Code.OVERLOADED
    assert MAX_FAILURES < len(worker.submits) < 100
    worker.on_submit = lambda _: None
    await sleep(2)
    assert is_right(lucky)


@in_virtual_time
async def test_an_answer_with_no_limit_may_fill_the_context(cluster):
    cluster.spawn("d1", max_seq_len=12)
    await cluster.start("d1")
    generation = cluster.submit(max_tokens=None)
    error = refused_with(lambda: cluster.submit(max_tokens=10))
    await sleep(5)
    assert len(generation.tokens) == 9
    assert (error.code, error.param) == (Code.CONTEXT_LENGTH_EXCEEDED, "max_tokens")


@in_virtual_time
async def test_bans_are_refused_while_a_worker_would_ignore_them(cluster):
    cluster.spawn("d1", bans_tokens=False)
    await cluster.start("d1")
    banning = cluster.submit(logits_params=pb.LogitsParams(allowed_token_ids=[5]))
    plain = cluster.submit()
    await sleep(5)
    assert (banning.tokens, banning.error.code) == ([], Code.UNAVAILABLE)
    assert is_right(plain)


@in_virtual_time
async def test_a_prompt_too_long_for_prefill_is_computed_by_decode(cluster):
    cluster.spawn("p1", max_seq_len=4)
    decode, _ = await cluster.start("d1", "p1")
    cluster.submit([1] * 4)
    cluster.submit([1] * 5)
    await sleep(1)
    assert [submit.prefill.address for submit in decode.submits] == ["p1", ""]


@in_virtual_time
async def test_an_idle_dispatcher_sets_no_timers(cluster):
    await cluster.start("d1", "p1")
    await sleep(1000)
    loop = asyncio.get_running_loop()
    before = loop.jumps
    await sleep(1000)
    assert loop.jumps == before + 1


# ---- Migration ----


@pytest.mark.parametrize("after_s", [0, 0.05, 0.15, 0.55, 0.95])
@in_virtual_time
async def test_a_killed_worker_leaves_no_gap_repeat_or_changed_token(cluster, after_s):
    await cluster.start("d1", "d2")
    generation = cluster.submit(sampling=pb.Sampling(temperature=1, seed=7, choice=2))
    await sleep(after_s)
    cluster.kill("d1")
    await sleep(2)
    assert is_right(generation)
    assert cluster.dispatcher.attempts.migrations == (after_s > 0.1)


@in_virtual_time
async def test_a_replay_asks_only_for_what_is_left(cluster):
    _, spare = await cluster.start("d1", "d2")
    generation = cluster.submit(min_tokens=5, stop_token_ids=(9,))
    await sleep(0.35)
    cluster.kill("d1")
    await sleep(0.01)
    (replay,) = spare.submits
    assert replay.token_ids == [1, 2, 3, *generation.tokens]
    assert (replay.max_new_tokens, replay.min_new_tokens, replay.stop_token_ids) == (7, 2, [9])


@pytest.mark.parametrize(
    ("tokens", "finish"), [([5, 9], pb.FINISH_STOP), ([5] * 4, pb.FINISH_LENGTH)]
)
@in_virtual_time
async def test_a_death_after_the_last_token_needs_no_replay(cluster, tokens, finish):
    worker, spare = await cluster.start("d1", "d2")
    worker.hold_after = 0
    generation = cluster.submit(max_tokens=3, stop_token_ids=(9,))
    await sleep(0.01)
    worker.send(
        pb.Output(id=999, token_ids=[1]), pb.Output(id=worker.submits[0].id, token_ids=tokens)
    )
    await sleep(0.01)
    cluster.kill("d1")
    await sleep(1)
    assert (generation.tokens, generation.finish, spare.submits) == (tokens[:3], finish, [])


@in_virtual_time
async def test_a_migrated_request_waits_for_a_replacement_ahead_of_new_ones(cluster):
    await cluster.start("d1")
    old = cluster.submit([1])
    await sleep(0.35)
    cluster.kill("d1")
    await sleep(30)
    assert cluster.state == "unavailable"
    new = cluster.submit([2])
    replacement = cluster.spawn("d1", max_batch_size=1)
    await sleep(0.51)
    assert [submit.token_ids[0] for submit in replacement.submits] == [1]
    await sleep(3)
    assert is_right(old)
    assert is_right(new)


@in_virtual_time
async def test_a_rollout_never_mixes_two_models_in_one_answer(cluster):
    cluster.spawn("d2", fingerprint="model-b")
    await cluster.start("d1", "d2", queueTimeout="5s")
    begun = cluster.submit()
    await sleep(0.35)
    cluster.kill("d1")
    await sleep(0.01)
    bystander = cluster.submit()
    await sleep(6)
    assert (len(begun.tokens), begun.error.code) == (3, Code.UNAVAILABLE)
    assert is_right(bystander)


@in_virtual_time
async def test_a_stalled_worker_loses_its_requests_even_if_it_does_not_fail_them(cluster):
    worker, _ = await cluster.start("d1", "d2")
    worker.hold_after = 3
    generation = cluster.submit()
    await sleep(1)
    worker.update(state=pb.WORKER_STATE_UNAVAILABLE, detail="no progress")
    await sleep(1)
    assert is_right(generation)
    assert "no progress" in cluster.dispatcher.health.detail


@in_virtual_time
async def test_a_poison_request_fails_after_three_deaths_and_its_batch_survives(cluster):
    addresses = [f"d{n}" for n in range(5)]
    await cluster.start(*addresses)
    for address in addresses:
        dies_of_poison(cluster, address)
    # With one worker listed at a time, the innocent requests go wherever the poison goes.
    await cluster.list("d0")
    requests = [cluster.submit(prompt) for prompt in ([1], POISON, [2])]
    for address in addresses[1:]:
        await sleep(2)
        await cluster.list(address)
    await sleep(10)
    assert requests[1].error.code is Code.TOO_MANY_DEATHS
    assert is_right(requests[0])
    assert is_right(requests[2])
    assert sorted(cluster.workers) == ["d3", "d4"]


@in_virtual_time
async def test_a_prompt_that_kills_prefill_workers_fails_after_three(cluster):
    decode, *_ = await cluster.start("d1", "p1", "p2", "p3", "p4", fallback="never")

    def kill_prefill(submit):
        # The router hears of the failed hand-off well before it loses the prefill worker.
        asyncio.get_running_loop().call_later(1, cluster.kill, submit.prefill.address)
        return refusal(Code.HANDOFF_FAILED)

    decode.on_submit = kill_prefill
    generation = cluster.submit()
    await sleep(10)
    assert generation.error.code is Code.TOO_MANY_DEATHS
    assert sorted(cluster.workers) == ["d1", "p4"]


@in_virtual_time
async def test_a_worker_in_a_crash_loop_fails_no_request_while_a_steady_one_is_busy(cluster):
    cluster.spawn("d1", max_batch_size=1)
    await cluster.start("d1", "d2")
    long = cluster.submit(max_tokens=50)
    cluster.workers["d2"].hold_after = 0
    unlucky = cluster.submit()
    for _ in range(4):
        await sleep(1)
        cluster.kill("d2")
        cluster.spawn("d2").hold_after = 0
    await sleep(5)
    assert is_right(long)
    assert is_right(unlucky)


@in_virtual_time
async def test_a_request_that_makes_progress_survives_many_unrelated_kills(cluster):
    await cluster.start("d1")
    generation = cluster.submit(max_tokens=60)
    for _ in range(2 * MAX_FAILURES):
        await sleep(0.3)
        cluster.kill("d1")
        cluster.spawn("d1")
    await sleep(10)
    assert is_right(generation)


@in_virtual_time
async def test_a_worker_that_came_back_is_not_held_against_a_request_when_it_dies_later(cluster):
    workers = await cluster.start("d1", "d2", "d3", "d4")
    for worker in workers[:3]:
        worker.hold_after = 0
    generation = cluster.submit()
    await sleep(1)
    cluster.cut("d1")
    await sleep(0.5)
    for address in ("d1", "d2", "d3"):
        cluster.kill(address)
        await sleep(0.2)
    await sleep(10)
    assert is_right(generation)


@pytest.mark.parametrize("fault", ["cut", "drain"])
@in_virtual_time
async def test_cut_connections_and_drains_are_not_deaths(cluster, fault):
    workers = await cluster.start("d1", "d2", "d3", "d4", "d5")
    for worker in workers[:4]:
        worker.hold_after = 0
    generation = cluster.submit()
    for address, worker in zip(("d1", "d2", "d3", "d4"), workers, strict=False):
        await sleep(2)
        assert worker.running
        if fault == "cut":
            cluster.cut(address)
        else:
            worker.update(state=pb.WORKER_STATE_DRAINING)
            await sleep(0.01)
            cluster.kill(address)
    await sleep(5)
    assert is_right(generation)


@in_virtual_time
async def test_a_failed_transfer_costs_a_retry_and_no_lasting_ban(cluster):
    decode, _, _ = await cluster.start("d1", "p1", "p2")
    decode.on_submit = lambda s: refusal(Code.HANDOFF_FAILED) if s.prefill.address else None
    generation = cluster.submit()
    await sleep(2)
    assert is_right(generation)
    decode.on_submit = lambda _: None
    cluster.submit()
    await sleep(1)
    assert [submit.prefill.address for submit in decode.submits] == ["p1", "p2", "", "p1"]
    assert (cluster.state, cluster.dispatcher.attempts.local_prefills) == ("ready", 1)


@pytest.mark.parametrize("code", [Code.HANDOFF_FAILED, Code.OUT_OF_MEMORY, Code.INTERNAL])
@in_virtual_time
async def test_retries_are_bounded_and_end_with_the_workers_words(cluster, code):
    decode, _ = await cluster.start("d1", "p1", fallback="never")
    decode.on_submit = lambda _: refusal(code)
    generation = cluster.submit()
    await sleep(1)
    assert len(decode.submits) < MAX_FAILURES
    await sleep(20)
    assert len(decode.submits) == (MAX_FAILURES if code.meaning.retryable else 1)
    assert generation.error.code is code
    assert "the worker's words" in generation.error.message


@pytest.mark.parametrize("seed", range(25))
@in_virtual_time
async def test_random_kills_cuts_and_cancels_change_no_token(cluster, seed):
    dice = random.Random(seed)
    await cluster.start("d1", "d2", "d3", "p1", "p2")
    kept = []
    for _ in range(60):
        kept.append(cluster.submit([dice.randrange(99)], dice.randint(1, 30)))
        await sleep(dice.random() / 4)
        address, roll = dice.choice(["d2", "d3", "p1", "p2"]), dice.random()
        if roll < 0.15:
            cluster.kill(address)
            cluster.spawn(address)
        elif roll < 0.3:
            cluster.cut(address)
        elif roll < 0.4:
            cluster.dispatcher.cancel([kept.pop(dice.randrange(len(kept)))])
    await sleep(60)
    assert all(map(is_right, kept))
    assert not any(worker.running for worker in cluster.workers.values())


# ---- Discovery and states ----


@in_virtual_time
async def test_a_worker_that_leaves_discovery_finishes_its_work_and_is_then_dropped(cluster):
    leaving, staying = await cluster.start("d1", "d2")
    begun = cluster.submit()
    await cluster.list("d2")
    later = [cluster.submit(), cluster.submit()]
    await sleep(2)
    assert all(map(is_right, [begun, *later]))
    assert (len(leaving.submits), len(staying.submits)) == (1, 2)
    assert [worker.endpoint.address for worker in cluster.dispatcher.fleet.workers] == ["d2"]


@in_virtual_time
async def test_reconnecting_backs_off_to_half_a_second(cluster):
    await cluster.start("d1")
    cluster.kill("d1")
    await sleep(10)
    assert cluster.dials[-1] - cluster.dials[-2] == pytest.approx(0.5)


@in_virtual_time
async def test_with_no_decode_worker_in_sight_a_request_is_refused_with_the_reason(cluster):
    cluster.spawn("d1").info.role = "prefill"
    await cluster.start("d1")
    error = refused_with(cluster.submit)
    assert error.code is Code.UNAVAILABLE
    assert "its role is 'prefill'" in error.message


@in_virtual_time
async def test_start_up_lasts_until_a_real_transfer_has_worked(cluster):
    decode = cluster.spawn("d1", state=pb.WORKER_STATE_STARTING)
    prefill = cluster.spawn("p1", state=pb.WORKER_STATE_STARTING)
    decode.trial_error = None
    await cluster.start("d1", "p1")
    early = cluster.submit()
    for worker in (decode, prefill):
        worker.update(state=pb.WORKER_STATE_READY)
        await sleep(30)
        assert (cluster.state, decode.submits) == ("starting", [])
    decode.trial_error = ""
    decode.end_trials()
    await sleep(2)
    assert (cluster.state, is_right(early)) == ("ready", True)
    assert decode.submits[0].prefill.incarnation == prefill.info.incarnation


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("missing", "not reachable"), ("trial", "no route"), ("other model", "differ in weights")],
)
@in_virtual_time
async def test_an_unusable_prefill_worker_delays_start_up_by_15_seconds(cluster, fault, reason):
    decode = cluster.spawn("d1")
    decode.trial_error = "no route" if fault == "trial" else ""
    cluster.spawn("p1", fingerprint="model-b" if fault == "other model" else "model-a")
    await cluster.start("d1", is_split=True)
    if fault == "missing":
        cluster.kill("p1")
    await cluster.list("d1", "p1")
    await sleep(14.9)
    assert cluster.state == "starting"
    await sleep(0.2)
    assert cluster.state == "degraded"
    assert reason in cluster.dispatcher.health.detail
    assert len(decode.peers) == (fault == "trial")


@pytest.mark.parametrize(("fallback", "state"), [("local", "degraded"), ("never", "unavailable")])
@in_virtual_time
async def test_with_prefill_gone_decode_falls_back_or_requests_wait(cluster, fallback, state):
    await cluster.start("d1", "p1", fallback=fallback)
    cluster.kill("p1")
    await sleep(0.01)
    generation = cluster.submit()
    await sleep(5)
    assert (cluster.state, is_right(generation)) == (state, fallback == "local")
    cluster.spawn("p1")
    await sleep(2)
    assert (cluster.state, is_right(generation)) == ("ready", True)


@in_virtual_time
async def test_a_drain_refuses_new_requests_and_gives_the_others_a_time_limit(cluster):
    await cluster.start("d1", drainTimeout="2s")
    short, long = cluster.submit(), cluster.submit(max_tokens=100)
    await cluster.dispatcher.drain()
    assert (cluster.state, refused_with(cluster.submit).code) == ("draining", Code.DRAINING)
    assert is_right(short)
    assert (long.error.code, long.finish) == (Code.DRAINING, pb.FINISH_NONE)


@in_virtual_time
async def test_starting_workers_are_told_the_commit_and_a_cut_does_not_change_the_model(cluster):
    old = cluster.spawn("d1", source=pb.ModelSource(weights="old", commit="c1", loaded_at=1))
    new = cluster.spawn("d2", source=pb.ModelSource(weights="new", commit="c2", loaded_at=2))
    starting = cluster.spawn("d3", state=pb.WORKER_STATE_STARTING)
    await cluster.start("d1", "d2", "d3")
    assert (starting.commit, starting.weight_peers) == ("c1", ["d1"])
    await cluster.list("d1", "d2")
    generations = [cluster.submit() for _ in range(4)]
    await asyncio.sleep(0.25)
    cluster.cut("d1")
    await asyncio.sleep(5)
    assert all(generation.finish for generation in generations)
    assert (len(old.submits), new.submits) == (8, [])

    cluster.kill("d1")
    last = cluster.submit()
    await asyncio.sleep(7)
    assert last.finish
