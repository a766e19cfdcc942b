"""Finds the one DisaggDeployment among a file's documents, and checks all but its spec."""

from collections.abc import Iterator
from typing import Any

from disagg_api.errors import ConfigError
from disagg_api.spec import GROUP, KIND, VERSION
from disagg_api.spec_file.problems import refuse, shown, unknown_keys

API_VERSION = f"{GROUP}/{VERSION}"
_TOP_KEYS = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA_KEYS = (
    *("name", "namespace", "labels", "annotations", "generateName", "finalizers"),
    *("uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp"),
    *("deletionGracePeriodSeconds", "ownerReferences", "managedFields", "selfLink"),
)
_SMALLEST_FILE = (
    f"  apiVersion: {API_VERSION}\n  kind: {KIND}\n  metadata: {{name: chat}}\n"
    "  spec:\n    model: {name: HUB_ID_OR_FOLDER}"
)


def the_deployment(documents: list[Any]) -> dict[str, Any]:
    objects = list(_objects(documents))
    found = [each for each in objects if each.get("kind") == KIND]
    if len(found) == 1:
        return found[0]
    if found:
        raise ConfigError(f"there are {len(found)} {KIND}s; keep one in each file")
    kinds = ", ".join(shown(each["kind"]) for each in objects[:5] if "kind" in each)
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


def check_envelope(document: dict[str, Any]) -> tuple[str, str | None]:
    """Returns the name and the namespace."""
    refuse(unknown_keys(document, (), _TOP_KEYS))
    if document.get("apiVersion") != API_VERSION:
        raise ConfigError(f"apiVersion: write `apiVersion: {API_VERSION}`")
    metadata = document.get("metadata")
    if not isinstance(metadata, dict):
        raise ConfigError("metadata.name: is required; add `metadata: {name: chat}`")
    refuse(unknown_keys(metadata, ("metadata",), _METADATA_KEYS))
    name, namespace = metadata.get("name"), metadata.get("namespace")
    if not (name and isinstance(name, str)):
        raise ConfigError("metadata.name: give a name that starts with a letter, such as chat")
    if not isinstance(namespace, str | None):
        raise ConfigError("metadata.namespace: must be text; put it in quotes")
    return name, namespace or None
