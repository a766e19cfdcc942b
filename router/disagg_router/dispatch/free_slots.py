"""Free batch slots on the ready decode workers, updated incrementally for O(1) placement."""

import math
from collections.abc import Sequence

from disagg_router.dispatch.worker import Worker

# How long to skip a worker that other routers have filled.
COOLDOWN_S = 0.1


class FreeSlots:
    def __init__(self) -> None:
        # Free slots over all decode workers, counting only this router's requests.
        self.total = 0
        self.open: list[Worker] = []
        self._positions: dict[Worker, int] = {}
        self._slots: dict[Worker, int] = {}
        # The end of each worker's cooldown, soonest first.
        self._cooling: dict[Worker, float] = {}

    def __contains__(self, decode: Worker) -> bool:
        return decode in self._positions

    def reset(self, decodes: Sequence[Worker]) -> None:
        self.total, self.open, self._positions = 0, [], {}
        self._slots = dict.fromkeys(decodes, 0)
        for decode in decodes:
            self.recount(decode)

    def recount(self, decode: Worker) -> None:
        if decode not in self._slots:
            return
        free = decode.free_slots
        self.total += free - self._slots[decode]
        self._slots[decode] = free
        if not free or decode in self._cooling:
            self._close(decode)
        elif decode not in self._positions:
            self._positions[decode] = len(self.open)
            self.open.append(decode)

    def cool_down(self, decode: Worker, now: float) -> None:
        self._cooling.pop(decode, None)
        self._cooling[decode] = now + COOLDOWN_S
        self._close(decode)

    def end_cooldowns(self, now: float) -> float:
        """Ends the cooldowns that have expired, and returns when the next one will."""
        while self._cooling:
            decode, until = next(iter(self._cooling.items()))
            if until > now:
                return until
            del self._cooling[decode]
            self.recount(decode)
        return math.inf

    def _close(self, decode: Worker) -> None:
        if (position := self._positions.pop(decode, None)) is not None:
            last = self.open.pop()
            if last is not decode:
                self.open[position], self._positions[last] = last, position
