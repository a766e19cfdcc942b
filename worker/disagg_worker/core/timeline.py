"""When each thing happened to a request, on this worker's clock. The engine fills it in."""

from dataclasses import dataclass


@dataclass(slots=True)
class Timeline:
    arrived: float = 0.0
    # When it first had blocks.
    admitted: float | None = None
    received: float | None = None
    # Its first token or, for a prefill job, the last of its KV.
    prefilled: float | None = None
    ended: float | None = None
    # What the prefill worker says that it spent, on its own clock.
    remote_s: float = 0.0

    @property
    def queue_s(self) -> float | None:
        return None if self.admitted is None else self.admitted - self.arrived

    @property
    def transfer_s(self) -> float | None:
        """A peer's figure cannot make this negative, or longer than the hand-off was."""
        if self.admitted is None or self.received is None:
            return None
        remote_s = self.remote_s if self.remote_s > 0 else 0.0
        return max(0.0, self.received - self.admitted - remote_s)

    @property
    def prefill_s(self) -> float | None:
        if self.admitted is None or self.prefilled is None:
            return None
        return self.prefilled - self.admitted - (self.transfer_s or 0.0)

    @property
    def computing_s(self) -> float:
        """What a prefill job reports, to become the other side's `remote_s`."""
        return self.prefill_s or 0.0
