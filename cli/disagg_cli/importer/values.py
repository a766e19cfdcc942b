"""Reads values as people type them. Each reader raises ValueError with the fix."""

import os
import re
from pathlib import Path
from typing import Any

from disagg_api.errors import ConfigError
from disagg_api.text_files import read_text

MAX_URLS = 1000

_WHOLE = re.compile(r"[-+]?[0-9]{1,18}(?:\.0*)?")
_DECIMAL = re.compile(r"[-+]?(?:[0-9]{1,18}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:e[-+]?[0-9]{1,2})?")
_URL = re.compile(r"(?:http://)?([\w.-]{1,253}|\[[0-9a-f:.]{2,45}\]):([0-9]{1,5})/?", re.ASCII)
_OTLP_OVER_GRPC = re.compile(r".*:4317/?")
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def word(value: Any) -> str:
    """Normalizes a value for comparison: `True`, `"true"` and `" TRUE"` are the same."""
    return str(value).strip().lower()


def whole(value: Any) -> int:
    if not _WHOLE.fullmatch(word(value)):
        raise ValueError("is not a whole number; write digits alone, such as 2")
    return int(word(value).partition(".")[0])


def positive(value: Any) -> int:
    if (count := whole(value)) < 1:
        raise ValueError("is too small; write 1 or more")
    return count


def positives(value: Any) -> list[int]:
    if not isinstance(value, list):
        raise ValueError("is not a list; write one such as [1, 2, 4]")
    try:
        return sorted(set(map(positive, value)))
    except ValueError as error:
        raise ValueError(f"has an item that {error}") from None


def number(value: Any) -> float:
    if not _DECIMAL.fullmatch(word(value)):
        raise ValueError("is not a number; write one such as 0.5")
    return float(word(value))


def boolean(value: Any) -> bool:
    if word(value) not in (*_TRUE, *_FALSE):
        raise ValueError("is not a boolean; write true or false")
    return word(value) in _TRUE


def opposite(value: Any) -> bool:
    return not boolean(value)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("is not text; put the value in quotes")
    return value


def name(value: Any) -> str:
    return text(value).strip()


def port(value: Any) -> int:
    if not 0 <= (number := whole(value)) < 1 << 16:
        raise ValueError("is not a port; write one from 0 to 65535")
    return number


def urls(value: Any) -> list[str]:
    """Reads a list of `host:port`."""
    found = [_URL.fullmatch(word(url)) for url in value] if isinstance(value, list) else [None]
    if None in found or len(found) > MAX_URLS:
        raise ValueError(f"is not a list of up to {MAX_URLS} addresses such as localhost:8001")
    return [f"{match[1]}:{port(match[2])}" for match in found if match]


def collector(value: Any) -> str:
    url = name(value)
    if not url.startswith(("http://", "https://")) or _OTLP_OVER_GRPC.fullmatch(url):
        raise ValueError(
            "is for OTLP over gRPC, and traces go over HTTP here; give the collector's URL for "
            "that, such as http://collector:4318"
        )
    return url.removesuffix("/v1/traces")


def template(value: Any) -> str:
    """Returns a chat template, given its text or its file."""
    given = text(value)
    if any(mark in given for mark in "{}\n") and not os.path.isfile(given):  # noqa: PTH113
        return given
    try:
        return read_text(Path(given))
    except ConfigError as error:
        raise ValueError(f"cannot be read: {error}") from None
