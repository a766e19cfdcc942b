"""Tells a stall from slow work and from having none."""


class StallDetector:
    """Adds up the intervals between looks, and not the time of day. A process that was frozen and
    thawed has missed its looks, and so does not take the gap for a stall of its own."""

    def __init__(self, limit_s: float) -> None:
        self.limit_s = limit_s
        self.interval_s = min(1.0, limit_s / 4)
        self.stuck_s = 0.0
        self._progress: int | None = None

    def look(self, progress: int, has_work: bool) -> bool:
        """Call every `interval_s` with a count that grows as work gets done. True on a stall."""
        stuck = has_work and progress == self._progress
        self.stuck_s = self.stuck_s + self.interval_s if stuck else 0.0
        self._progress = progress if has_work else None
        return self.stuck_s >= self.limit_s
