"""The page that lists every field of the spec, made from the same schema as the CRD."""

import json
from collections.abc import Iterator

from disagg_api import spec
from disagg_api.kubernetes import Object
from disagg_operator.codegen.crd import spec_schema

_INTRODUCTION = f"""\
# Configuration

One file describes a deployment, for `disagg serve -f` and for `kubectl apply -f`. Only
`model.name` is required, and an unknown field is an error. `disagg check -f FILE` validates a file,
and `kubectl explain disaggdeployment.spec` shows these descriptions on a cluster.

```yaml
apiVersion: {spec.GROUP}/{spec.VERSION}
kind: {spec.KIND}
metadata:
  name: chat
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
```

A duration is a positive number and a unit: `500ms`, `60s`, `5m` or `1h`. For pod templates, see
[Kubernetes](kubernetes.md#customizing-pods).
"""


def page() -> str:
    sections = dict(spec_schema()["properties"])
    parts = [_INTRODUCTION]
    for name, section in sections.items():
        if name == "prefill":
            # Both roles have the same fields, and the engine's have a section of their own.
            section["properties"]["engine"].pop("properties")
            parts.append(_section("`prefill` and `decode`", f"{spec.Role.__doc__}", section))
        elif name != "decode":
            parts.append(_section(f"`{name}`", section["description"], section))
    return "\n".join(parts)


def _section(title: str, description: str, schema: Object) -> str:
    lines = [f"## {title}", "", description]
    if rows := list(_rows(schema, "")):
        lines += ["", "| Field | Values | Default | Meaning |", "|---|---|---|---|", *rows]
    return "\n".join(lines) + "\n"


def _rows(schema: Object, prefix: str) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        default = "required" if name in schema.get("required", ()) else ""
        if field.get("default", {}) != {}:
            default = _literal(field["default"])
        yield f"| `{prefix}{name}` | {_values(field)} | {default} | {field['description']} |"
        yield from _rows(field, f"{prefix}{name}.")
        yield from _rows(field.get("items", {}), f"{prefix}{name}[].")


def _values(field: Object) -> str:
    if "enum" in field:
        return ", ".join(map(_literal, field["enum"]))
    if "maximum" in field:
        above = "over " if field.get("exclusiveMinimum") else ""
        return f"{above}{field['minimum']} to {field['maximum']}"
    if "x-kubernetes-validations" in field:
        return "duration"
    return "map" if field["type"] == "object" else str(field["type"])


def _literal(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"
