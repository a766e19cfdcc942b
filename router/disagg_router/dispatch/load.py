"""A worker's load between its reports."""

from dataclasses import dataclass


@dataclass(slots=True)
class Tally:
    """One measure of load: our part as we count it, and the rest as the worker last reported.

    Until the next report, every router sees the same worker as the best. So what we add in that
    time counts once for each of them, and together they send about what one router would.
    """

    ours: int = 0
    estimate: int = 0
    _unreported: int = 0
    _routers: int = 1

    def add(self, amount: int) -> None:
        self.ours += amount
        self._unreported += amount
        self.estimate += amount * self._routers

    def remove(self, amount: int) -> None:
        unreported = min(amount, self._unreported)
        self.ours -= amount
        self._unreported -= unreported
        self.estimate -= amount + unreported * (self._routers - 1)

    def record(self, total: int, routers: int) -> None:
        self.estimate = max(total, self.ours)
        self._unreported, self._routers = 0, routers or 1
