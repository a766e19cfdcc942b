"""The JSON schema of a list of tool calls, for a client that requires one."""

from collections.abc import Mapping
from typing import Any

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def calls_schema(
    tools: Mapping[str, Mapping[str, Any] | None], *, only_one: bool
) -> dict[str, Any]:
    definitions, calls = {}, []
    for index, (name, parameters) in enumerate(tools.items()):
        home = f"#/$defs/{index}"
        definitions[str(index)] = _moved({**(parameters or _NO_PARAMETERS), "type": "object"}, home)
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": {"$ref": home}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    most = {"maxItems": 1} if only_one else {}
    return {"$defs": definitions, "type": "array", "items": {"anyOf": calls}, "minItems": 1, **most}


def _moved(schema: object, home: str) -> object:
    """Its references counted from its own root, which now lies at `home`."""
    if isinstance(schema, list):
        return [_moved(each, home) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, home) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = home + target[1:]
    return moved
