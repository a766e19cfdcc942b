"""Sends one request to an OpenAI server, and notes when each part of the answer came."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import orjson
from aiohttp.http_exceptions import LineTooLong

from disagg_cli.bench.workload import Request, as_ids, as_text
from disagg_cli.client import DONE, error_words, read_event
from disagg_cli.failure import CommandError

# An event with prompt logprobs is large. aiohttp takes lines of twice its buffer.
MAX_EVENT_BYTES = 16 << 20
MAX_ERROR_BYTES = 1 << 16
MAX_ERROR_CHARS = 300
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass(slots=True)
class Result:
    """One request's outcome, with times from `time.perf_counter`."""

    wanted_tokens: int
    sent_at: float
    # How long after it was due it was sent.
    late_s: float = 0.0
    chunks_at: list[float] = field(default_factory=list)
    ended_at: float = 0.0
    # As the server counts them, if it says.
    usage: Mapping[str, int] = field(default_factory=dict)
    error: str | None = None

    @property
    def output_tokens(self) -> int:
        return self.usage.get("completion_tokens", len(self.chunks_at))


@dataclass(frozen=True, slots=True)
class Target:
    http: aiohttp.ClientSession
    url: str
    model: str | None
    chat: bool = False
    # The vocabulary size. If it is set, prompts are sent as token ids.
    vocabulary: int | None = None
    extra: dict[str, Any] = field(default_factory=dict)

    async def ask(self, request: Request) -> Result:
        route = "chat/completions" if self.chat else "completions"
        body = orjson.dumps(self._body(request))
        headers = {"Content-Type": "application/json"}
        result = Result(request.output_tokens, time.perf_counter())
        try:
            async with self.http.post(
                f"{self.url}/v1/{route}",
                data=body,
                headers=headers,
                read_bufsize=MAX_EVENT_BYTES // 2,
            ) as reply:
                if reply.status == 200:
                    await _read_events(reply, result)
                else:
                    words = error_words(await reply.content.read(MAX_ERROR_BYTES))
                    result.error = f"HTTP {reply.status}: {words or reply.reason}"
        except (aiohttp.ClientError, OSError) as error:
            result.error = str(error) or type(error).__name__
        except CommandError as error:
            result.error = error.message
        except LineTooLong:
            result.error = f"a chunk has over {MAX_EVENT_BYTES >> 20} MiB"
        except (ValueError, LookupError, TypeError, AttributeError):
            result.error = "the reply is not a stream of OpenAI's chunks"
        result.ended_at = time.perf_counter()
        result.error = result.error and result.error[:MAX_ERROR_CHARS]
        return result

    def _body(self, request: Request) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.extra.get("ignore_eos", True):
            # After EOS a model often repeats it, and a token with no text could not be timed.
            body |= {"ignore_eos": True, "skip_special_tokens": False}
        if self.chat:
            body["messages"] = [{"role": "user", "content": as_text(request.prompt)}]
        elif self.vocabulary is None or isinstance(request.prompt, str):
            body["prompt"] = as_text(request.prompt)
        else:
            body["prompt"] = as_ids(request.prompt, self.vocabulary)
        return {key: value for key, value in (body | self.extra).items() if value is not None}


async def _read_events(reply: aiohttp.ClientResponse, result: Result) -> None:
    finished = False
    async for line in reply.content:
        now, event = time.perf_counter(), read_event(line, orjson.loads)
        if event is None or event is DONE:
            continue
        if usage := event.get("usage"):
            result.usage = _counts(usage)
        for choice in event.get("choices") or ():
            finished |= bool(choice.get("finish_reason"))
            if _has_tokens(choice) or (finished and not result.chunks_at):
                result.chunks_at.append(now)
    if not finished:
        result.error = "the stream ended with no finish reason"


def _has_tokens(choice: Mapping[str, Any]) -> bool:
    """Whether a chunk has output. Some servers send a role-only first or an empty last one."""
    delta = choice.get("delta") or {}
    return bool(choice.get("text") or any(map(delta.get, _TEXT_FIELDS)))


def _counts(usage: Mapping[str, Any]) -> dict[str, int]:
    flat = {**usage, **(usage.get("prompt_tokens_details") or {})}
    names = ("prompt_tokens", "cached_tokens", "completion_tokens")
    return {name: int(flat[name]) for name in names if flat.get(name) is not None}
