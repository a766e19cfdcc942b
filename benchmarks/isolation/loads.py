"""The greedy loads, and how a body is sent. No two prompts share a prefix."""

import asyncio
import io
import random
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import orjson

Body = dict[str, Any]

_random = random.Random(0)


def prompt(tokens: int, answer_tokens: int = 1) -> Body:
    ids = [_random.randrange(100, 40_000) for _ in range(tokens)]
    return {"prompt": ids, "max_tokens": answer_tokens, "ignore_eos": True}


def chat(text: str, answer_tokens: int, **fields: Any) -> Body:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": answer_tokens, **fields}


def many_choices(answer_tokens: int) -> Body:
    return chat(f"Tell story {_random.random()}", answer_tokens, n=128, ignore_eos=True)


def words(size_bytes: int) -> str:
    return "".join(_random.choices(["the ", "quick ", "brown ", "foxes "], k=size_bytes // 6))


def truncated_prompts() -> Body:
    prompts = [words(60_000) for _ in range(128)]
    return {"prompt": prompts, "truncate_prompt_tokens": 16, "max_tokens": 1}


def slow_regex() -> Body:
    return chat("Hello", 1, guided_regex="a?" * _random.randrange(30_000, 31_000))


def encoded(body: Body) -> tuple[str, bytes]:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions", orjson.dumps(body)


def session(url: str) -> aiohttp.ClientSession:
    unlimited = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(url, connector=unlimited, timeout=aiohttp.ClientTimeout())


async def post(http: aiohttp.ClientSession, path: str, data: bytes) -> tuple[int, Body]:
    async with http.post(path, data=io.BytesIO(data)) as response:
        return response.status, orjson.loads(await response.read())


async def chunk_times(http: aiohttp.ClientSession, body: Body) -> AsyncIterator[float]:
    path, data = encoded(body | {"stream": True})
    async with http.post(path, data=data) as response:
        if response.status != 200:
            raise SystemExit(f"a request failed: {await response.text()}")
        async for line in response.content:
            if line.startswith(b'data: {"error'):
                raise SystemExit(f"a request failed: {line!r}")
            if line.startswith(b"data: {"):
                yield time.monotonic()


async def until_idle(http: aiohttp.ClientSession) -> None:
    while True:
        async with http.get("/status") as response:
            status = await response.json()
        if not status["waiting"] and not any(w["kv"]["held"] for w in status["workers"]):
            return
        await asyncio.sleep(0.1)
