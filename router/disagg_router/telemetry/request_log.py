"""The request log: each ended request's stats, as a JSON line and for the live page."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any

import orjson

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.generation import Generation
from disagg_router.dispatch.timeline import Timeline

RECENT_REQUESTS = 200

_log = logging.getLogger("disagg.requests")


def log_bare_lines() -> None:
    """Logs requests as bare JSON, with no time or level, so that a collector can parse them."""
    _log.addHandler(logging.StreamHandler())
    _log.propagate = False


class RequestLog:
    def __init__(self, *, logged: bool) -> None:
        # Each with its tenant.
        self._recent: deque[tuple[bytes, dict[str, Any]]] = deque(maxlen=RECENT_REQUESTS)
        self._logged = logged

    def recent(self, may_see: Callable[[bytes], bool]) -> list[dict[str, Any]]:
        """Lists the latest requests of the tenants that the caller may see, newest first."""
        return [stats for tenant, stats in reversed(self._recent) if may_see(tenant)]

    def add(self, tenant: bytes, stats: dict[str, Any], log_only: dict[str, str]) -> None:
        """Records a request. Clients' text goes only to the log, since `recent` may be public."""
        self._recent.append((tenant, stats))
        self.write("request", stats | log_only)

    def write(self, event: str, fields: dict[str, Any]) -> None:
        if self._logged:
            _log.info("%s", orjson.dumps({"event": event, **fields}).decode())


MAX_NAMED_WORKERS = 16


def time_stats(timeline: Timeline, now: float, arrived_unix_s: float) -> dict[str, Any]:
    spans = timeline.until(now)
    origin_us = min(span.start_us for span in spans.values())
    return {
        "arrived_at": round(arrived_unix_s, 6),
        "total_us": timeline.total_us(now),
        "phases": {
            phase.value: {
                "at": round(arrived_unix_s + (span.start_us - origin_us) / 1e6, 6),
                "us": span.length_us,
            }
            for phase, span in spans.items()
        },
    }


def work_stats(generations: Sequence[Generation]) -> dict[str, Any]:
    """Sums the workers' stats over the choices and their attempts."""
    records = [record for generation in generations for record in generation.records]
    reported = [record.stats for record in records]
    legs = dict.fromkeys(leg for record in records for leg in record.legs)
    stats = {
        "attempts": len(records),
        "migrations": sum(generation.migrations for generation in generations),
        "chunks": sum(each.chunks for each in reported),
        "blocks": sum(max((v.stats.blocks for v in g.records), default=0) for g in generations),
        "preemptions": sum(each.preemptions for each in reported)
        + sum(g.pauses for g in generations),
        "transfer_bytes": sum(each.transfer_bytes for each in reported),
        "decode_workers": _distinct(record.decode for record in records),
        "prefill_workers": _distinct(record.prefill for record in records if record.is_handed_off),
        "path": [leg._asdict() for leg in legs],
    }
    return stats | _draft_stats(reported)


def _draft_stats(stats: Sequence[pb.Stats]) -> dict[str, Any]:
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
