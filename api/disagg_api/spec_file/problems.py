"""Error messages for a spec, each with the field and the fix."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import ErrorDetails

from disagg_api.errors import ConfigError
from disagg_api.spec_file.fields import FIELDS, ROOT, Field, FieldPath
from disagg_api.spec_file.vllm_names import paths_for

MAX_PROBLEMS_SHOWN = 10


def refuse(problems: list[str]) -> None:
    if len(problems) == 1:
        raise ConfigError(problems[0])
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems[:MAX_PROBLEMS_SHOWN])
        count = f"over {MAX_PROBLEMS_SHOWN}" if problems[MAX_PROBLEMS_SHOWN:] else len(problems)
        raise ConfigError(f"{count} problems:{lines}")


def unknown_keys(section: Mapping[Any, Any], path: FieldPath, known: Sequence[str]) -> list[str]:
    # Finding a suggestion is slow, so this stops once there are too many to show.
    keys = [key for key in section if key not in known][: MAX_PROBLEMS_SHOWN + 1]
    return [_unknown((*path, str(key)), known) for key in keys]


def _unknown(path: FieldPath, known: Sequence[str]) -> str:
    """Suggests, in order: ours for vLLM's name, a close neighbour, a namesake, the like."""
    parent, key = path[:-1], path[-1]
    everywhere = {other[-1] for other in FIELDS}
    ours = paths_for(key, role=parent[1] if parent[1:] else None) if parent[:1] == ROOT else []
    if ours and not nearest(key, everywhere, 1.0):
        fields = " and ".join(f"spec.{each}" for each in ours)
        return f"{dotted(path)}: unknown field; that is vLLM's name, so did you mean {fields}?"
    for names, cutoff in ((known, 0.85), (everywhere, 1.0), (known, 0.6), (everywhere, 0.75)):
        name = nearest(key, names, cutoff)
        if name is None:
            continue
        places = [(*parent, name)] if name in known else _closest_places(name, parent)
        return f"{dotted(path)}: unknown field; did you mean {' or '.join(map(dotted, places))}?"
    fix = f"the fields here are {', '.join(known)}" if known else "this section takes none"
    return f"{dotted(path)}: unknown field; remove it ({fix})"


def _closest_places(name: str, parent: FieldPath) -> list[FieldPath]:
    def distance(place: FieldPath) -> tuple[int, int]:
        return -sum(a == b for a, b in zip(place, parent, strict=False)), len(place)

    places = [place for place in FIELDS if place[-1] == name]
    least = min(map(distance, places))
    return [place for place in places if distance(place) == least]


def nearest(word: str, candidates: Iterable[str], cutoff: float) -> str | None:
    def folded(text: str) -> str:
        return re.sub(r"[-_\s]", "", text[:100]).lower()

    by_folded = {folded(candidate): candidate for candidate in candidates}
    matches = difflib.get_close_matches(folded(word), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


_FIXES = {
    "greater_than": "is too small; write more than {gt}",
    "greater_than_equal": "is too small; write {ge} or more",
    "less_than": "is too large; write less than {lt}",
    "less_than_equal": "is too large; write {le} or less",
    "string_too_short": "is empty; give a value, or remove the field",
    "string_too_long": "is too long; use at most {max_length} characters",
    "string_pattern_mismatch": "has the wrong form; it must match {pattern}",
    "int": "is not a whole number; write digits alone, such as 2",
    "float": "is not a number; write one such as 0.5",
    "bool": "is not a boolean; write true or false",
    "string_type": "is not text; put the value in quotes",
    "dict": "is not a section; write `key: value` lines below it, indented",
}


def explain(error: ErrorDetails) -> str:
    path = (*ROOT, *map(str, error["loc"]))
    if error["type"] != "value_error":
        return f"{dotted(path)}: {_problem_and_fix(path, error)}"
    reason = str(error["ctx"]["error"])
    if path == ROOT:
        # A check across fields starts its message with the path of one of them.
        return f"spec.{reason}"
    if isinstance(error["input"], Mapping):
        return f"{dotted(path)}: {reason}"
    return f"{dotted(path)}: {shown(error['input'])} is not valid; {reason}"


def _problem_and_fix(path: FieldPath, error: ErrorDetails) -> str:
    kind, value = error["type"], error["input"]
    field = FIELDS.get(path, Field(frozenset()))
    inner = next((other[-1] for other in FIELDS if other[:-1] == path), "key")
    if kind == "missing":
        return (
            f"is required; add it, with its `{inner}`"
            if field.is_section
            else "is required; add it"
        )
    if value is None:
        return "is empty; give a value, or remove the field"
    if field.is_section:
        return f"{shown(value)} is not a section; write it as `{path[-1]}: {{{inner}: ...}}`"
    if field.choices:
        choices = [str(choice) for choice in field.choices]
        near = nearest(value, choices, 0.5) if isinstance(value, str) else None
        guess = f"did you mean {near}? The" if near else "the"
        return f"{shown(value)} is not allowed; {guess} choices are {', '.join(choices)}"
    if kind == "string_type" and path[-1].endswith("Timeout"):
        return f"{shown(value)} has no unit; write a duration such as 500ms, 60s or 5m"
    fix = _FIXES.get(kind) or _FIXES.get(kind.partition("_")[0])
    if fix is None:
        return f"{shown(value)} is not valid: {error['msg']}"
    return f"{shown(value)} {fix.format(**error.get('ctx', {}))}"


def shown(value: Any) -> str:
    """Formats a value for a message: one short line, with no control characters."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    text = text if len(text) <= 80 else f"{text[:77]}..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def dotted(path: FieldPath) -> str:
    return ".".join(key if re.fullmatch(r"[\w-]{1,80}", key) else shown(key) for key in path)
