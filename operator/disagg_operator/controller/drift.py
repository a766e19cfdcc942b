"""Tells whether an object needs to be applied, without asking the API server.

Values cannot be compared, as the server and its webhooks add defaults and respell quantities. But
a checksum on the object shows whether we last applied the same content, and whoever has changed or
removed one of those fields since has thereby taken it out of our entry in `managedFields`.
"""

import json

from disagg_api.kubernetes import Object
from disagg_api.spec import GROUP, merged
from disagg_operator.resources.owner import MANAGER, digest

CHECKSUM_ANNOTATION = f"{GROUP}/checksum"


def stamped(wanted: Object) -> Object:
    return merged(wanted, {"metadata": {"annotations": {CHECKSUM_ANNOTATION: digest(wanted, 16)}}})


def is_current(wanted: Object, existing: Object) -> bool:
    metadata = existing["metadata"]
    if metadata.get("annotations", {}).get(CHECKSUM_ANNOTATION) != digest(wanted, 16):
        return False
    return any(
        (entry["manager"], entry["operation"]) == (MANAGER, "Apply")
        and _covers(entry["fieldsV1"], _tracked(wanted))
        for entry in metadata.get("managedFields", ())
    )


def _tracked(item: Object) -> Object:
    """Strips the object's identity, which `managedFields` does not list."""
    metadata = _without(item["metadata"], "name", "namespace")
    return _without(item, "apiVersion", "kind") | {"metadata": metadata}


def _without(fields: Object, *names: str) -> Object:
    return {name: value for name, value in fields.items() if name not in names}


def _covers(owned: Object, value: object) -> bool:
    """Whether `owned`, in FieldsV1 format, has every field of `value`. An empty map owns all."""
    if not owned:
        return True
    if isinstance(value, dict):
        return all(
            inner == [] or (f"f:{name}" in owned and _covers(owned[f"f:{name}"], inner))
            for name, inner in value.items()
        )
    if isinstance(value, list):
        return all(
            any(_identifies(key, item) and _covers(inner, item) for key, inner in owned.items())
            for item in value
        )
    return True


def _identifies(key: str, item: object) -> bool:
    if key.startswith("k:") and isinstance(item, dict):
        # A key has fields that the item left to their defaults too, such as a port's protocol.
        return all(item.get(name, value) == value for name, value in json.loads(key[2:]).items())
    return key.startswith("v:") and json.loads(key[2:]) == item
