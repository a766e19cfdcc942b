"""Reads a DisaggDeployment as people write it, and says how to fix one that is wrong.

The steps are bytes to documents, documents to one manifest, overrides, and validation.
"""

# PyYAML's scanner has no type annotations.
# mypy: allow-untyped-calls

import codecs
import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from disagg_api.errors import ConfigError
from disagg_api.spec import GROUP, KIND, VERSION, Section, Spec

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 20_000
MAX_DIGITS = 100
MAX_PROBLEMS_SHOWN = 10

FieldPath: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class Manifest:
    name: str
    namespace: str | None
    spec: Spec

    def as_json(self) -> str:
        """Text that `load_manifest` reads back as this manifest."""
        metadata = {"name": self.name, "namespace": self.namespace}
        return json.dumps(
            {
                "apiVersion": _API_VERSION,
                "kind": KIND,
                "metadata": metadata,
                "spec": self.spec.as_written(),
            }
        )


def load_manifest(path: Path | str, overrides: Sequence[str] = ()) -> Manifest:
    """Each override is `PATH=VALUE`, with PATH relative to `spec`."""
    changes = [_parse_override(override) for override in overrides]
    try:
        document = _the_deployment(_parse_yaml(_read_text(Path(path))))
        name, namespace = _check_envelope(document)
        return Manifest(name, namespace, _validate(document.get("spec"), changes))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def parse_spec(data: Mapping[str, Any], overrides: Sequence[str] = ()) -> Spec:
    return _validate(data, [_parse_override(override) for override in overrides])


# Bytes to documents.

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_TAG = "tag:yaml.org,2002:"
# Where YAML needs a space, one that was copied from a web page would pass for text.
_PASTED_SPACE = re.compile(r"(^|^-|:)\xa0|\xa0$")
_FROM_TAB = re.compile(r"\t[\t ]*")


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{error.strerror}; give the path of a {KIND} file") from None
    if len(raw) > MAX_FILE_BYTES:
        raise ConfigError(
            f"the file is over {MAX_FILE_BYTES >> 20} MiB; put the {KIND} in a file of its own"
        )
    return decode_text(raw)


def decode_text(raw: bytes) -> str:
    """Follows a byte order mark, and ends every line with a line feed."""
    encoding = next((name for marks, name in _ENCODINGS if raw.startswith(marks)), "utf-8-sig")
    try:
        return re.sub(r"\r\n?", "\n", raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line}: this is not Unicode text; save it as UTF-8") from None


class _Loader(yaml.SafeLoader):
    """YAML as kubectl reads it, which is JSON's types alone, with limits and no repeated keys."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = self._characters = 0

    def scan_to_next_token(self) -> None:
        # PyYAML refuses every tab, though YAML and JSON allow those that do not indent a block.
        super().scan_to_next_token()
        while blank := _FROM_TAB.match(self.buffer, self.pointer):
            indents = self.allow_simple_key and not self.flow_level
            if indents and self.buffer[blank.end()] not in "#\n\0":
                raise _at(self.get_mark(), "a tab indents this line; use spaces")
            self.forward(len(blank[0]))
            super().scan_to_next_token()

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        if _PASTED_SPACE.search(token.value):
            raise _at(token.start_mark, "this line has a no-break space; retype its spaces")
        return token

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):
            raise _at(self.get_mark(), "a number or an escape is out of range; retype it") from None

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent) and event.anchor in self.anchors:
            self._count_expanded(self.anchors[event.anchor], self._depth, event.start_mark)
        else:
            self._count(getattr(event, "value", ""), self._depth, event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _count_expanded(self, node: yaml.Node, depth: int, mark: Any) -> None:
        if node.end_mark is None:
            raise _at(mark, "this alias refers to a section that contains it; remove it")
        if isinstance(node, yaml.ScalarNode):
            self._count(node.value, depth, mark)
            return
        self._count("", depth, mark)
        for item in node.value:
            for child in item if isinstance(item, tuple) else (item,):
                self._count_expanded(child, depth + 1, mark)

    def _count(self, text: str, depth: int, mark: Any) -> None:
        self._values += 1
        self._characters += len(text)
        if depth > MAX_DEPTH:
            raise _at(mark, f"values are nested over {MAX_DEPTH} deep; check the brackets")
        if self._values > MAX_VALUES or self._characters > MAX_FILE_BYTES:
            raise _at(
                mark,
                f"over {MAX_VALUES} values or {MAX_FILE_BYTES >> 20} MiB, with aliases expanded; "
                f"use fewer aliases, or put the {KIND} in a file of its own",
            )

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        first_lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _at(key.start_mark, "a key must be text; fill in or quote any {{ template }}")
            if key.value in first_lines:
                raise _at(
                    key.start_mark,
                    f"{_shown(key.value)} is already on line {first_lines[key.value]}; keep one",
                )
            first_lines[key.value] = key.start_mark.line + 1
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(_TAG)
        try:
            # YAML 1.1 would read 2025-01-31 as a date, and 1:30 as 90.
            if kind in ("str", "timestamp", "value") or (
                kind in ("int", "float") and ":" in node.value
            ):
                # JSON escapes a character beyond U+FFFF as two halves.
                return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            if kind == "int" and len(node.value) > MAX_DIGITS:
                raise _at(node.start_mark, f"a number has over {MAX_DIGITS} digits; quote it")
            if kind in ("null", "bool", "int", "float", "seq", "map"):
                return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            raise _at(node.start_mark, f"this is not a valid {kind}; retype it") from None
        raise _at(node.start_mark, f"the tag {_shown(kind)} is not supported; remove it")


def _at(mark: Any, problem: str) -> ConfigError:
    return ConfigError(f"line {mark.line + 1}: {problem}")


def _parse_yaml(text: str) -> list[Any]:
    text = _dedented(text)
    try:
        return list(yaml.load_all(text, _Loader))
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(
            f"line {line}: U+{error.character:04X} is not text; remove it, or save as UTF-8"
        ) from None
    except yaml.MarkedYAMLError as error:
        if fence := re.search(r"(?m)^```", text):
            line = text.count("\n", 0, fence.start()) + 1
            raise ConfigError(f"line {line}: this is Markdown; remove the ``` lines") from None
        start = error.context_mark
        context = f" ({error.context} from line {start.line + 1})" if start else ""
        raise _at(
            error.problem_mark,
            f"{error.problem}{context}; check the indentation, colons, quotes and brackets",
        ) from None


def _dedented(text: str) -> str:
    """Text pasted from a page may be indented as a whole, `---` lines included."""
    lines = text.split("\n")
    content = [line for line in lines if line.strip()[:1] not in ("", "#")] or [""]
    margin = content[0].removesuffix(content[0].lstrip(" \t"))
    if all(line.startswith(margin) for line in content):
        return "\n".join(line.removeprefix(margin) for line in lines)
    return text


# Documents to one manifest.

_API_VERSION = f"{GROUP}/{VERSION}"
_TOP_KEYS = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA_KEYS = (
    *("name", "namespace", "labels", "annotations", "generateName", "finalizers"),
    *("uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp"),
    *("deletionGracePeriodSeconds", "ownerReferences", "managedFields", "selfLink"),
)
_SMALLEST_FILE = (
    f"  apiVersion: {_API_VERSION}\n  kind: {KIND}\n  metadata: {{name: chat}}\n"
    "  spec:\n    model: {name: HUB_ID_OR_FOLDER}"
)


def _the_deployment(documents: list[Any]) -> dict[str, Any]:
    objects = list(_objects(documents))
    found = [each for each in objects if each.get("kind") == KIND]
    if len(found) == 1:
        return found[0]
    if found:
        raise ConfigError(f"there are {len(found)} {KIND}s; keep one in each file")
    kinds = ", ".join(_shown(each["kind"]) for each in objects[:5] if "kind" in each)
    problem = f"kind: found {kinds}, but no {KIND}" if kinds else f"`kind: {KIND}` is missing"
    raise ConfigError(f"{problem}; the smallest file is\n{_SMALLEST_FILE}")


def _objects(documents: list[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        if not isinstance(document, dict):
            continue
        # `kubectl get` without a name wraps what it finds in a list.
        if document.get("kind") in ("List", f"{KIND}List"):
            items = document.get("items")
            yield from _objects(items if isinstance(items, list) else [])
        else:
            yield document


def _check_envelope(document: dict[str, Any]) -> tuple[str, str | None]:
    """Returns the name and the namespace."""
    _refuse(_unknown_keys(document, (), _TOP_KEYS))
    if document.get("apiVersion") != _API_VERSION:
        raise ConfigError(f"apiVersion: write `apiVersion: {_API_VERSION}`")
    metadata = document.get("metadata")
    if not isinstance(metadata, dict):
        raise ConfigError("metadata.name: is required; add `metadata: {name: chat}`")
    _refuse(_unknown_keys(metadata, ("metadata",), _METADATA_KEYS))
    name, namespace = metadata.get("name"), metadata.get("namespace")
    if not (name and isinstance(name, str)):
        raise ConfigError("metadata.name: give a name that starts with a letter, such as chat")
    if not isinstance(namespace, str | None):
        raise ConfigError("metadata.namespace: must be text; put it in quotes")
    return name, namespace or None


# What the schema allows.


@dataclass(frozen=True)
class _Field:
    types: frozenset[type]
    choices: tuple[Any, ...] = ()

    @property
    def is_section(self) -> bool:
        return any(issubclass(each, Section) for each in self.types)


def _describe(annotation: Any) -> _Field:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return _Field(frozenset(map(type, arguments)), arguments)
    if origin is Annotated:
        return _describe(arguments[0])
    if origin in (None, dict, list, tuple):
        return _Field(frozenset([origin or annotation]))
    parts = [_describe(argument) for argument in arguments]
    return _Field(
        frozenset(each for part in parts for each in part.types),
        tuple(choice for part in parts for choice in part.choices),
    )


def _list_fields(path: FieldPath, annotation: Any) -> Iterator[tuple[FieldPath, _Field]]:
    field = _describe(annotation)
    yield path, field
    for section in field.types:
        if issubclass(section, Section):
            for name, info in section.model_fields.items():
                yield from _list_fields((*path, info.alias or name), info.annotation)


_ROOT = ("spec",)
_FIELDS = dict(_list_fields(_ROOT, Spec))


# Overrides.


def _parse_override(override: str) -> tuple[FieldPath, Any]:
    dotted, equals, text = (part.strip() for part in override.partition("="))
    path = (*_ROOT, *dotted.split("."))
    where = f"--set {_shown(override)}"
    if not (equals and text and all(path)) or len(path) > MAX_DEPTH:
        raise ConfigError(f"{where}: write PATH=VALUE, such as engine.maxSeqLen=4096")
    if path[1] == "spec":
        raise ConfigError(f"{where}: PATH is relative to spec; leave out `spec.`")
    types = _FIELDS[path].types if path in _FIELDS else frozenset()
    clears = text in ("null", "~") and type(None) in types
    if str in types and not clears and text[0] not in "'\"":
        return path, text
    try:
        documents = _parse_yaml(text)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None
    if len(documents) != 1:
        raise ConfigError(f"{where}: VALUE must be one YAML value; put it in quotes")
    return path, documents[0]


def _with_value(data: Any, path: FieldPath, value: Any, depth: int = 1) -> Any:
    """Copies along the path, since a YAML alias may have put one section in two places."""
    if depth == len(path):
        return value
    if not isinstance(data, Mapping | None):
        raise ConfigError(
            f"{_dotted(path[:depth])}: is not a section, so --set cannot reach into it; "
            "set it as a whole"
        )
    data, key = data or {}, path[depth]
    return {**data, key: _with_value(data.get(key), path, value, depth + 1)}


# Validation, and its messages.


def _validate(data: Any, changes: list[tuple[FieldPath, Any]]) -> Spec:
    for path, value in changes:
        data = _with_value(data, path, value)
    problems: list[str] = []
    data = _normalized(data, _ROOT, problems)
    _refuse(problems)
    try:
        return Spec.model_validate(data)
    except ValidationError as error:
        _refuse([_explain(details) for details in error.errors()])
        raise


def _normalized(value: Any, path: FieldPath, problems: list[str]) -> Any:
    """Fills in empty sections and unquotes numbers. Notes unknown fields and stray booleans."""
    field = _FIELDS[path]
    if (
        value is None
        and type(None) not in field.types
        and (field.is_section or dict in field.types)
    ):
        value = {}
    if field.is_section and isinstance(value, Mapping):
        known = [other[-1] for other in _FIELDS if other[:-1] == path]
        problems += _unknown_keys(value, path, known)
        return {
            key: _normalized(item, (*path, key), problems)
            for key, item in value.items()
            if key in known
        }
    if field.types & {int, float} and str not in field.types:
        if isinstance(value, bool):
            problems.append(f"{_dotted(path)}: {_shown(value)} is not a number; write one")
        elif isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value.strip()):
            return int(value)
    return value


def _refuse(problems: list[str]) -> None:
    if len(problems) == 1:
        raise ConfigError(problems[0])
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems[:MAX_PROBLEMS_SHOWN])
        count = f"over {MAX_PROBLEMS_SHOWN}" if problems[MAX_PROBLEMS_SHOWN:] else len(problems)
        raise ConfigError(f"{count} problems:{lines}")


def _unknown_keys(section: Mapping[Any, Any], path: FieldPath, known: Sequence[str]) -> list[str]:
    # Finding a suggestion is slow, so this stops once there are too many to show.
    keys = [key for key in section if key not in known][: MAX_PROBLEMS_SHOWN + 1]
    return [_unknown((*path, str(key)), known) for key in keys]


def _unknown(path: FieldPath, known: Sequence[str]) -> str:
    """Suggests, in order: a close neighbour, the same name elsewhere, anything similar."""
    parent, key = path[:-1], path[-1]
    everywhere = {other[-1] for other in _FIELDS}
    for names, cutoff in ((known, 0.85), (everywhere, 1.0), (known, 0.6), (everywhere, 0.75)):
        name = _nearest(key, names, cutoff)
        if name is None:
            continue
        places = [(*parent, name)] if name in known else _closest_places(name, parent)
        return f"{_dotted(path)}: unknown field; did you mean {' or '.join(map(_dotted, places))}?"
    fix = f"the fields here are {', '.join(known)}" if known else "this section takes none"
    return f"{_dotted(path)}: unknown field; remove it ({fix})"


def _closest_places(name: str, parent: FieldPath) -> list[FieldPath]:
    def distance(place: FieldPath) -> tuple[int, int]:
        return -sum(a == b for a, b in zip(place, parent, strict=False)), len(place)

    places = [place for place in _FIELDS if place[-1] == name]
    least = min(map(distance, places))
    return [place for place in places if distance(place) == least]


def _nearest(word: str, candidates: Iterable[str], cutoff: float) -> str | None:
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


def _explain(error: ErrorDetails) -> str:
    path = (*_ROOT, *map(str, error["loc"]))
    if error["type"] != "value_error":
        return f"{_dotted(path)}: {_problem_and_fix(path, error)}"
    reason = str(error["ctx"]["error"])
    if path == _ROOT:
        # A check across fields starts its message with the path of one of them.
        return f"spec.{reason}"
    if isinstance(error["input"], Mapping):
        return f"{_dotted(path)}: {reason}"
    return f"{_dotted(path)}: {_shown(error['input'])} is not valid; {reason}"


def _problem_and_fix(path: FieldPath, error: ErrorDetails) -> str:
    kind, value = error["type"], error["input"]
    field = _FIELDS.get(path, _Field(frozenset()))
    inner = next((other[-1] for other in _FIELDS if other[:-1] == path), "key")
    if kind == "missing":
        return (
            f"is required; add it, with its `{inner}`"
            if field.is_section
            else "is required; add it"
        )
    if value is None:
        return "is empty; give a value, or remove the field"
    if field.is_section:
        return f"{_shown(value)} is not a section; write it as `{path[-1]}: {{{inner}: ...}}`"
    if field.choices:
        choices = [str(choice) for choice in field.choices]
        near = _nearest(value, choices, 0.5) if isinstance(value, str) else None
        guess = f"did you mean {near}? The" if near else "the"
        return f"{_shown(value)} is not allowed; {guess} choices are {', '.join(choices)}"
    if kind == "string_type" and path[-1].endswith("Timeout"):
        return f"{_shown(value)} has no unit; write a duration such as 500ms, 60s or 5m"
    fix = _FIXES.get(kind) or _FIXES.get(kind.partition("_")[0])
    if fix is None:
        return f"{_shown(value)} is not valid: {error['msg']}"
    return f"{_shown(value)} {fix.format(**error.get('ctx', {}))}"


def _shown(value: Any) -> str:
    """On one line, short, and with no control characters."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    text = text if len(text) <= 80 else f"{text[:77]}..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _dotted(path: FieldPath) -> str:
    return ".".join(key if re.fullmatch(r"[\w-]{1,80}", key) else _shown(key) for key in path)
