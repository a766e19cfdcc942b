"""How a group of ranks fails. It always fails as a whole, since its collectives are out of step."""


class RankError(Exception):
    """One rank failed. The message names it, and may go on with its report."""

    def __init__(self, message: str, *, stalled: bool = False) -> None:
        super().__init__(message)
        self.stalled = stalled


class PeerLostError(Exception):
    """A collective lost a connection. That is only a symptom: some other rank has the cause."""
