"""The launcher's rules, with no I/O: when a process is hung, and how soon to restart it."""

from dataclasses import dataclass
from http import HTTPStatus

PROBE_PERIOD_S = 2.0
SILENCE_LIMIT_S = 20.0
# Importing torch from a slow disk can keep a healthy process from answering.
STARTING_SILENCE_LIMIT_S = 120.0
SHORT_LIFE_S = 10.0
FREE_RESTARTS = 3
MAX_BACKOFF_S = 30.0


@dataclass
class Liveness:
    """Counts probes and not seconds, so that a laptop that wakes up kills nothing."""

    silent_probes: int = 0
    was_started: bool = False

    def record(self, status: int | None, *, started: bool) -> str | None:
        """Takes what /livez answered, if anything. Returns the reason to kill, if there is one."""
        if status == HTTPStatus.SERVICE_UNAVAILABLE:
            return "has stalled (/livez answered 503)"
        # Silence from before the start was judged by the longer limit.
        if status is not None or started != self.was_started:
            self.silent_probes = 0
        self.silent_probes += status is None
        self.was_started = started
        limit_s = SILENCE_LIMIT_S if started else STARTING_SILENCE_LIMIT_S
        if self.silent_probes * PROBE_PERIOD_S >= limit_s:
            return f"has not answered /livez for {limit_s:.0f} s"
        return None


@dataclass
class Backoff:
    short_lives: int = 0

    def delay_after(self, lived_s: float) -> float:
        """`lived_s` counts from when the process had finished starting; it is 0 if it never did."""
        if lived_s >= SHORT_LIFE_S:
            self.short_lives = 0
        else:
            self.short_lives += 1
        beyond = self.short_lives - FREE_RESTARTS
        return 0.0 if beyond <= 0 else min(2.0 ** min(beyond - 1, 16), MAX_BACKOFF_S)
