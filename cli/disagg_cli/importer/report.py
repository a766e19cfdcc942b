"""What became of each key, flag and variable."""

import contextlib
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import click

from disagg_api.spec_file.problems import refuse


class KeyResult(Enum):
    MAPPED = "mapped"
    NO_EFFECT = "no effect"
    # A field that follows from several keys, or from one that is absent.
    DERIVED = "derived"
    REFUSED = "refused"


class Line(NamedTuple):
    result: KeyResult
    subject: str
    words: str


class Report:
    def __init__(self) -> None:
        # A key that both roles inherit is reported once.
        self._lines: dict[Line, None] = {}

    def add(self, result: KeyResult, subject: str, words: str) -> None:
        self._lines[Line(result, subject, words)] = None

    def check(self) -> None:
        """Raises ConfigError with the refusals, if there are any."""
        refused = (line for line in self._lines if line.result is KeyResult.REFUSED)
        refuse([f"{line.subject}: {line.words}" for line in refused])

    def text(self) -> str:
        """Formats every line but the refusals, which `check` raises."""
        return "".join(
            f"{result.value:<10} {line.subject}: {line.words}\n"
            for result in (KeyResult.MAPPED, KeyResult.DERIVED, KeyResult.NO_EFFECT)
            for line in self._lines
            if line.result is result
        )


@contextlib.contextmanager
def reporting() -> Iterator[Report]:
    """Yields a report, and prints it to stderr on exit, ahead of any refusal."""
    report = Report()
    try:
        yield report
    finally:
        click.echo(report.text(), err=True, nl=False)
