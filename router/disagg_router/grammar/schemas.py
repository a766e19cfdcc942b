"""JSON schemas: what llguidance is given of one, and what a tool's says about its parameters."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

Schema: TypeAlias = Mapping[str, Any]

# The references and unions that are followed to find one parameter's types.
MAX_SCHEMA_STEPS = 256
ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})

_ONE = {"items", "additionalItems", "additionalProperties", "propertyNames", "not", "contains"}
_LISTED = {"items", "prefixItems", "anyOf", "oneOf", "allOf"}
_NAMED = {"properties", "patternProperties", "$defs", "definitions"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
# No grammar can enforce the first, and `oneOf` already says what the second does.
_DROPPED = {"uniqueItems", "discriminator", *_ANNOTATIONS}
_FORMATS = (
    *("date-time", "time", "date", "duration", "uuid"),
    *("email", "hostname", "ipv4", "ipv6", "uri"),
)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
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
    return _transformed(schema, _simplified)


def _simplified(schema: dict[str, Any]) -> Any:
    if schema.get("not") == {}:
        return False
    schema = {key: value for key, value in schema.items() if key not in _DROPPED}
    if schema.get("format") not in _FORMATS:
        schema.pop("format", None)
    elif any(each in str(schema.get("pattern")) for each in _LOOKAROUNDS):
        del schema["pattern"]  # It spells out the format.
    names = schema.get("propertyNames")
    if isinstance(names, dict) and not schema.keys() & {"properties", "patternProperties"}:
        values = schema.get("additionalProperties", True)
        match [*(item for item in names.items() if item != ("type", "string"))]:
            case []:
                pass
            case [("enum", [*keys])] if all(isinstance(key, str) for key in keys):
                schema |= {**_NO_PARAMETERS, "properties": dict.fromkeys(keys, values)}
            case [("pattern", str(pattern))]:
                schema |= {**_NO_PARAMETERS, "patternProperties": {pattern: values}}
            case _:
                return schema
        del schema["propertyNames"]
    elif names in ({}, {"type": "string"}, True):
        del schema["propertyNames"]
    return schema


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


class ToolSchema(NamedTuple):
    parameters: Schema | None = None
    strict: bool = False

    def for_grammar(self) -> Schema:
        schema = enforceable({**(self.parameters or _NO_PARAMETERS), "type": "object"})
        return schema or {"allOf": [schema]}

    def property_names(self) -> set[str]:
        return {name for each in self.options(self.parameters) for name in _properties(each)}

    def allows(self, key: str) -> bool:
        closed = (self.parameters or {}).get("additionalProperties") is False
        is_listed = key in self.property_names() or "patternProperties" in (self.parameters or {})
        return is_listed or not closed

    def options_of(self, key: str) -> list[Schema]:
        """Returns the alternatives for a parameter. One that the schema lacks is a string."""
        roots = self.options(self.parameters)
        found = [_properties(root)[key] for root in roots if key in _properties(root)]
        others = [root.get("additionalProperties") for root in roots]
        found = found or [each for each in others if each not in (None, False)]
        return self.options({"anyOf": found}) if found else [{"type": "string"}]

    def options(self, schema: object) -> list[Schema]:
        """Returns a schema's alternatives, with references followed and unions taken apart."""
        steps = list(islice(self._expand(schema), MAX_SCHEMA_STEPS))
        found = [each for each in steps if each is not None]
        return [*found, {}] if len(steps) == MAX_SCHEMA_STEPS else found

    def _expand(self, schema: object) -> Iterator[Schema | None]:
        """Yields once for each step, so that the caller can end a cycle of references."""
        pending = [schema]
        while pending:
            match each := pending.pop():
                case {"$ref": str(target), **rest}:
                    pending.append(_merged(rest, self._resolved(target)))
                case {"allOf": [*parts], **rest}:
                    pending.append(_merged(rest, *parts[:MAX_SCHEMA_STEPS]))
                case {"anyOf": [*parts], **rest} | {"oneOf": [*parts], **rest}:
                    pending += (_merged(rest, part) for part in parts[MAX_SCHEMA_STEPS::-1])
                case _ if each is not False:
                    yield each if isinstance(each, Mapping) else {}
                    continue
            yield None

    def _resolved(self, target: str) -> object:
        found: Any = self.parameters if target.startswith("#") else {}
        for step in target.split("/")[1:]:
            if isinstance(found, list):
                found = {str(index): each for index, each in enumerate(found)}
            key = step.replace("~1", "/").replace("~0", "~")
            found = found.get(key, {}) if isinstance(found, Mapping) else {}
        return found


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
                types.update(map(type_of, values))
            case {"const": value}:
                types.add(type_of(value))
            case {"type": [*names]}:
                types.update(map(str, names))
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
