"""Click parameter types for `disagg bench`."""

import contextlib
from typing import Any

import click
import orjson

from disagg_api.spec import seconds
from disagg_cli.bench.trace import MAX_PROMPT_TOKENS

MAX_LEVELS = 32
MAX_CLIENTS = 1 << 16
RATES = (0.001, 100_000)
# The figures take each request to be one stream of one choice.
_FIXED_FIELDS = {"stream": True, "n": 1}


def lengths(text: str) -> range:
    with contextlib.suppress(ValueError):
        least, most = map(int, text.split(":")) if ":" in text else (int(text),) * 2
        if 1 <= least <= most <= MAX_PROMPT_TOKENS:
            return range(least, most + 1)
    raise click.BadParameter(f"write a length from 1 to {MAX_PROMPT_TOKENS}, or a range: 100:500")


def client_counts(text: str) -> list[int]:
    return [int(count) for count in _levels(text, int, 1, MAX_CLIENTS)]


def rates(text: str) -> list[float]:
    return _levels(text, float, *RATES)


def _levels(text: str, kind: type[float], least: float, most: float) -> list[float]:
    with contextlib.suppress(ValueError):
        levels = list(dict.fromkeys(map(kind, text.split(","))))
        if len(levels) <= MAX_LEVELS and all(least <= level <= most for level in levels):
            return levels
    raise click.BadParameter(
        f"write up to {MAX_LEVELS} numbers from {least} to {most}, as in 1,4,16"
    )


def duration(text: str) -> float:
    try:
        return seconds(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def extra_fields(text: str) -> dict[str, Any]:
    try:
        fields = orjson.loads(text)
        orjson.dumps(fields)
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        fields = None
    if not isinstance(fields, dict):
        raise click.BadParameter('write a JSON object, such as {"temperature": 0.7}')
    for name, value in _FIXED_FIELDS.items():
        if fields.get(name, value) != value:
            raise click.BadParameter(f"with this {name} the figures would be wrong; remove it")
    return fields
