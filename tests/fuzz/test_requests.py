"""Changed requests, to the real router in front of real workers."""

import asyncio
import json
from collections import Counter

import aiohttp
import pytest

from disagg_router.protocols.openai_chat import ChatCompletionRequest
from disagg_router.protocols.openai_completions import CompletionRequest
from disagg_router.validation import MAX_JSON_DEPTH, MAX_JSON_VALUES
from tests.fuzz.bodies import KEYWORDS, SCHEMA, valid_request
from tests.fuzz.mutations import TEXTS, cases, mutated, spliced
from tests.support.polling import until
from tests.support.routers import running_router

FIELDS = {*ChatCompletionRequest.model_fields, *CompletionRequest.model_fields}
NAMES = sorted(
    {
        *FIELDS,
        *ChatCompletionRequest.no_op_values,
        *CompletionRequest.no_op_values,
        *KEYWORDS,
        *SCHEMA,
    }
)
AT_ONCE = 8
# A change may lift `max_tokens`. Such an answer is read this far, and then dropped.
ENOUGH_BYTES = 1 << 14
HANG_S = 120


async def post(http, path, data):
    """The status and the error, if there is one."""
    async with http.post(path, data=data.encode(errors="surrogatepass")) as response:
        if response.content_type == "application/json":
            return response.status, (await response.json()).get("error")
        while response.content.total_bytes < ENOUGH_BYTES:
            event = await response.content.readuntil(b"\n\n")
            data = event.partition(b"data: ")[2].strip()
            if not event or data == b"[DONE]":
                break
            if data and (error := json.loads(data).get("error")):
                return response.status, error
        return response.status, None


@pytest.fixture
async def http(spec, tokenizer, workers):
    async with running_router(spec, tokenizer, workers.endpoints) as router:
        dispatcher = router.dispatcher
        await until(lambda: dispatcher.health.state == "ready")
        timeout = aiohttp.ClientTimeout(HANG_S)
        async with aiohttp.ClientSession(router.url, timeout=timeout, read_bufsize=1 << 22) as http:
            yield http
        await until(
            lambda: not any(w.load.kv_held + w.load.requests for w in dispatcher.fleet.workers)
        )
        assert (dispatcher.running, dispatcher.waiting, dispatcher.attempts.retries) == (0, 0, {})


def test_the_seeds_use_every_field():
    assert {name for rng in cases(600) for name in valid_request(rng)[1]} >= FIELDS


async def test_a_changed_request_gets_an_answer_or_a_refusal(http):
    pending, statuses, failures = cases(500), Counter(), []

    async def client():
        while pending:
            rng = pending.pop()
            path, body = valid_request(rng)
            if rng.random() < 0.1:
                data = spliced(
                    rng, json.dumps(body, ensure_ascii=False), [*TEXTS, "\ud800", "9" * 400]
                )
            else:
                data = json.dumps(mutated(rng, body, NAMES))
            status, error = await post(http, path, data)
            statuses[status] += 1
            if error and error["type"] not in ("invalid_request_error", "not_found_error"):
                failures.append((error["message"], path, data[:2000]))

    await asyncio.gather(*(client() for _ in range(AT_ONCE)))
    assert not failures
    assert statuses.keys() <= {200, 400, 404}
    assert min(statuses[200], statuses[400]) > statuses.total() / 10


def nested(levels):
    return '{"items":' * levels + "{}" + "}" * levels


def doubling(levels):
    """A few kilobytes that stand for two to this power of alternatives."""
    steps = {
        f"d{i}": {
            "allOf": [{"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}, {"required": [f"k{i}"]}]}] * 2
        }
        for i in range(levels)
    }
    return json.dumps({"$ref": "#/$defs/d0", "$defs": steps | {f"d{levels}": {"type": "object"}}})


async def test_what_is_past_a_limit_is_refused_by_that_limit(http):
    refusals = [
        ('"guided_json":' + nested(MAX_JSON_DEPTH + 1), "levels deep"),
        ('"guided_json":' + nested(100_000), "not valid JSON"),
        ('"guided_json":' + json.dumps(nested(10_000)), "guided_json"),
        ('"guided_json":' + doubling(60), "guided_json"),
        ('"guided_regex":"' + "a" * (1 << 18) + '"', "characters"),
        ('"guided_grammar":"start: ' + "(" * 50_000 + '"', "guided_grammar"),
        ('"stop":[' + "[]," * MAX_JSON_VALUES + "[]]", "commas and opening brackets"),
    ]
    for field, words in refusals:
        status, error = await post(http, "/v1/completions", '{"prompt":"a",' + field + "}")
        assert status in (400, 413), field[:40]
        assert words in error["message"]


async def test_a_body_past_the_limit_is_refused_before_any_of_it_is_sent(spec, tokenizer, workers):
    async with running_router(spec, tokenizer, workers.endpoints) as router:
        await until(lambda: router.dispatcher.health.is_serving)
        for path in {valid_request(rng)[0].encode() for rng in cases(600)}:
            reader, writer = await asyncio.open_connection("127.0.0.1", router.port)
            size = spec.router.max_body_bytes + 1
            writer.write(
                b"POST %s HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n" % (path, size)
            )
            assert b" 413 " in await reader.readline()
            writer.close()
