"""Merges a user's pod template over ours, as a strategic merge patch does.

Maps merge key by key, the lists in `MERGE_KEYS` merge item by item, and other lists are replaced.
`$patch: delete` removes a map or an item, and `$patch: replace` replaces one. Null removes any key,
where it gets this far: `kubectl apply` drops it.
"""

import re
from typing import Any

from disagg_api.errors import ConfigError
from disagg_api.kubernetes import Object

MAX_DEPTH = 32
MERGE_KEYS = {
    "containers": "name",
    "env": "name",
    "imagePullSecrets": "name",
    "initContainers": "name",
    "ports": "containerPort",
    "volumeMounts": "mountPath",
    "volumes": "name",
}
# Where the operator goes on to read the result, so a value of another shape has to be refused.
_LISTS = re.compile(r"\.spec\.(containers|volumes)$")
_MAPS = re.compile(r"\.metadata\.labels$|\]\.(emptyDir|resources(\.limits|\.requests)?)$")


def merge(base: Object, patch: object, path: str) -> Object:
    """Merges `patch` over `base`. `path` locates it in the spec, for error messages."""
    return _merge_map(base, patch, path, MAX_DEPTH)


def _merge_map(base: Object, patch: object, path: str, depth_left: int) -> Object:
    if not isinstance(patch, dict):
        raise ConfigError(f"{path}: write a map of fields here")
    if depth_left == 0:
        raise ConfigError(f"{path}: a template nests at most {MAX_DEPTH} deep")
    result = {} if patch.get("$patch") == "replace" else dict(base)
    for field, value in patch.items():
        if (field, value) == ("$patch", "replace"):
            continue
        if not isinstance(field, str) or field.startswith("$"):
            raise ConfigError(f"{path}.{field}: use a field, `$patch: replace` or `$patch: delete`")
        if value in (None, {"$patch": "delete"}):
            result.pop(field, None)
        else:
            below = result.get(field)
            result[field] = _merge_field(field, below, value, f"{path}.{field}", depth_left - 1)
    return result


def _merge_field(field: str, base: Any, patch: object, path: str, depth_left: int) -> object:
    # A label may be called "env" too.
    is_list = isinstance(base, list) or isinstance(patch, list) or _LISTS.search(path)
    if field in MERGE_KEYS and is_list:
        return _merge_list(field, base or [], patch, path, depth_left)
    if isinstance(base, dict) or isinstance(patch, dict) or _MAPS.search(path):
        return _merge_map(base if isinstance(base, dict) else {}, patch, path, depth_left)
    # A pod takes `cpu: 0.5`, but a custom resource only as text. Only quantities are fractions.
    return str(patch) if isinstance(patch, float) and not patch.is_integer() else patch


def _merge_list(
    field: str, base: list[Object], patch: object, path: str, depth_left: int
) -> list[Object]:
    if not isinstance(patch, list):
        raise ConfigError(f"{path}: write a list here")
    key = MERGE_KEYS[field]
    items = {item[key]: item for item in base}
    seen = set()
    for index, item in enumerate(patch):
        where = f"{path}[{index}]"
        if not isinstance(item, dict) or not isinstance(item.get(key), str | int):
            raise ConfigError(f"{where}: give each item its `{key}`")
        if item[key] in seen:
            raise ConfigError(f"{where}: an earlier item has the same `{key}`; keep one of them")
        seen.add(item[key])
        if item.get("$patch") == "delete":
            items.pop(item[key], None)
        else:
            below = _retained(field, items.get(item[key], {}), item)
            items[item[key]] = _merge_map(below, item, where, depth_left)
    return list(items.values())


def _retained(field: str, ours: Object, theirs: Object) -> Object:
    """Drops our source of an env variable or volume, since each may have only one."""
    if field == "env":
        return {}
    if field == "volumes":
        return {source: value for source, value in ours.items() if source in theirs}
    return ours
