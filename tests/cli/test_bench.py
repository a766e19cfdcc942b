"""`disagg bench`: its arithmetic, its workloads, and another maker's server."""

import json
import statistics
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest

from disagg_api.errors import ConfigError
from disagg_api.model_files import fetch
from disagg_cli.bench import target
from disagg_cli.bench.summary import Slo, summarize
from disagg_cli.bench.target import Result
from disagg_cli.bench.trace import read_trace
from disagg_cli.bench.workload import Synthetic, as_ids, as_text
from disagg_router.text.tokenizer import Tokenizer
from tests.support.models import REAL_MODEL

TRACE = [
    {"timestamp": 1200, "input_length": 700, "output_length": 3, "hash_ids": [4, 6]},
    {"timestamp": 1000, "input_length": 520, "output_length": 2, "hash_ids": [4, 5]},
    {"timestamp": 1400, "text_input": "é\u2028", "output_length": 1},
]


def result(sent_at, chunks_at, tokens=None, **more):
    usage = {"completion_tokens": tokens or len(chunks_at), "prompt_tokens": 10}
    ended_at = max(chunks_at, default=sent_at)
    return Result(
        len(chunks_at), sent_at, chunks_at=chunks_at, ended_at=ended_at, usage=usage, **more
    )


def test_the_figures_of_known_times():
    results = [
        result(0, [1, 2, 3]),
        result(0, [3, 3.5, 4], tokens=5),
        result(1, [2, 10]),
        result(2, [], error="HTTP 429"),
    ]
    summary = summarize(results, Slo(first_token_s=2, per_token_s=1))
    assert (summary["requests_per_s"], summary["output_tokens_per_s"]) == (0.3, 1)
    assert (summary["first_token_s"]["p50"], summary["first_token_s"]["max"]) == (1, 3)
    assert (summary["between_chunks_s"]["mean"], summary["per_token_s"]["p50"]) == (2.2, 1)
    assert summary["tokens_per_s_per_user"]["max"] == 4
    assert (summary["goodput_per_s"], summary["slo_met"]) == (0.1, 0.25)
    assert summary["errors"] == {"HTTP 429": 1}


def test_a_full_batch_s_rate_leaves_out_the_time_when_some_wait():
    wave = [result(0, [1, 5, 6, 7, 8]), result(0, [5, 6, 7, 8, 20])]
    assert summarize(wave, Slo(), wave=2)["full_batch_tokens_per_s"] == 2


def test_words_are_one_token_each_and_only_the_prefixes_are_shared():
    shape = Synthetic(
        input_tokens=range(90, 111), output_tokens=range(1, 2), shared_prefix=40, prefixes=3
    )
    requests = list(shape.requests(2000, 50, "seed"))
    tokenizer = Tokenizer(fetch(REAL_MODEL, None, weights=False))
    prompts = [tuple(tokenizer.encode_prompt(as_text(r.prompt), 999)) for r in requests[:60]]
    assert list(map(len, prompts)) == [len(as_ids(r.prompt, 100)) for r in requests[:60]]
    assert [len({prompt[:end] for prompt in prompts}) for end in (40, 44)] == [3, 60]
    gaps = [later.due_s - earlier.due_s for earlier, later in pairwise(requests)]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.02, 0.02), rel=0.1)


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r"), ("utf-16-le", "\r\n")],
)
def test_a_trace_is_replayed_in_order_with_its_shared_blocks(tmp_path, encoding, newline):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(
        newline.join(json.dumps(x, ensure_ascii=False) for x in TRACE).encode(encoding)
    )
    first, second, third = read_trace(path, 2, "seed")
    assert [request.due_s for request in (first, second, third)] == [0, 0.1, 0.2]
    short, long = as_ids(first.prompt, 9999), as_ids(second.prompt, 9999)
    assert (len(short), len(long), short[:512]) == (520, 700, long[:512])
    assert short[512:] != long[512:520]
    assert third.prompt == "é\u2028"


def test_a_trace_in_a_windows_code_page_is_refused_with_the_fix(tmp_path):
    text = "\n".join(json.dumps(line, ensure_ascii=False) for line in TRACE)
    (tmp_path / "trace").write_bytes(text.encode("cp1252", "ignore"))
    with pytest.raises(ConfigError, match=r"line \d: this is not Unicode text; save it as UTF-8"):
        read_trace(tmp_path / "trace", 1, "seed")


def test_a_trace_with_smaller_blocks_is_not_replayed_with_the_wrong_sharing(tmp_path):
    (tmp_path / "trace").write_text(json.dumps(TRACE[0] | {"input_length": 512}))
    with pytest.raises(ConfigError, match="line 1: hash_ids has too many"):
        read_trace(tmp_path / "trace", 1, "seed")


@pytest.fixture
def server():
    """It opens with the role, comments, gives no usage, and fails a request for 13 tokens."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, json.dumps({"data": [{"id": "theirs"}]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            bodies.append(body)
            if body["max_tokens"] == 13:
                return self.answer(429, '{"error": {"message": "too\\u001b[2J many"}}')
            choices = [{"delta": {"role": "assistant"}}]
            choices += [{"delta": {"content": "x" * body.get("width", 1)}}] * body["max_tokens"]
            choices += [{"delta": {}, "finish_reason": "length"}] * (body["max_tokens"] != 14)
            events = (f"data: {json.dumps({'choices': [choice]})}\r\n\r\n" for choice in choices)
            return self.answer(200, f": ping\n\n{''.join(events)}data: [DONE]\n\n")

        def answer(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"--url=127.0.0.1:{http.server_port}", bodies
        http.shutdown()


def test_a_sweep_of_another_server_gives_a_table_json_and_a_plot(disagg, server, tmp_path):
    url, bodies = server
    outputs = (f"--json={tmp_path}/a.json", f"--plot={tmp_path}/a.svg", "--slo-first-token=1h")
    load = ("--chat", "--concurrency=1,3", "--requests=5", "--output-tokens=4")
    ran = disagg("bench", url, *load, *outputs, '--extra={"ignore_eos": null, "top_p": 0.5}')
    assert ran.exit_code == 0, ran.output
    assert "Goodput" in ran.stdout
    assert "5 requests had no usage" in ran.stderr
    runs = json.loads((tmp_path / "a.json").read_text())["runs"]
    assert {name: (run["output_tokens"], run["slo_met"]) for name, run in runs.items()} == {
        "concurrency 1": (20, 1),
        "concurrency 3": (20, 1),
    }
    assert "concurrency 3" in (tmp_path / "a.svg").read_text()
    assert len({body["messages"][0]["content"] for body in bodies}) == 12
    assert {(body["model"], body["top_p"]) for body in bodies} == {("theirs", 0.5)}
    assert not {"ignore_eos", "skip_special_tokens"} & bodies[0].keys()


def test_every_token_is_to_have_text_and_a_chunk_may_be_large(disagg, server, monkeypatch):
    url, bodies = server
    options = (url, "--requests=1", "--output-tokens=1", '--extra={"width": 600000}')
    assert disagg("bench", *options).exit_code == 0
    assert (bodies[0]["ignore_eos"], bodies[0]["skip_special_tokens"]) == (True, False)
    monkeypatch.setattr(target, "MAX_EVENT_BYTES", 1 << 18)
    assert "failed: a chunk has over" in disagg("bench", *options).stderr


def test_failures_are_counted_and_named(disagg, server, tmp_path):
    lines = [{"timestamp": 0, "input_length": 1, "output_length": n} for n in (12, 13, 14)]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    ran = disagg("bench", server[0], f"--trace={tmp_path}/trace")
    assert (ran.exit_code, "3 (2)" in ran.stdout) == (1, True)
    assert "HTTP 429: too\\x1b[2J many" in ran.stderr
    assert "no finish reason" in ran.stderr
    ran = disagg("bench", server[0], "--output-tokens=13", "--rate=1")
    assert "the first request failed: HTTP 429" in ran.stderr
    assert len(server[1]) == 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--rate=1 --concurrency=2", "--concurrency has no effect"),
        ("--only=prefill --output-tokens=5", "--output-tokens has no effect"),
        ("--rate=nan", "numbers from"),
        ("--input-tokens=9:3", "a range"),
        ("--shared-prefix=256", "shorter"),
        ('--extra={"n":2}', "figures would be wrong"),
        ('--extra={"user":"\\ud800"}', "a JSON object"),
        ("--speed=2", "needs --trace"),
        ("--slo-per-token=50", "a unit"),
        ("--json=/nowhere/a.json", "cannot write"),
        ("--plot=a.txt", ".svg"),
        (f"--trace={__file__}", "line 1"),
    ],
)
def test_a_mistake_is_named_before_any_request(disagg, server, arguments, words):
    ran = disagg("bench", server[0], *arguments.split())
    assert (ran.exit_code, server[1]) == (2, [])
    assert words in ran.stderr
