"""Log probabilities in the shapes of OpenAI's two routes, and of vLLM's `prompt_logprobs`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.protocols.base import Delta

# JSON has no infinity. This is what OpenAI gives in its place.
LEAST_LOGPROB = -9999.0

# A token, and its entry. The first of a prompt has none.
Scored: TypeAlias = Iterable[tuple[int, pb.Logprobs | None]]


class LogprobFormatter:
    """Formats logprobs. `spelled` includes special tokens' bytes, and `shown` matches the text."""

    def __init__(self, spelled: Mapping[int, bytes], shown: Mapping[int, bytes]) -> None:
        self._spelled = spelled
        self._shown = shown

    def for_chat(self, scored: Scored, top: int) -> dict[str, Any]:
        content = [
            self._described(token, entry.logprob)
            | {"top_logprobs": [self._described(*each) for each in _likeliest(entry, top)]}
            for token, entry in scored
            if entry is not None
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, scored: Scored, top: int, offset: int) -> tuple[dict[str, Any], int]:
        """Returns the legacy logprobs object, and the text offset after these tokens."""
        columns: dict[str, list[Any]] = {
            name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }
        for token, entry in scored:
            columns["tokens"].append(self._name(token))
            columns["text_offset"].append(offset)
            offset += sum(byte & 0xC0 != 0x80 for byte in self._shown[token])
            columns["token_logprobs"].append(entry and _finite(entry.logprob))
            columns["top_logprobs"].append(entry and self._by_name(token, entry, top))
        return columns, offset

    def for_prompt(self, scored: Scored, top: int) -> list[dict[str, Any] | None]:
        return [
            None if entry is None else self._by_id(token, entry, top) for token, entry in scored
        ]

    def _by_name(self, token: int, entry: pb.Logprobs, top: int) -> dict[str, float]:
        named: dict[str, float] = {}
        # Where two tokens are spelled alike, the likelier one stays.
        for each, logprob in (*_likeliest(entry, top), (token, entry.logprob)):
            named.setdefault(self._name(each), _finite(logprob))
        return named

    def _by_id(self, token: int, entry: pb.Logprobs, top: int) -> dict[str, Any]:
        ranks = {each: rank for rank, each in enumerate(entry.top_token_ids, 1)}
        return {
            str(each): {
                "logprob": _finite(logprob),
                "rank": ranks.get(each),
                "decoded_token": self._name(each),
            }
            for each, logprob in ((token, entry.logprob), *_likeliest(entry, top))
        }

    def _described(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = list(self._spelled[token])
        return {"token": self._name(token), "logprob": _finite(logprob), "bytes": spelling}

    def _name(self, token: int) -> str:
        try:
            return self._spelled[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._spelled[token])


def scored_output(delta: Delta) -> Scored:
    return zip(delta.token_ids, delta.logprobs, strict=True)


def scored_prompt(delta: Delta) -> Scored:
    generation = delta.generation
    return zip(generation.request.prompt, (None, *generation.prompt_logprobs), strict=True)


def _likeliest(entry: pb.Logprobs, top: int) -> Iterator[tuple[int, float]]:
    return zip(entry.top_token_ids[:top], entry.top_logprobs, strict=False)


def _finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB
