"""Why requests fail, and which fields go unheeded, in words that are safe to log and to count."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

from prometheus_client import CollectorRegistry, Counter

from disagg_api.errors import RequestError
from disagg_router.validation import is_field_name, without_client_text

RECENT_FAILURES = 1000
MAX_FAILURE_SERIES = 256
OTHER = "other"


class Failure(NamedTuple):
    route: str
    field: str
    reason: str

    @classmethod
    def of(cls, route: str, error: RequestError) -> Self:
        field = without_client_text(error.field) if error.field else ""
        return cls(route, field, (error.reason or error.code).value)


class _BoundedCounter:
    """Past its limit of series, new ones keep only the label that comes from a short list."""

    def __init__(self, counter: Counter, most: int) -> None:
        self._counter, self._most = counter, most
        self._series: set[tuple[str, ...]] = set()

    def count(self, labels: tuple[str, ...], fallback: tuple[str, ...]) -> None:
        if len(self._series) < self._most:
            self._series.add(labels)
        self._counter.labels(*(labels if labels in self._series else fallback)).inc()


class Failures:
    def __init__(self, registry: CollectorRegistry) -> None:
        failures = Counter(
            "disagg_request_failures", "Errors on any route.", Failure._fields, registry=registry
        )
        self._fields = Counter(
            "disagg_unknown_fields",
            "Requests with a field that was not heeded.",
            ("route", "field"),
            registry=registry,
        )
        self._failures = _BoundedCounter(failures, MAX_FAILURE_SERIES)
        # Each with its tenant and its Unix time.
        self._recent: deque[tuple[bytes, float, Failure]] = deque(maxlen=RECENT_FAILURES)

    def add(self, tenant: bytes, failure: Failure, *, is_known_route: bool = True) -> None:
        """Anyone may try an unknown route, so those share one series."""
        self._recent.append((tenant, time.time(), failure))
        labels = failure if is_known_route else failure._replace(route=OTHER)
        self._failures.count(labels, labels._replace(field=labels.field and OTHER))

    def count_unknown_fields(self, route: str, names: Iterable[str]) -> None:
        """The metrics are open, so they name only a field that some other route or object has."""
        for label in {name if is_field_name(name) else OTHER for name in names}:
            self._fields.labels(route, label).inc()

    def recent(self, may_see: Callable[[bytes], bool]) -> list[dict[str, Any]]:
        """Counts the latest failures that the caller may see by kind, newest first."""
        kinds: dict[Failure, dict[str, Any]] = {}
        for tenant, at, failure in reversed(self._recent):
            if may_see(tenant):
                if failure not in kinds:
                    kinds[failure] = failure._asdict() | {"count": 0, "last_at": round(at, 3)}
                kinds[failure]["count"] += 1
        return list(kinds.values())
