"""How a group of ranks fails. It always fails as a whole, since its collectives are out of step."""


class RankError(Exception):
    """One rank failed. The message names it."""

    def __init__(self, message: str, report: str = "", *, stalled: bool = False) -> None:
        super().__init__(message)
        self.report = report
        self.stalled = stalled


class PeerLostError(RankError):
    """Only a symptom, such as a collective's broken connection. Some other rank has the cause."""
