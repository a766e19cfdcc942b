"""What the sections of `make bench` report, and how they take turns.

A section is a module with `run(options) -> Iterator[Finding]`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Literal, TypeVar

RELEASED = "3890105"

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    # Each model's folder by its short name, smallest first.
    models: Mapping[str, Path]
    rounds: int
    # The commit that throughput is compared with.
    baseline: str = RELEASED
    # Only for `cpu`.
    large_models: Mapping[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class Spread:
    """One value for each round."""

    values: tuple[float, ...]

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        return cls(tuple(values))

    @property
    def median(self) -> float:
        return median(self.values)

    def __truediv__(self, other: "Spread") -> "Spread":
        """Round by round, so that a slow spell of the machine cancels out."""
        return Spread.of(a / b for a, b in zip(self.values, other.values, strict=True))

    def __mul__(self, factor: float) -> "Spread":
        return Spread.of(value * factor for value in self.values)

    def __str__(self) -> str:
        middle, low, high = map(rounded, (self.median, min(self.values), max(self.values)))
        return middle if len(self.values) == 1 else f"{middle} ({low} to {high})"


@dataclass(frozen=True)
class Target:
    """A goal, judged by the median."""

    name: str
    measured: Spread
    relation: Literal["at least", "at most"]
    bound: float
    unit: str = "x"

    @property
    def is_met(self) -> bool:
        value = self.measured.median
        return value >= self.bound if self.relation == "at least" else value <= self.bound


@dataclass(frozen=True)
class Table:
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | float | Spread]]


@dataclass(frozen=True)
class Plot:
    """Lines over numbers, or groups of bars over labels. Whiskers show the spread."""

    file_stem: str
    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Mapping[float, Spread] | Mapping[str, Spread]]
    log_x: bool = False
    log_y: bool = False


Finding = Target | Table | Plot


def interleaved(rounds: int, rivals: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
    """Each rival's result in each round. Every round starts with the next rival."""
    results: dict[str, list[T]] = {name: [] for name in rivals}
    names = list(rivals)
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(rivals[name]())
    return results


def rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
