"""Ended requests: a line of JSON for each, and the latest ones for the live page."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

import orjson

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
