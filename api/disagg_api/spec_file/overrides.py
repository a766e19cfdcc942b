"""`--set PATH=VALUE`."""

from collections.abc import Mapping
from typing import Any

from disagg_api.errors import ConfigError
from disagg_api.spec_file.documents import MAX_DEPTH, parse_yaml
from disagg_api.spec_file.fields import FIELDS, ROOT, FieldPath
from disagg_api.spec_file.problems import dotted, shown


def parse_override(override: str) -> tuple[FieldPath, Any]:
    name, equals, text = (part.strip() for part in override.partition("="))
    path = (*ROOT, *name.split("."))
    where = f"--set {shown(override)}"
    if not (equals and text and all(path)) or len(path) > MAX_DEPTH:
        raise ConfigError(f"{where}: write PATH=VALUE, such as engine.maxSeqLen=4096")
    if path[1] == "spec":
        raise ConfigError(f"{where}: PATH is relative to spec; leave out `spec.`")
    types = FIELDS[path].types if path in FIELDS else frozenset()
    clears = text in ("null", "~") and type(None) in types
    if str in types and not clears and text[0] not in "'\"":
        return path, text
    try:
        documents = parse_yaml(text)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None
    if len(documents) != 1:
        raise ConfigError(f"{where}: VALUE must be one YAML value; put it in quotes")
    return path, documents[0]


def with_value(data: Any, path: FieldPath, value: Any, depth: int = 1) -> Any:
    """Sets a path, copying along it, since a YAML alias may put one section in two places."""
    if depth == len(path):
        return value
    if not isinstance(data, Mapping | None):
        raise ConfigError(
            f"{dotted(path[:depth])}: is not a section, so --set cannot reach into it; "
            "set it as a whole"
        )
    data, key = data or {}, path[depth]
    return {**data, key: with_value(data.get(key), path, value, depth + 1)}
