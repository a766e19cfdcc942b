"""Reads values in vLLM's own notations. Each reader raises ValueError with the fix."""

import json
import re
from typing import Any

from disagg_api.errors import ConfigError
from disagg_api.security.keys import MAX_KEY_CHARS
from disagg_api.spec_file.documents import parse_yaml
from disagg_cli.importer import values

_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([kmgt])|([0-9]{1,9})([KMGT])")
# In a file of keys, a line that starts with `#` is a comment.
_KEY = re.compile(rf"(?!#)[!-~]{{1,{MAX_KEY_CHARS}}}")


def size(value: Any) -> int:
    """Reads a positive count, in which 1k is 1,000 and 1K is 1,024."""
    match = _SIZE.fullmatch(str(value).strip())
    if match is None:
        try:
            values.whole(value)
        except ValueError:
            raise ValueError("is not a count; write one such as 8192, 8K or 25.6k") from None
        return values.positive(value)
    number, unit, base = (match[1], match[2], 1000) if match[1] else (match[3], match[4], 1024)
    return values.positive(int(float(number) * base ** ("kmgt".index(unit.lower()) + 1)))


def seconds(value: Any) -> str:
    return f"{values.positive(value)}s"


def structured(value: Any) -> Any:
    """Parses JSON text, as YAML for its limits on size and depth. Other values pass through."""
    if not isinstance(value, str):
        return value
    try:
        documents = parse_yaml(value)
    except ConfigError as error:
        raise ValueError(f"is not JSON: {error}") from None
    if len(documents) != 1:
        raise ValueError("is not one JSON value; put it in single quotes")
    return documents[0]


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(found := structured(value), dict):
        raise ValueError('is not JSON such as {"key": 1}')
    return found


def json_or_text(value: Any) -> Any:
    """Reads the value of one key, as in `--flag.key VALUE`."""
    try:
        json.loads(value)
    except (TypeError, ValueError, RecursionError):
        return value
    return structured(value)


def name(value: Any) -> str:
    """Reads a name. YAML takes one such as a revision's for a number, and vLLM takes it back."""
    return json.dumps(value) if type(value) is int else values.name(value)


def names(value: Any) -> list[str]:
    try:
        found = [name(each) for each in (value if isinstance(value, list) else [value])]
    except ValueError as error:
        raise ValueError(f"has an item that {error}") from None
    if not found:
        raise ValueError("is empty; give one or more, or remove it")
    return found


def adapters(value: Any) -> list[dict[str, str]]:
    """Reads adapters, each as NAME=PATH or as JSON with a `name` and a `path`."""
    found = []
    for item in value if isinstance(value, list) else [value]:
        match structured(item) if str(item).lstrip().startswith("{") else item:
            case {"name": str(its_name), "path": str(path)}:
                found.append({"name": its_name, "path": path})
            case str(pair) if "=" in pair:
                found.append(dict(zip(("name", "path"), pair.split("=", 1), strict=True)))
            case _:
                raise ValueError(
                    "has an item that is not NAME=PATH, or JSON with a name and a path"
                )
    return found


def origins(value: Any) -> list[str]:
    return names(value if value == "*" else structured(value))


def are_keys(keys: list[str]) -> bool:
    return all(map(_KEY.fullmatch, keys))
