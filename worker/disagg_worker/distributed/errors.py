"""Rank failures. One fails the whole worker, since its collectives are then out of step."""


class RankError(Exception):
    """One rank failed. The message names it."""

    def __init__(self, message: str, report: str = "", *, stalled: bool = False) -> None:
        super().__init__(message)
        self.report = report
        self.stalled = stalled


class PeerLostError(RankError):
    """A broken connection to another rank, which has the root cause."""
