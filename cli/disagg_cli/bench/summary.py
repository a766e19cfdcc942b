"""A run's figures, from its requests' times."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from disagg_cli.bench.target import Result

PERCENTILES = (50, 90, 99)
MAX_ERROR_KINDS = 5
# A client that sends later than this is itself a bottleneck.
LATE_S = 0.05


class Slo(NamedTuple):
    first_token_s: float | None = None
    per_token_s: float | None = None

    def is_met_by(self, result: Result) -> bool:
        pairs = zip((first_token_s(result), per_token_s(result)), self, strict=True)
        return all(took is None or limit is None or took <= limit for took, limit in pairs)


def first_token_s(result: Result) -> float:
    return result.chunks_at[0] - result.sent_at


def per_token_s(result: Result) -> float | None:
    """Returns the time per output token (TPOT), or None if all tokens came at once."""
    took_s, further = result.chunks_at[-1] - result.chunks_at[0], result.output_tokens - 1
    return took_s / further if took_s > 0 and further > 0 else None


def samples(results: Sequence[Result]) -> dict[str, list[float]]:
    """Collects each metric's values from the requests that succeeded."""
    good = [result for result in results if not result.error]
    paces = [pace for pace in map(per_token_s, good) if pace]
    return {
        "first_token_s": [first_token_s(result) for result in good],
        "between_chunks_s": [b - a for result in good for a, b in pairwise(result.chunks_at)],
        "per_token_s": paces,
        "request_s": [result.ended_at - result.sent_at for result in good],
        "tokens_per_s_per_user": [1 / pace for pace in paces],
    }


def summarize(results: Sequence[Result], slo: Slo, wave: int | None = None) -> dict[str, Any]:
    good = [result for result in results if not result.error]
    took_s = max(r.ended_at for r in results) - min(r.sent_at for r in results)
    output_tokens = sum(result.output_tokens for result in good)
    prompt_tokens = sum(result.usage.get("prompt_tokens", 0) for result in good)
    summary = {
        "requests": len(results),
        "failed": len(results) - len(good),
        "errors": dict(Counter(r.error for r in results if r.error).most_common(MAX_ERROR_KINDS)),
        "duration_s": took_s,
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(result.usage.get("cached_tokens", 0) for result in good),
        "output_tokens": output_tokens,
        "requests_per_s": len(good) / took_s,
        "prompt_tokens_per_s": prompt_tokens / took_s,
        "output_tokens_per_s": output_tokens / took_s,
        **{name: _spread(values) for name, values in samples(results).items()},
        "warnings": _warnings(good),
    }
    if any(slo):
        met = sum(map(slo.is_met_by, good))
        summary |= {"goodput_per_s": met / took_s, "slo_met": met / len(results)}
    if wave is not None:
        summary["full_batch_tokens_per_s"] = _full_batch_rate(results, wave)
    return summary


def _spread(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    cuts = zip(PERCENTILES, np.percentile(values, PERCENTILES).tolist(), strict=True)
    return {"mean": float(np.mean(values)), **{f"p{p}": cut for p, cut in cuts}, "max": max(values)}


def _full_batch_rate(results: Sequence[Result], size: int) -> float | None:
    """Measures tokens per second only while every request of a wave is decoding."""
    tokens = seconds = 0.0
    for first in range(0, len(results) - size + 1, size):
        wave = results[first : first + size]
        if any(result.error for result in wave):
            continue
        start, end = max(r.chunks_at[0] for r in wave), min(r.chunks_at[-1] for r in wave)
        if start >= end:
            continue
        seconds += end - start
        for result in wave:
            counts = np.linspace(1, result.output_tokens, len(result.chunks_at))
            tokens += float(np.diff(np.interp((start, end), result.chunks_at, counts))[0])
    return tokens / seconds if seconds else None


def _warnings(good: Sequence[Result]) -> list[str]:
    checks = {
        "had no usage, so each chunk counts as a token": lambda r: not r.usage,
        "ended short; the server may not take ignore_eos": lambda r: (
            bool(r.usage) and r.output_tokens < r.wanted_tokens
        ),
        f"were sent over {LATE_S * 1000:.0f} ms late; this client is short of CPU": lambda r: (
            r.late_s > LATE_S
        ),
    }
    counts = {words: sum(map(check, good)) for words, check in checks.items()}
    return [f"{count} requests {words}" for words, count in counts.items() if count]
