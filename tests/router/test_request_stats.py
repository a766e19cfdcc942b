"""Each request's log line, the same stats in its reply, and their histograms."""

import asyncio
import json
import logging
import time

import pytest

from disagg_api.errors import Code
from disagg_api.v1 import worker_pb2 as pb
from tests.router.test_http import complete, metric
from tests.support.polling import until


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "disagg.requests")
    return lambda: [json.loads(r.message) for r in caplog.records if r.name == "disagg.requests"]


def check_phases(stats, began):
    phases = stats["phases"].values()
    assert sum(phase["us"] for phase in phases) == stats["total_us"]
    assert min(phase["us"] for phase in phases) >= 0
    starts = [phase["at"] for phase in phases]
    assert starts == sorted(starts)
    assert began <= starts[0] == stats["arrived_at"] <= time.time()


@pytest.mark.parametrize("stream", [False, True])
async def test_the_reply_has_the_log_s_stats_on_request(router, worker, lines, stream):
    worker.stats = pb.Stats(
        queue_s=0, prefill_s=0, chunks=2, blocks=3, drafted=[10, 8, 8], accepted=[7, 4, 1]
    )
    began = time.time()
    reply = await complete(router, "a secret", stream=stream, n=2, return_stats=True)
    reply = [chunk async for chunk in reply][-1] if stream else reply
    await until(lines)
    (line,) = lines()
    for stats in (line, reply.stats):
        check_phases(stats, began)
        assert list(stats["phases"]) == "receive queue prefill network decode reply".split()  # noqa: SIM905
        assert stats["id"] == reply.id
        assert (stats["prompt_tokens"], stats["output_tokens"]) == (2, 32)
        assert (stats["chunks"], stats["blocks"], stats["attempts"]) == (4, 6, 2)
        assert stats["drafts"]["histogram"] == [6, 6, 6, 2]
        assert stats["finish_reasons"] == ["length"] * 2
        assert stats["decode_workers"] == [worker.endpoint.address]
    assert line["outcome"] == "ok"
    assert "secret" not in json.dumps(line)
    assert await metric(router, "disagg_request_phase_seconds_count", phase="prefill") == 1
    assert await metric(router, "disagg_request_phase_seconds_count", phase="transfer") == 0


async def test_a_cancelled_request_has_only_the_phases_that_happened(router, worker, lines):
    worker.hold_after, began = 0, time.time()
    asking = asyncio.ensure_future(router.http.post("/v1/completions", json={"prompt": [1]}))
    await until(lambda: worker.running)
    asking.cancel()
    await until(lines)
    (line,) = lines()
    check_phases(line, began)
    assert (line["outcome"], list(line["phases"])) == (
        "cancelled",
        ["receive", "queue", "starting"],
    )


async def test_a_migrated_request_names_both_workers(start_worker, start_router, lines):
    workers = [await start_worker(), await start_worker()]
    for worker in workers:
        worker.hold_after = 12
    router, began = await start_router(*workers), time.time()
    stream = await complete(router, stream=True)
    tokens = []
    while len(tokens) < 12:
        tokens += (await anext(stream)).choices[0].token_ids
    next(w for w in workers if w.running).fail_all(Code.DRAINING, "shutting down")
    assert sum([len(chunk.choices[0].token_ids) async for chunk in stream]) == 4
    await until(lines)
    (line,) = lines()
    check_phases(line, began)
    assert "migration" in line["phases"]
    assert (line["migrations"], len(line["decode_workers"])) == (1, 2)


async def test_a_refused_request_has_a_line_too(router, lines):
    await router.http.post("/v1/completions", data="{")
    await until(lines)
    (line,) = lines()
    assert (line["outcome"], list(line["phases"])) == ("invalid_request", ["receive"])


async def test_clients_words_reach_only_the_log_and_stay_text(start_router, worker, lines):
    router = await start_router(worker, requestLog="withPrompts")
    prompt, label = 'one\n{"event": "forged"}', '"}' * 100
    await router.http.post(
        "/v1/completions", json={"prompt": prompt}, headers={"X-Request-Id": label}
    )
    await until(lines)
    (line,) = lines()
    assert (line["prompt"], line["client_id"]) == (prompt, label[:128])
    (recent,) = (await (await router.http.get("/status/requests")).json())["requests"]
    assert recent.keys() == line.keys() - {"event", "prompt", "client_id"}


async def test_the_log_can_be_turned_off(start_router, worker, lines):
    router = await start_router(worker, requestLog="none")
    await complete(router)
    assert await metric(router, "disagg_requests_total", outcome="ok") == 1
    assert lines() == []
