"""A client that costs far less than `openai`'s, for load on the cores that the server also uses."""

import contextlib
import json

import aiohttp


class RefusedError(Exception):
    def __init__(self, status, message, retry_after=None):
        super().__init__(f"{status}: {message}")
        self.status, self.retry_after = status, retry_after


def body(model, prompt, max_tokens, seed=None):
    """Greedy, unless there is a seed."""
    return {
        "model": str(model),
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0 if seed is None else 0.9,
        "seed": seed,
        "ignore_eos": True,
        "return_token_ids": True,
        "stream": True,
    }


@contextlib.asynccontextmanager
async def connect(deployment):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(deployment.url, connector=connector, timeout=timeout) as http:
        yield http


async def stream(http, request):
    """Yields token ids as they come. Raises RefusedError unless the answer has one real finish."""
    finishes = 0
    async with http.post("/v1/completions", json=request) as response:
        if response.status != 200:
            retry_after = response.headers.get("Retry-After")
            raise RefusedError(response.status, await response.text(), retry_after)
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise RefusedError(200, event["error"]["message"])
            for choice in event["choices"]:
                finishes += choice["finish_reason"] is not None
                for token in choice["token_ids"]:
                    yield token
    if finishes != 1:
        raise RefusedError(200, f"the stream had {finishes} finish reasons")


async def answer(http, request):
    return [token async for token in stream(http, request)]
