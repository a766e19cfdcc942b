"""What one router core can stream, and the delay that it adds, beside a bare loop of writes.

The router is the real process with its default settings, alone on one core. Stand-in workers and
the clients share another. Every client's text is checked.
"""

import asyncio
import json
import multiprocessing
import os
import random
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, cycle, islice
from pathlib import Path
from statistics import median, quantiles
from typing import Any, Literal, NamedTuple, TypeVar

import aiohttp
import orjson
import tokenizers

from benchmarks import router_sockets as sockets
from benchmarks.figures import Finding, Options, Plot, Spread, Table, Target, interleaved
from benchmarks.router_sockets import LOOPBACK, PATIENCE_S, Read
from benchmarks.router_workers import StandIn
from disagg_api import rpc
from disagg_api.open_files import raise_open_file_limit
from disagg_api.sizes import ceil_div

STREAMS = 1000
# Four fifths of a worker's default largest batch.
BATCH = 50
# A step's length varies by this share either way, so the workers drift and their frames collide.
JITTER = 0.1
GOAL = 30_000
# Costs are compared at a rate at which each token has an event of its own.
EASY = 10_000
# More than the router can take. A trial at this rate has twice the tokens of one at GOAL.
FLOOD = 150_000
TRIAL_S = 1.0
FIRST_TOKENS = 100
PROMPT = "Tell me how a river shapes the valley that it runs through, and why it bends. " * 4

T = TypeVar("T")
Route = Literal["chat", "completions", "bare loop"]


class Case(NamedTuple):
    route: Route
    streams: int
    rate: int


@dataclass(frozen=True)
class Trial:
    tokens_per_s: float
    tokens_per_cpu_s: float
    tokens_per_event: float
    median_ms: float
    p99_ms: float


RATES: dict[tuple[Route, int], tuple[int, ...]] = {
    ("chat", STREAMS): (EASY, 2 * EASY, GOAL, FLOOD),
    ("completions", STREAMS): (GOAL, FLOOD),
    ("chat", STREAMS // 10): (EASY // 10, EASY),
    ("bare loop", STREAMS): (EASY, 2 * EASY, GOAL),
}


class Words:
    """The tokens that are text by themselves, as often as Zipf's law has it."""

    def __init__(self, model: Path) -> None:
        tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
        self.texts = tokenizer.decode_batch([[i] for i in range(tokenizer.get_vocab_size())])
        whole = [i for i, text in enumerate(self.texts) if text and "\ufffd" not in text]
        # It ends each trial, so it must not be seen in any other event.
        self.last = max((i for i in whole if self.texts[i].isalpha()), key=self._length)
        self._usual = [i for i in whole if self.texts[self.last] not in self.texts[i]]
        self._weights = list(accumulate(1 / rank for rank, _ in enumerate(self._usual, 1)))

    def draw(self, rng: random.Random, count: int) -> list[int]:
        return [*rng.choices(self._usual, cum_weights=self._weights, k=count - 1), self.last]

    def all_shared_among(self, streams: int) -> list[list[int]]:
        each = ceil_div(len(self._usual), streams)
        tokens = cycle(self._usual)
        return [[*islice(tokens, each), self.last] for _ in range(streams)]

    def _length(self, token: int) -> int:
        return len(self.texts[token])


@dataclass(frozen=True)
class Router:
    pid: int
    port: int
    workers: Sequence[StandIn]

    def cpu_s(self) -> float:
        """Of all its threads. The id is what `clock_getcpuclockid` gives on Linux."""
        return time.clock_gettime((~self.pid << 3) | 2)

    async def until_idle(self) -> None:
        async with asyncio.timeout(PATIENCE_S):
            while any(worker.clients for worker in self.workers):
                await asyncio.sleep(0.02)


class Bench:
    def __init__(
        self, words: Words, routers: dict[int, Router], clients: Executor, floor: Executor
    ) -> None:
        self._words, self._routers, self._clients, self._floor = words, routers, clients, floor
        self._rng = random.Random(0)
        # What the bare loop writes around each token: the bytes of one of the router's events.
        self._sample = b""
        # A router works out a token's text when it first meets it, so its first trial has all.
        self._warm: set[int] = set()

    async def trials(self, route: Route, streams: int, rates: Sequence[int]) -> list[Trial]:
        router = self._routers[streams]
        if route == "bare loop":
            with socket.create_server((LOOPBACK, 0), backlog=streams) as listener:
                await asyncio.gather(
                    _call(self._floor, sockets.accept, listener, streams),
                    _call(
                        self._clients, sockets.connect, listener.getsockname()[1], [b""] * streams
                    ),
                )
        else:
            requests = [_request(route, seed=client, max_tokens=4096) for client in range(streams)]
            await _call(self._clients, sockets.connect, router.port, requests)
        trials = [await self._trial(Case(route, streams, rate)) for rate in rates]
        await _call(self._clients, sockets.hang_up)
        await router.until_idle()
        return trials

    async def first_token_ms(self, route: Route) -> list[float]:
        request, port = _request(route, seed=0, max_tokens=1), self._routers[STREAMS].port
        times = await _call(self._clients, sockets.first_token_times, port, request, FIRST_TOKENS)
        return [1e3 * each for each in times]

    async def _trial(self, case: Case) -> Trial:
        if case.route == "bare loop" or case.streams in self._warm:
            steps = round(min(case.rate, 2 * GOAL) * TRIAL_S / case.streams)
            tokens = [self._words.draw(self._rng, steps) for _ in range(case.streams)]
        else:
            self._warm.add(case.streams)
            tokens = self._words.all_shared_among(case.streams)
        texts = [[self._words.texts[token] for token in own] for own in tokens]
        last_word = self._words.texts[self._words.last].encode()
        listening = _call(self._clients, sockets.listen_for, last_word)
        if case.route == "bare loop":
            sent, cpu_s = await self._write_bare(case, texts)
            reads = await listening
        else:
            router = self._routers[case.streams]
            cpu_s = -router.cpu_s()
            sent = await self._send_frames(case, tokens)
            reads = await listening
            cpu_s += router.cpu_s()
        if case.route == "chat":
            self._sample = reads[0][2].split(b"\r\n")[1]
        delays_ms, events = _delays_ms(reads, sent, texts)
        count = len(delays_ms)
        return Trial(
            tokens_per_s=count / (reads[-1][0] - min(times[0] for times in sent)),
            tokens_per_cpu_s=count / cpu_s,
            tokens_per_event=count / events,
            median_ms=median(delays_ms),
            p99_ms=_p99(delays_ms),
        )

    async def _send_frames(self, case: Case, tokens: list[list[int]]) -> list[list[float]]:
        """Returns when each client's tokens were sent."""
        workers = self._routers[case.streams].workers
        frames = [worker.frames(tokens) for worker in workers]
        due = self._timetable(case, len(tokens[0]), lead_s=0.05)
        sent = await asyncio.gather(*map(StandIn.send, workers, frames, due))
        by_client = {c: t for w, t in zip(workers, sent, strict=True) for c in w.clients.values()}
        return [by_client[client] for client in range(case.streams)]

    async def _write_bare(
        self, case: Case, texts: list[list[str]]
    ) -> tuple[list[list[float]], float]:
        event = orjson.loads(self._sample.removeprefix(b"data: "))

        def chunk(text: str) -> bytes:
            event["choices"][0]["delta"]["content"] = text
            data = b"data: %b\n\n" % orjson.dumps(event)
            return b"%x\r\n%b\r\n" % (len(data), data)

        chunks = [list(map(chunk, own)) for own in texts]
        due = self._timetable(case, len(texts[0]), lead_s=0.25)
        cpu_s = await _call(self._floor, sockets.write_on_time, due, chunks)
        return [due[client % len(due)] for client in range(case.streams)], cpu_s

    def _timetable(self, case: Case, steps: int, lead_s: float) -> list[list[float]]:
        """When each worker ends each step."""
        step_s, start, rng = case.streams / case.rate, time.monotonic() + lead_s, self._rng
        return [
            list(
                accumulate(
                    (step_s * rng.uniform(1 - JITTER, 1 + JITTER) for _ in range(steps - 1)),
                    initial=start + step_s * rng.random(),
                )
            )
            for _ in range(case.streams // BATCH)
        ]


def _call(process: Executor, work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    return asyncio.wrap_future(process.submit(work, *arguments))


def _request(route: Route, **fields: int) -> bytes:
    path, prompt = "/v1/completions", dict[str, Any](prompt=PROMPT)
    if route == "chat":
        path, prompt = "/v1/chat/completions", {"messages": [{"role": "user", "content": PROMPT}]}
    body = orjson.dumps(prompt | fields | {"stream": True})
    head = f"POST {path} HTTP/1.1\r\nHost: bench\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def _delays_ms(
    reads: Sequence[Read], sent: Sequence[Sequence[float]], texts: Sequence[Sequence[str]]
) -> tuple[list[float], int]:
    """Each token's delay, and how many events there were. Raises if any text is wrong."""
    delays, events = [], 0
    unread: dict[int, bytes] = defaultdict(bytes)
    steps = [0] * len(texts)
    for at, client, data in reads:
        *whole, unread[client] = (unread[client] + data).split(b"\n\n")
        for event in (each for each in whole if b"data: " in each):
            (choice,) = orjson.loads(event.partition(b"data: ")[2])["choices"]
            text = choice["delta"]["content"] if "delta" in choice else choice["text"]
            events += 1
            while text:
                expected = texts[client][steps[client]]
                if not text.startswith(expected):
                    raise RuntimeError(f"client {client} got {text!r} in place of {expected!r}")
                text = text[len(expected) :]
                delays.append(1e3 * (at - sent[client][steps[client]]))
                steps[client] += 1
    if steps != list(map(len, texts)):
        raise RuntimeError("some tokens did not arrive")
    return delays, events


def _p99(values: Sequence[float]) -> float:
    return quantiles(values, n=100, method="inclusive")[-1]


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


@asynccontextmanager
async def _router(model: Path, streams: int, first_token: int, core: int) -> AsyncIterator[Router]:
    token, port = secrets.token_hex(), _free_port()
    workers = [StandIn(f"w{number}", BATCH, first_token) for number in range(streams // BATCH)]
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        spec = {
            "model": {"name": str(model), "servedName": "org/model"},
            "prefill": {"replicas": 0},
        }
        kind = {"apiVersion": "serving.disagg.dev/v1alpha1", "kind": "DisaggDeployment"}
        manifest, log = folder / "spec.json", folder / "log"
        manifest.write_text(json.dumps(kind | {"metadata": {"name": "bench"}, "spec": spec}))
        command = [sys.executable, "-m", "disagg_cli", "router", f"-f{manifest}", f"--port={port}"]
        for worker in workers:
            server = rpc.create_server(worker, token, LOOPBACK, worker_port := _free_port())
            await server.start()
            stack.push_async_callback(server.stop, None)
            command.append(f"--worker=decode={LOOPBACK}:{worker_port}")
        process = subprocess.Popen(
            ["taskset", "--cpu-list", str(core), *command],
            env=os.environ | {rpc.TOKEN_VARIABLE: token},
            stderr=stack.enter_context(log.open("w")),
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        async with aiohttp.ClientSession() as http, asyncio.timeout(PATIENCE_S):
            while not await _is_ready(http, port):
                if process.poll() is not None:
                    raise RuntimeError(f"the router has ended: {log.read_text()}")
                await asyncio.sleep(0.1)
        yield Router(process.pid, port, workers)


async def _is_ready(http: aiohttp.ClientSession, port: int) -> bool:
    with suppress(aiohttp.ClientError):
        async with http.get(f"http://{LOOPBACK}:{port}/health") as response:
            return response.ok
    return False


def _process_on(core: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), sockets.prepare, (core,))


@asynccontextmanager
async def _bench(model: Path, router_core: int, other_core: int) -> AsyncIterator[Bench]:
    words = Words(model)
    async with AsyncExitStack() as stack:
        clients = stack.enter_context(_process_on(other_core))
        floor = stack.enter_context(_process_on(router_core))
        routers = {
            streams: await stack.enter_async_context(
                _router(model, streams, words.last, router_core)
            )
            for streams in {streams for _, streams in RATES}
        }
        yield Bench(words, routers, clients, floor)


def _measure(options: Options) -> tuple[dict[Case, list[Trial]], dict[str, list[list[float]]]]:
    other_core, *_, router_core = sorted(os.sched_getaffinity(0))
    raise_open_file_limit()
    sockets.prepare(other_core)
    with asyncio.Runner() as runner, ExitStack() as stack:
        opening = _bench(next(iter(options.models.values())), router_core, other_core)
        bench = runner.run(opening.__aenter__())
        stack.callback(lambda: runner.run(opening.__aexit__(None, None, None)))

        def trials(route: Route, streams: int) -> Callable[[], list[Trial]]:
            return lambda: runner.run(bench.trials(route, streams, RATES[route, streams]))

        def first_tokens(route: Route) -> Callable[[], list[float]]:
            return lambda: runner.run(bench.first_token_ms(route))

        for streams in (STREAMS, STREAMS // 10):
            runner.run(bench.trials("chat", streams, [FLOOD]))
        rounds = interleaved(options.rounds, {str(group): trials(*group) for group in RATES})
        routes: list[Route] = ["chat", "completions"]
        firsts = interleaved(options.rounds, {route: first_tokens(route) for route in routes})
    return {
        Case(*group, rate): [each[index] for each in rounds[str(group)]]
        for group, rates in RATES.items()
        for index, rate in enumerate(rates)
    }, firsts


def run(options: Options) -> Iterator[Finding]:
    trials, firsts = _measure(options)

    def spread(case: Case, figure: str) -> Spread:
        return Spread.of(getattr(trial, figure) for trial in trials[case])

    routes: list[Route] = ["chat", "completions"]
    for route in routes:
        most = spread(Case(route, STREAMS, FLOOD), "tokens_per_s")
        yield Target(
            f"Router core flooded, {route}, 1,000 streams", most, "at least", GOAL, "tokens/s"
        )
        delay = spread(Case(route, STREAMS, GOAL), "median_ms")
        yield Target(
            f"Router's median delay at 30,000 tokens/s, {route}", delay, "at most", 2, "ms"
        )
    few, many = (
        spread(Case("chat", STREAMS // scale, EASY // scale), "tokens_per_cpu_s")
        for scale in (10, 1)
    )
    yield Target(
        "Router's cost of a token, 1,000 streams against 100 at the same pace",
        few / many,
        "at most",
        1,
    )
    columns = {
        "Tokens/s": "tokens_per_s",
        "Tokens per CPU-second": "tokens_per_cpu_s",
        "Tokens per event": "tokens_per_event",
        "Median delay, ms": "median_ms",
        "p99 delay, ms": "p99_ms",
    }
    yield Table(
        "Streaming on one core. A token's delay runs from its frame to the client's read.",
        ["Route", "Streams", "Offered tokens/s", *columns],
        [[*case, *(spread(case, figure) for figure in columns.values())] for case in trials],
    )
    yield Table(
        "Time to the first token through an idle router, from a worker that answers at once.",
        ["Route", "Median, ms", "p99, ms"],
        [
            [route, Spread.of(map(median, times)), Spread.of(map(_p99, times))]
            for route, times in firsts.items()
        ],
    )
    lines: list[Route] = ["chat", "bare loop"]
    yield Plot(
        "router-delay",
        "A token's delay, over 1,000 streams",
        "Tokens/s",
        "ms",
        {
            f"{route}, {name}": {
                float(rate): spread(Case(route, STREAMS, rate), f"{name}_ms")
                for rate in RATES["bare loop", STREAMS]
            }
            for route in lines
            for name in ("median", "p99")
        },
        log_y=True,
    )
