"""The path of a stream's later tokens, on which no task wakes."""

import asyncio
import functools
import json
import socket
from types import SimpleNamespace

import openai
import pytest
import uvloop

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.processing import flusher
from disagg_router.protocols.openai import OpenAIFormatter
from disagg_router.telemetry.chunks import ChunkCounts
from disagg_router.text.tokenizer import Tokenizer
from tests.router.scripted import make_spec, undisturbed
from tests.router.test_http import END_OF_TURN, HELLO, complete, metric
from tests.support.polling import until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

AWKWARD = 'a "b" \\ %s \0 \n 你好👩 c'


async def events(router, path, **body):
    response = await router.http.post(path, json=body | {"stream": True})
    *payloads, done, _ = (await response.text()).split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(payload.removeprefix("data: ")) for payload in payloads]


@pytest.mark.parametrize("n", [1, 3])
async def test_each_chunk_has_the_same_shape_and_its_own_choice_s_text(
    start_router, worker, model_folder, n
):
    tokenizer = Tokenizer(model_folder, make_spec(reasoning="think").router)
    router = await start_router(worker, tokenizer=tokenizer)
    text = f"<think>{AWKWARD}</think>{AWKWARD}"
    worker.script, worker.step_s = [*tokenizer.encode_prompt(text, 99), END_OF_TURN], 0.001
    chunks = await events(router, "/v1/chat/completions", messages=HELLO, n=n)
    assert all(chunk | {"choices": []} == chunks[0] | {"choices": []} for chunk in chunks)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    for index in range(n):
        *own, last = [choice for choice in choices if choice["index"] == index]
        assert {tuple(choice) for choice in own} == {
            ("index", "delta", "logprobs", "finish_reason")
        }
        for part in ("reasoning", "reasoning_content", "content"):
            assert "".join(each["delta"].get(part) or "" for each in (*own, last)) == AWKWARD


async def test_a_stop_string_in_mid_stream_ends_it_and_frees_the_worker(router, worker, tokenizer):
    worker.script = tokenizer.encode_prompt("one two three four five six", 99)
    worker.step_s, worker.hold_after = 0.002, 6
    options = {"continuous_usage_stats": True}
    chunks = await events(
        router, "/v1/completions", prompt="Hi", stop="ree fo", stream_options=options
    )
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "one two th"
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert (counts, counts[-1]) == (sorted(set(counts)), 4)
    await until(lambda: worker.cancels)
    assert await metric(router, "disagg_generation_tokens_total") == 4


async def test_a_bug_on_the_way_ends_only_its_own_stream(router, worker, monkeypatch):
    worker.hold_after = 1
    unlucky, bystander = [await complete(router, stream=True, max_tokens=3) for _ in range(2)]
    await anext(unlucky), await anext(bystander)
    monkeypatch.setattr(OpenAIFormatter, "_choice", failing_on(7, OpenAIFormatter._choice))
    first, second = (submit.id for submit in worker.submits)
    worker.send(pb.Output(id=first, token_ids=[7]), pb.Output(id=second, token_ids=[8]))
    with pytest.raises(openai.APIError, match="failed with ZeroDivisionError"):
        await anext(unlucky)
    assert (await anext(bystander)).choices[0].token_ids == [8]
    await until(lambda: worker.cancels == [first])


def failing_on(token, format_):
    return lambda reply, delta: 1 / 0 if token in delta.token_ids else format_(reply, delta)


async def test_a_chunk_larger_than_one_write_arrives_whole(start_router, start_worker):
    worker = await start_worker(max_seq_len=1 << 20)
    router, worker.hold_after, many = await start_router(worker), 1, [40000] * 50_000
    stream = await complete(router, stream=True, max_tokens=10**5)
    await anext(stream)
    worker.send(pb.Output(id=worker.submits[0].id, token_ids=many))
    assert (await anext(stream)).choices[0].token_ids == many


async def test_http_1_0_gets_its_events_unchunked(router, worker):
    worker.step_s = 0.001
    body = json.dumps({"prompt": [5], "stream": True, "temperature": 0, "return_token_ids": True})
    reader, writer = await asyncio.open_connection("127.0.0.1", router.port)
    head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\n\r\n{body}".encode())
    *payloads, _, _ = (await reader.readuntil(b"[DONE]\n\n")).split(b"\r\n\r\n")[1].split(b"\n\n")
    writer.close()
    chunks = [json.loads(payload.removeprefix(b"data: ")) for payload in payloads]
    assert [t for chunk in chunks for t in chunk["choices"][0]["token_ids"]] == undisturbed([5], 16)


@pytest.mark.parametrize(
    ("round_s", "reading_s", "pause_s"),
    [(0.001, 1, 0), (0.1, 0, 0.001), (0.1, 0.003, 0.004), (0.1, 1, 0.05)],
)
def test_after_a_long_round_the_flusher_pauses_while_frames_are_read(
    monkeypatch, round_s, reading_s, pause_s
):
    drained_at, timers = [], []
    clock = SimpleNamespace(now=0, cpu=0)
    clock.monotonic, clock.process_time = lambda: clock.now, lambda: clock.cpu

    class Stream:
        def drain(self, now):
            drained_at.append(now)
            clock.cpu += round_s

    loop = SimpleNamespace(call_later=lambda *timer: timers.append(timer))
    loop.call_soon = functools.partial(loop.call_later, 0)
    monkeypatch.setattr(flusher, "time", clock)
    monkeypatch.setattr(flusher, "asyncio", SimpleNamespace(get_running_loop=lambda: loop))
    stream, one_flusher = Stream(), flusher.StreamFlusher(lambda: None)
    for _ in range(2):
        one_flusher.add(stream), one_flusher.add(stream)
        while timers:
            delay_s, ring, *arguments = timers.pop()
            clock.cpu += delay_s * (clock.now < reading_s)
            clock.now = round(clock.now + delay_s, 6)
            ring(*arguments)
    assert drained_at == [0, pause_s]


def test_gaps_between_chunks_are_all_counted_once():
    counts = ChunkCounts()
    for gap_s in [10.5, 30, 1000] * 700:
        counts.tokens += 2
        counts.gaps_s.append(gap_s)
        counts.compact()
    assert len(counts.gaps_s) < 1000
    for _ in range(2):
        samples = {
            sample.labels.get("le", sample.name): sample.value
            for family in counts.collect()
            for sample in family.samples
        }
        assert [samples[bound] for bound in ("10.0", "320.0", "+Inf")] == [0, 1400, 2100]
        assert samples["disagg_generation_tokens_total"] == 4200
        assert samples["disagg_inter_token_latency_seconds_sum"] == 728_350


def test_a_closed_connection_keeps_no_other_from_its_bytes():
    async def main():
        loop, pairs = asyncio.get_running_loop(), [socket.socketpair() for _ in range(2)]
        closed, sound = [
            (await loop.create_connection(asyncio.Protocol, sock=ours))[0] for ours, _ in pairs
        ]
        closed.abort()
        await asyncio.sleep(0)
        flusher._flush([SimpleNamespace(drain=lambda _, t=t: (t, b"a")) for t in (closed, sound)])
        sound.close()
        return [theirs for _, theirs in pairs]

    first, second = uvloop.run(main())
    with first, second:
        assert (first.recv(9), second.recv(9)) == (b"", b"a")
