"""Ended requests: a line of JSON for each, and the latest ones for the live page."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any

import orjson

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.generation import Generation, Visit
from disagg_router.dispatch.timeline import Timeline

RECENT_REQUESTS = 200

_log = logging.getLogger("disagg.requests")


def log_bare_lines() -> None:
    """With no time or level before the JSON, so that a log collector can parse each line."""
    _log.addHandler(logging.StreamHandler())
    _log.propagate = False


class Journal:
    def __init__(self, *, logged: bool) -> None:
        # Each with its tenant.
        self._recent: deque[tuple[bytes, dict[str, Any]]] = deque(maxlen=RECENT_REQUESTS)
        self._logged = logged

    def recent(self, may_see: Callable[[bytes], bool]) -> list[dict[str, Any]]:
        """Newest first, of the tenants that the caller may see."""
        return [figures for tenant, figures in reversed(self._recent) if may_see(tenant)]

    def add(self, tenant: bytes, figures: dict[str, Any], for_the_log_only: dict[str, str]) -> None:
        """Without keys anyone can read `recent`, so clients' words stay out of it."""
        self._recent.append((tenant, figures))
        if self._logged:
            _log.info(
                "%s", orjson.dumps({"event": "request", **figures, **for_the_log_only}).decode()
            )


MAX_NAMED_WORKERS = 16


def time_figures(timeline: Timeline, now: float, arrived_unix_s: float) -> dict[str, Any]:
    stretches = timeline.until(now)
    origin_us = min(stretch.start_us for stretch in stretches.values())
    return {
        "arrived_at": round(arrived_unix_s, 6),
        "total_us": timeline.total_us(now),
        "phases": {
            phase.value: {
                "at": round(arrived_unix_s + (stretch.start_us - origin_us) / 1e6, 6),
                "us": stretch.length_us,
            }
            for phase, stretch in stretches.items()
        },
    }


def work_figures(generations: Sequence[Generation]) -> dict[str, Any]:
    """Summed over the choices and their attempts."""
    visits = [visit for generation in generations for visit in generation.visits]
    stats = [visit.stats for visit in visits]
    figures = {
        "attempts": len(visits),
        "migrations": sum(generation.migrations for generation in generations),
        "chunks": sum(each.chunks for each in stats),
        "blocks": sum(max((v.stats.blocks for v in g.visits), default=0) for g in generations),
        "preemptions": sum(each.preemptions for each in stats) + sum(g.pauses for g in generations),
        "transfer_bytes": sum(each.transfer_bytes for each in stats),
        "decode_workers": _distinct(visit.decode for visit in visits),
        "prefill_workers": _distinct(visit.prefill for visit in visits if _was_used(visit)),
    }
    return figures | _draft_figures(stats)


def _was_used(visit: Visit) -> bool:
    """A decode worker that finds the prompt in its cache, or short, asks no prefill worker."""
    return visit.stats.HasField("transfer_s") or not visit.stats.HasField("prefill_s")


def _draft_figures(stats: Sequence[pb.Stats]) -> dict[str, Any]:
    drafted = _by_position(each.drafted for each in stats)
    if not any(drafted):
        return {}
    accepted = _by_position(each.accepted for each in stats)
    accepted += [0] * (len(drafted) - len(accepted))
    at_least = [drafted[0], *accepted, 0]
    histogram = [at_least[count] - at_least[count + 1] for count in range(len(accepted) + 1)]
    return {"drafts": {"drafted": drafted, "accepted": accepted, "histogram": histogram}}


def _by_position(counts: Iterable[Sequence[int]]) -> list[int]:
    return [sum(column) for column in zip_longest(*counts, fillvalue=0)]


def _distinct(addresses: Iterable[str]) -> list[str]:
    return [address for address in dict.fromkeys(addresses) if address][:MAX_NAMED_WORKERS]
