"""Online least squares, for durations that are sums of counts times positive costs."""

from collections.abc import Sequence
from operator import mul

# The prior's weight, in samples. It decides only what the samples leave open.
PRIOR_WEIGHT = 0.02
# No cost falls below this share of its prior.
FLOOR = 0.02


class Regression:
    """Minimizes relative errors, so that one stalled step counts for no more than any other."""

    def __init__(self, size: int, memory: int) -> None:
        """Remembers about the last `memory` samples."""
        self.samples = 0
        self._keep = 1 - 1 / memory
        # The normal equations, each row with its right-hand side last.
        self._rows = [[0.0] * (size + 1) for _ in range(size)]

    def add(self, counts: Sequence[float], took_s: float) -> None:
        keep, rates = self._keep, [*(count / took_s for count in counts), 1.0]
        self._rows = [
            [keep * old + rate * other for old, other in zip(row, rates, strict=True)]
            for row, rate in zip(self._rows, rates, strict=False)
        ]
        self.samples += 1

    def scaled(self, shape: Sequence[float]) -> list[float]:
        """Returns the multiple of `shape` that fits best, or `shape` if there are no samples."""
        square = sum(
            c * sum(map(mul, row, shape)) for c, row in zip(shape, self._rows, strict=True)
        )
        total = sum(c * row[-1] for c, row in zip(shape, self._rows, strict=True))
        return [cost * total / square for cost in shape] if square else list(shape)

    def solve(self, prior: Sequence[float]) -> list[float]:
        floored: set[int] = set()
        while True:
            ratios = _eliminate(self._equations(prior, floored))
            low = {index for index, ratio in enumerate(ratios) if ratio < FLOOR} - floored
            if not low:
                return list(map(mul, ratios, prior))
            floored |= low

    def _equations(self, prior: Sequence[float], floored: set[int]) -> list[list[float]]:
        """In units of the prior, which keeps them well conditioned."""
        units, equations = [*prior, 1.0], []
        for index, row in enumerate(self._rows):
            if index in floored:
                equation = [0.0] * len(prior) + [FLOOR]
                equation[index] = 1.0
            else:
                equation = [prior[index] * each for each in map(mul, row, units)]
                equation[index] += PRIOR_WEIGHT
                equation[-1] += PRIOR_WEIGHT
            equations.append(equation)
        return equations


def _eliminate(rows: list[list[float]]) -> list[float]:
    """Gauss-Jordan elimination. The prior keeps every pivot positive."""
    for index in range(len(rows)):
        pivot = [each / rows[index][index] for each in rows[index]]
        rows = [[a - row[index] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
        rows[index] = pivot
    return [row[-1] for row in rows]
