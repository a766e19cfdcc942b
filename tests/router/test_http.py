"""The API as clients see it: real HTTP, the `openai` client, and real gRPC behind."""

import asyncio
import gc
import json
import socket

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from disagg_api.errors import Code
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.http import client_io
from disagg_router.protocols.openai_completions import CompletionRequest
from tests.router.scripted import undisturbed
from tests.support.polling import until

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

MODEL = "org/model"
HELLO = [{"role": "user", "content": "Hello"}]
END_OF_TURN = 2


def complete(router, prompt=(5, 6, 7), *, stream=False, **fields):
    return router.client.completions.create(
        model=MODEL,
        prompt=prompt,
        stream=stream,
        extra_body={"temperature": 0, "return_token_ids": True} | fields,
    )


async def metric(router, name, **labels):
    text = await (await router.http.get("/metrics")).text()
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    assert all(sample.name.startswith("disagg_") for sample in samples)
    return next(s.value for s in samples if (s.name, s.labels) == (name, labels))


async def open_raw(router, cleanup, body, length=None):
    """A client that sends a request by hand and reads nothing unless told to."""
    connection = cleanup.enter_context(socket.socket())
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", router.port))
    connection.setblocking(False)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


async def test_a_whole_completion_has_text_ids_and_usage(router):
    reply = await complete(router)
    (choice,) = reply.choices
    assert (choice.token_ids, choice.finish_reason) == (undisturbed([5, 6, 7], 16), "length")
    assert (reply.object, reply.model) == ("text_completion", MODEL)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (3, 19)
    assert reply.usage.prompt_tokens_details.cached_tokens == 2
    assert await metric(router, "disagg_requests_total", outcome="ok") == 1
    assert await metric(router, "disagg_generation_tokens_total") == 16
    assert await metric(router, "disagg_time_to_first_token_seconds_count") == 1


async def test_a_streamed_chat_equals_the_whole_one(router, worker, tokenizer):
    text = "Hi 👩‍👩‍👧, 你好世界!"
    worker.script, worker.step_s = [*tokenizer.encode_prompt(text, 99), END_OF_TURN], 0.001
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    whole = await router.client.chat.completions.create(model=MODEL, messages=HELLO)
    stream = await router.client.chat.completions.create(
        model=MODEL, messages=parts, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert whole.choices[0].message.content == "".join(d.content for d in deltas) == text
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert deltas[0].content.startswith("Hi")
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert worker.submits[0].token_ids == worker.submits[1].token_ids
    # The client's own message object, with all its null fields, is good as input.
    again = [*HELLO, whole.choices[0].message.model_dump(), *HELLO]
    assert await router.client.chat.completions.create(model=MODEL, messages=again)


async def test_the_message_from_the_clients_stream_helper_is_good_as_input(router, worker):
    worker.script, chat = [40000, END_OF_TURN], router.client.chat.completions
    async with chat.stream(model=MODEL, messages=HELLO) as stream:
        message = (await stream.get_final_completion()).choices[0].message
    assert await chat.create(model=MODEL, messages=[*HELLO, message, *HELLO])


async def test_the_clients_stream_helper_puts_several_choices_together(router):
    chat = router.client.chat.completions
    asked = {"model": MODEL, "messages": HELLO, "n": 3, "seed": 1, "max_tokens": 4}
    whole = await chat.create(**asked, logprobs=True)
    async with chat.stream(**asked, logprobs=True) as stream:
        await stream.until_done()
    for got, wanted in zip(stream.current_completion_snapshot.choices, whole.choices, strict=True):
        assert (got.message.role, got.message.content) == ("assistant", wanted.message.content)
        assert got.logprobs.content == wanted.logprobs.content
        assert "refusal" in wanted.message.model_fields_set


async def test_a_top_p_of_0_leaves_the_likeliest_token(router, worker):
    await complete(router, top_p=0, top_k=5, temperature=1)
    assert (worker.submits[0].sampling.top_k, worker.submits[0].sampling.top_p) == (1, 1)


async def test_every_prompt_and_choice_is_its_own_sequence(router):
    reply = await complete(router, [[5], [6, 7]], n=2, seed=-1, temperature=1, max_tokens=4)
    assert [choice.token_ids for choice in reply.choices] == [
        undisturbed(prompt, 4, pb.Sampling(temperature=1, seed=2**64 - 1, choice=choice))
        for prompt in ([5], [6, 7])
        for choice in (0, 1)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 16)


async def test_settings_reach_the_worker_and_neutral_fields_are_accepted(router, worker):
    neutral = {"logprobs": None, "stop": None, "repetition_penalty": 1.0, "echo": False}
    neutral |= {"prompt_logprobs": None, "priority": 0, "spaces_between_special_tokens": True}
    await complete(router, top_k=-1, top_p=0.5, min_tokens=2, stop_token_ids=[9], **neutral)
    await complete(router, top_k=7, ignore_eos=True, max_completion_tokens=3, user="u")
    first, second = worker.submits
    assert (first.sampling.top_k, first.sampling.top_p, first.min_new_tokens) == (0, 0.5, 2)
    assert (first.stop_token_ids, second.stop_token_ids) == ([END_OF_TURN, 9], [])
    assert (second.sampling.top_k, second.max_new_tokens) == (7, 3)
    assert first.sampling.seed != second.sampling.seed


@pytest.mark.parametrize("tokens_per_frame", [1, 3, 6])
async def test_a_stop_string_ends_at_the_same_token_however_tokens_are_framed(
    router, worker, tokenizer, tokens_per_frame
):
    worker.script = tokenizer.encode_prompt("one two three four five six", 99)
    worker.tokens_per_frame, worker.hold_after = tokens_per_frame, 6
    reply = await complete(router, stop="ree fo")
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == ("one two th", "stop")
    assert (choice.token_ids, reply.usage.completion_tokens) == (worker.script[:4], 4)
    await until(lambda: worker.cancels)


async def test_end_of_text_as_the_first_token_gives_an_empty_answer(router, worker):
    worker.script = [END_OF_TURN]
    stream = await router.client.chat.completions.create(model=MODEL, messages=HELLO, stream=True)
    (choice,) = [chunk.choices[0] async for chunk in stream]
    assert (choice.delta.role, choice.delta.content) == ("assistant", "")
    assert choice.finish_reason == "stop"


def text_with(**fields):
    return "/v1/completions", json.dumps({"prompt": "Hi"} | fields)


def chat_with(**fields):
    return "/v1/chat/completions", json.dumps({"messages": HELLO} | fields)


BAD_REQUESTS = [
    (("/v1/completions", '{"prompt": '), 400, None, "not valid JSON"),
    (("/v1/completions", ""), 400, None, "not valid JSON"),
    (("/v1/completions", "[]"), 400, None, "must be a JSON object"),
    (("/v1/completions", "[" * 100_000), 400, None, "not valid JSON"),
    (("/v1/completions", "{}"), 400, "prompt", "required"),
    (text_with(temperature=float("nan")), 400, None, "not valid JSON"),
    (text_with(prompt="\ud800"), 400, None, "not valid JSON"),
    (text_with(max_token=5), 400, "max_token", "did you mean max_tokens?"),
    (text_with(max_tokens=True), 400, "max_tokens", "integer"),
    (text_with(max_tokens=0), 400, "max_tokens", "1 or more"),
    (text_with(max_tokens=10**30), 400, "max_tokens", "integer"),
    (text_with(max_tokens=2048), 400, "max_tokens", "lower max_tokens to 2047"),
    (text_with(max_tokens=1, min_tokens=2), 400, "min_tokens", "more than max_tokens"),
    (text_with(temperature="0"), 400, "temperature", "number"),
    (text_with(temperature=True), 400, "temperature", "number"),
    (text_with(top_p=-1), 400, "top_p", "greater than or equal to 0"),
    (text_with(seed=2**63), 400, "seed", "less than"),
    (text_with(stop=["a" * 257]), 400, "stop[0]", "at most 256 characters"),
    (text_with(stop_token_ids=[49152]), 400, "stop_token_ids", "outside the vocabulary"),
    (
        text_with(stream_options={"includeUsage": 1}),
        400,
        "stream_options.includeUsage",
        "include_usage",
    ),
    (text_with(length_penalty=2), 400, "length_penalty", "set it to 1"),
    (text_with(logprobs=21), 400, "logprobs", "20"),
    (text_with(presence_penalty=3), 400, "presence_penalty", "2"),
    (text_with(logit_bias={"49152": 1}), 400, "logit_bias", "outside the vocabulary"),
    (text_with(logit_bias={"5": 101}), 400, "logit_bias.5", "100"),
    (text_with(prompt=[1] * 2000, n=30, prompt_logprobs=20), 400, "prompt_logprobs", "fewer"),
    (text_with(response_format={"type": "regex"}), 400, "response_format.regex", "required"),
    (text_with(guided_regex="a", guided_json={}), 400, "guided_regex", "only one"),
    (text_with(guided_regex="a", ignore_eos=True), 400, "ignore_eos", "only one"),
    (text_with(guided_json=json.loads('{"a":' * 65 + "1" + "}" * 65)), 400, "guided_json", "64"),
    (text_with(prompt=""), 400, "prompt", "at least 1"),
    (text_with(prompt=[]), 400, "prompt", "at least 1"),
    (text_with(prompt=7), 400, "prompt", "must be a string"),
    (text_with(prompt=[1, True]), 400, "prompt", "integer"),
    (text_with(prompt=[-1]), 400, "prompt", "greater than or equal to 0"),
    (text_with(prompt=[49152]), 400, "prompt", "outside the vocabulary"),
    (text_with(prompt=["a", "b"], n=65), 400, "n", "at most 128"),
    (
        text_with(prompt="word " * 150_000),
        400,
        "prompt",
        "is 2048 tokens, answer included, but the prompt has at least",
    ),
    (text_with(prompt="x" * 2**20), 413, None, "router.maxBodyBytes"),
    (text_with(prompt=[1] * 300_000), 413, None, "fewer or shorter prompts"),
    (text_with(model="gpt-4"), 404, "model", MODEL),
    (chat_with(messages=[]), 400, "messages", "at least 1"),
    (chat_with(messages=["Hi"]), 400, "messages[0]", "JSON object"),
    (
        chat_with(messages=[{"role": "tool", "content": ""}]),
        400,
        "messages[0].tool_call_id",
        "tool",
    ),
    (chat_with(messages=[{"role": "user"}]), 400, "messages[0].content", "required"),
    (chat_with(top_logprobs=2), 400, "top_logprobs", "logprobs"),
    (chat_with(tool_choice="required"), 400, "tool_choice", "not among"),
    (chat_with(chat_template_kwargs={"tools": []}), 400, "chat_template_kwargs", "tools"),
    (
        chat_with(messages=[{"role": "user", "content": [{"type": "image_url"}]}]),
        400,
        "messages[0].content[0].type",
        "not supported",
    ),
    (("/completions", "{}"), 404, None, "no route"),
    (("/health", "{}"), 405, None, "takes GET"),
]


async def test_each_bad_request_gets_an_error_that_names_its_cause(start_router, worker):
    router = await start_router(worker, maxBodyBytes=2**20)
    for (path, body), status, param, words in BAD_REQUESTS:
        response = await router.http.post(path, data=body.encode())
        error = (await response.json())["error"]
        assert (response.status, error["param"]) == (status, param), error
        assert words in error["message"]
        assert (error["type"], Code(error["code"]).meaning.http_status) == (
            "invalid_request_error",
            status,
        )
    assert not worker.submits
    assert (await router.http.post("/v1/completions", data='\ufeff{"prompt": "Hi"}')).ok


async def test_an_oversized_body_of_unstated_length_is_refused(start_router, worker):
    async def pieces():
        for _ in range(4):
            yield b" " * 1000

    router = await start_router(worker, maxBodyBytes=1024)
    assert (await router.http.post("/v1/completions", data=pieces())).status == 413


async def test_large_uploads_are_bounded_in_total_and_keep_no_small_one_out(
    start_router, worker, cleanup, monkeypatch
):
    monkeypatch.setattr(client_io, "LARGEST_BODIES_AT_ONCE", 1)
    monkeypatch.setattr(client_io, "UNCOUNTED_BODY_BYTES", 500)
    router = await start_router(worker, maxBodyBytes=4000)
    path, small = text_with(max_tokens=1)

    async def until_a_large_body_gets(status):
        async with asyncio.timeout(20):
            while (await router.http.post(path, data=small.ljust(4000))).status != status:
                pass

    unfinished = await open_raw(router, cleanup, " " * 3999, length=4000)
    await until_a_large_body_gets(429)
    assert (await router.http.post(path, data=small)).ok
    unfinished.close()
    await until_a_large_body_gets(200)


async def test_a_running_request_keeps_neither_its_body_nor_the_room_for_it(
    start_router, worker, monkeypatch
):
    monkeypatch.setattr(client_io, "LARGEST_BODIES_AT_ONCE", 1)
    router = await start_router(worker, maxBodyBytes=2**20)
    worker.hold_after = 1
    path, body = text_with(stream=True, user="u" * 900_000)
    streams = [await router.http.post(path, data=body.encode()) for _ in range(3)]
    assert [stream.status for stream in streams] == [200] * 3
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is CompletionRequest and each.user]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_workers_error_reaches_the_client_with_its_status_and_words(router, worker, stream):
    worker.on_submit = lambda _: pb.Error(code="invalid_request", message="too odd", param="seed")
    with pytest.raises(openai.BadRequestError, match="too odd") as caught:
        await complete(router, stream=stream)
    assert caught.value.param == "seed"


async def test_a_cut_off_stream_ends_in_an_error_and_never_a_finish_reason(start_router, worker):
    router = await start_router(worker, queueTimeout="50ms")
    worker.hold_after = 1
    stream = await complete(router, stream=True)
    assert (await anext(stream)).choices[0].finish_reason is None
    await worker.server.stop(None)
    with pytest.raises(openai.APIError, match="no decode worker is ready"):
        await anext(stream)
    assert (await router.http.get("/health")).status == 503
    (listed,) = (await (await router.http.get("/status")).json())["workers"]
    assert (listed["state"], listed["pid"]) == ("unavailable", None)


async def test_a_stream_goes_on_unchanged_when_its_worker_dies(start_router, start_worker):
    workers = [await start_worker(), await start_worker()]
    router = await start_router(*workers)
    for worker in workers:
        worker.hold_after = 3
    stream = await complete(router, stream=True, max_tokens=6)
    tokens = []
    while len(tokens) < 3:
        tokens += (await anext(stream)).choices[0].token_ids
    await next(worker for worker in workers if worker.submits).server.stop(None)
    tokens += [token async for chunk in stream for token in chunk.choices[0].token_ids]
    assert tokens == undisturbed([5, 6, 7], 6)
    assert await metric(router, "disagg_migrations_total") == 1
    assert await metric(router, "disagg_workers", role="decode", state="unavailable") == 1


async def test_overflow_gets_429_with_retry_after(start_router, start_worker, cleanup):
    worker = await start_worker(max_batch_size=1)
    worker.hold_after = 0
    router = await start_router(worker, maxQueue=1)
    await open_raw(router, cleanup, '{"prompt": "Hi", "n": 2}')
    await until(lambda: router.dispatcher.waiting)
    with pytest.raises(openai.RateLimitError) as caught:
        await complete(router)
    assert caught.value.response.headers["Retry-After"] == "1"


@pytest.mark.parametrize(("stream", "tokens"), [(False, 2), (True, 0), (True, 2)])
async def test_a_disconnect_cancels_every_choice(router, worker, cleanup, stream, tokens):
    worker.hold_after = tokens
    body = json.dumps({"prompt": "Hi", "n": 2, "stream": stream})
    connection = await open_raw(router, cleanup, body)
    await until(lambda: len(worker.running) == 2)
    connection.close()
    await until(lambda: len(worker.cancels) == 2)
    assert await metric(router, "disagg_requests_total", outcome="cancelled") == 1


async def test_a_client_that_stops_reading_delays_no_one_and_is_cut(
    start_router, start_worker, cleanup, monkeypatch
):
    monkeypatch.setattr(client_io, "WRITE_TIMEOUT_S", 0.2)
    worker = await start_worker(max_seq_len=1 << 30)
    router = await start_router(worker)
    worker.hold_after = 0
    body = {"prompt": "Hi", "stream": True, "max_tokens": 10**8, "return_token_ids": True}
    await open_raw(router, cleanup, json.dumps(body))
    await until(lambda: worker.submits)
    worker.hold_after = None
    while not worker.cancels:
        worker.send(pb.Output(id=worker.submits[0].id, token_ids=[40000] * 50_000))
        assert (await complete(router, max_tokens=1)).choices
    assert worker.cancels == [worker.submits[0].id]


async def test_a_client_that_stops_uploading_gets_408(router, cleanup, monkeypatch):
    monkeypatch.setattr(client_io, "UPLOAD_TIMEOUT_S", 0.05)
    connection = await open_raw(router, cleanup, '{"prompt', length=100)
    assert b" 408 " in await asyncio.get_running_loop().sock_recv(connection, 100)


async def test_a_draining_router_refuses_new_requests_and_finishes_the_others(router, worker):
    worker.hold_after = 1
    stream = await complete(router, stream=True, max_tokens=2)
    await anext(stream)
    draining = asyncio.create_task(router.dispatcher.drain())
    assert (await router.http.get("/health")).status == 503
    with pytest.raises(openai.InternalServerError, match="shutting down"):
        await complete(router)
    assert not draining.done()
    worker.send(pb.Output(id=worker.submits[0].id, token_ids=[9], finish=pb.FINISH_LENGTH))
    assert [chunk.choices[0].finish_reason async for chunk in stream] == ["length"]
    await draining


async def test_status_and_models_describe_the_deployment(router, worker):
    status = await (await router.http.get("/status")).json()
    assert status["state"] == "ready"
    expected = {
        "id": worker.info.incarnation,
        "role": "decode",
        "address": worker.endpoint.address,
        "pid": 4242,
        "state": "ready",
        "device": "cpu",
        "kernels": "reference",
        "transport": "tcp",
        "requests": 0,
        "handoffs": 0,
        "kv": {"total": 64, "free": 60, "cached": 4, "held": 0},
    }
    assert {name: status["workers"][0][name] for name in expected} == expected
    assert [model.id async for model in router.client.models.list()] == [MODEL]
    assert (await router.client.models.retrieve(MODEL)).max_model_len == 2048
    with pytest.raises(openai.NotFoundError):
        await router.client.models.retrieve("other")


async def test_a_wrong_token_is_named_as_the_reason(start_router, worker):
    router = await start_router(worker, token="another")
    await until(lambda: "DISAGG_WORKER_TOKEN" in router.dispatcher.health.detail)
    with pytest.raises(openai.InternalServerError, match="DISAGG_WORKER_TOKEN") as caught:
        await complete(router)
    assert caught.value.status_code == 503
    assert (await router.http.get("/livez")).ok
