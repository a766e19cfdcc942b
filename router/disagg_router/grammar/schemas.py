"""JSON schemas: what llguidance is given of one, and what a tool's says about its parameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = Mapping[str, Any]

# The keywords, properties and constants that are followed for one question about a schema.
MAX_SCHEMA_WORK = 1 << 12
ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})

_ONE = {"items", "additionalItems", "additionalProperties", "propertyNames", "not", "contains"}
_LISTED = {"items", "prefixItems", "anyOf", "oneOf", "allOf"}
_NAMED = {"properties", "patternProperties", "$defs", "definitions"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
# No grammar can enforce `uniqueItems`.
_DROPPED = {"uniqueItems", "discriminator", *_ANNOTATIONS}
_FORMATS = (
    *("date-time", "time", "date", "duration", "uuid"),
    *("email", "hostname", "ipv4", "ipv6", "uri"),
)
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_NO_PARAMETERS: dict[str, Any] = {"properties": {}, "additionalProperties": False}
_TYPE_NAMES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


def _transformed(schema: Any, change: Callable[[dict[str, Any]], Any]) -> Any:
    """Changes each subschema, from the inside out. Names and constants are left alone."""
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _LISTED and isinstance(value, list):
            copy[key] = [_transformed(each, change) for each in value]
        elif key in _NAMED and isinstance(value, dict):
            copy[key] = {name: _transformed(each, change) for name, each in value.items()}
        elif key in _ONE:
            copy[key] = _transformed(value, change)
    return change(copy)


def enforceable(schema: Any) -> Any:
    """Rewrites what zod and pydantic emit and llguidance refuses."""
    work = 0

    def change(each: dict[str, Any]) -> Any:
        nonlocal work
        names = each.get("propertyNames")
        if isinstance(names, dict) and isinstance(target := names.get("$ref"), str):
            names = _resolved(schema, target)
        if isinstance(names, dict) and (work := work + _size(names)) <= MAX_SCHEMA_WORK:
            each = _without_property_names(each, names)
        return _simplified(each)

    return _transformed(schema, change)


def _simplified(schema: dict[str, Any]) -> Any:
    if schema.get("not") == {}:
        return False
    if "discriminator" in schema and "oneOf" in schema and "anyOf" not in schema:
        # Its tags keep the alternatives apart, which llguidance cannot see through a `$ref`.
        schema["anyOf"] = schema.pop("oneOf")
    schema = {key: value for key, value in schema.items() if key not in _DROPPED}
    if schema.get("format") not in _FORMATS:
        schema.pop("format", None)
    elif _looks_around(schema):
        del schema["pattern"]  # It spells out the format.
    # An answer that fits the other alternatives still fits. So pydantic's Decimal is a number.
    options = schema.get("anyOf")
    if isinstance(options, list) and (kept := [o for o in options if not _looks_around(o)]):
        schema["anyOf"] = kept
    return schema


def _without_property_names(schema: dict[str, Any], names: Schema) -> dict[str, Any]:
    """Says what a record's keys may be with keywords that llguidance has, if they can."""
    rest = {key: value for key, value in schema.items() if key != "propertyNames"}
    limits = {k: v for k, v in names.items() if k not in _DROPPED and (k, v) != ("type", "string")}
    if not limits:
        return rest
    if schema.keys() & {"properties", "patternProperties"}:
        return schema
    values = schema.get("additionalProperties", True)
    match limits:
        case {"enum": [*keys], **other} if not other and all(isinstance(k, str) for k in keys):
            return rest | _NO_PARAMETERS | {"properties": dict.fromkeys(keys, values)}
        case {"pattern": str(pattern), **other} if other.keys() <= {"format"}:
            pass
        case {"format": "uuid", **other} if not other:
            pattern = _UUID
        case _ if limits.keys() <= {"minLength", "maxLength"}:
            pattern = f"^.{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}}$"
        case _:
            return schema
    return rest | _NO_PARAMETERS | {"patternProperties": {pattern: values}}


def _looks_around(schema: object) -> bool:
    pattern = schema.get("pattern") if isinstance(schema, dict) else None
    return isinstance(pattern, str) and any(each in pattern for each in _LOOKAROUNDS)


def rebased(schema: Any, home: str) -> Any:
    """Rewrites local `$ref`s for a schema whose root has moved to `home`."""
    if isinstance(schema, list):
        return [rebased(each, home) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: rebased(value, home) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = home + target[1:]
    return moved


@dataclass(frozen=True)
class ToolSchema:
    parameters: Schema | None = None
    strict: bool = False

    def for_grammar(self) -> Schema:
        schema = enforceable({**(self.parameters or _NO_PARAMETERS), "type": "object"})
        return schema or {"allOf": [schema]}

    @cached_property
    def property_names(self) -> set[str]:
        return {name for root in self._roots for name in _properties(root)}

    def allows(self, key: str) -> bool:
        closed = (self.parameters or {}).get("additionalProperties") is False
        is_listed = key in self.property_names or "patternProperties" in (self.parameters or {})
        return is_listed or not closed

    def options_of(self, key: str) -> list[Schema]:
        """Returns the alternatives for a parameter. One that the schema lacks is a string."""
        found = [_properties(root)[key] for root in self._roots if key in _properties(root)]
        others = [root.get("additionalProperties") for root in self._roots]
        found = found or [each for each in others if each not in (None, False)]
        return self._options(found) if found else [{"type": "string"}]

    @cached_property
    def _roots(self) -> list[Schema]:
        return self._options([self.parameters])

    def _options(self, pending: list[object]) -> list[Schema]:
        """Follows references and takes unions apart. Beyond the limit, any value will do."""
        found: list[Schema] = []
        work = 0
        while pending:
            if work > MAX_SCHEMA_WORK:
                return [*found, {}]
            work += _size(each := pending.pop())
            match each:
                case {"$ref": str(target), **rest}:
                    pending.append(_merged(rest, _resolved(self.parameters, target)))
                case {"allOf": [*parts], **rest}:
                    work += sum(map(_size, parts[:MAX_SCHEMA_WORK]))
                    pending.append(_merged(rest, *parts[:MAX_SCHEMA_WORK]))
                case {"anyOf": [*parts], **rest} | {"oneOf": [*parts], **rest}:
                    if (work := work + len(parts) * _size(rest)) > MAX_SCHEMA_WORK:
                        return [*found, {}]
                    pending += (_merged(rest, part) for part in reversed(parts))
                case _ if each is not False:
                    found.append(each if isinstance(each, Mapping) else {})
        return found


def _resolved(root: object, target: str) -> object:
    found = root if target.startswith("#") else {}
    for step in target[:MAX_SCHEMA_WORK].split("/")[1:]:
        if isinstance(found, list) and step.isdecimal() and int(step) < len(found):
            found = found[int(step)]
        elif isinstance(found, Mapping):
            found = found.get(unquote(step).replace("~1", "/").replace("~0", "~"))
        else:
            return {}
    return found


def _size(schema: object) -> int:
    if not isinstance(schema, Mapping):
        return 1
    parts = (schema, *map(schema.get, ("properties", "enum", "type")))
    return 1 + sum(len(part) for part in parts if isinstance(part, Mapping | list))


def _merged(*parts: object) -> object:
    if any(part is False for part in parts):
        return False
    schemas = [part for part in parts if isinstance(part, Mapping)]
    merged = {key: value for part in schemas for key, value in part.items()}
    if "properties" in merged:
        merged["properties"] = {k: v for part in schemas for k, v in _properties(part).items()}
    return merged


def _properties(schema: Schema) -> Schema:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def types_of(options: list[Schema]) -> frozenset[str]:
    """Returns the JSON types that any of the alternatives allows."""
    types: set[str] = set()
    for option in options:
        match option:
            case {"type": str(name)}:
                types.add(name)
            case {"enum": [*values]}:
                types.update(_TYPE_NAMES.get(kind, "number") for kind in set(map(type, values)))
            case {"const": value}:
                types.add(type_of(value))
            case {"type": [*names]}:
                types.update(map(str, names[: len(ALL_TYPES)]))
            case {"properties": _}:
                types.add("object")
            case {"items": _} | {"prefixItems": _}:
                types.add("array")
            case _:
                return ALL_TYPES
    return frozenset(types) if types <= ALL_TYPES else ALL_TYPES


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "number")


def is_plain_text(options: list[Schema]) -> bool:
    """Whether a grammar can hold it to its schema without the quotes and escapes of JSON."""
    known = {"type", "enum", "const", "minLength", "maxLength"}
    simple = [_simplified(dict(option)) for option in options]
    is_text = types_of(options) - {"null"} == {"string"}
    return is_text and all(each and each.keys() <= known for each in simple)
