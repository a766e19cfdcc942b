"""A container's environment and command line, resolved as a kubelet resolves them."""

import base64
import re
from collections.abc import Mapping

from pydantic import ByteSize, TypeAdapter

from e2e.harness.api import Api, ApiError, Object


class ContainerConfigError(Exception):
    """The container cannot start yet, or asks for something that the test node lacks."""


def expand(text: str, variables: Mapping[str, str]) -> str:
    """$(NAME) is replaced if NAME is defined, and $$ is one $."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda match: "$" if match[1] is None else variables.get(match[1], match[0]),
        text,
    )


def field_of(pod: Object, path: str) -> str:
    """A downward API field, such as status.podIP or metadata.labels['app']."""
    section, _, rest = path.partition(".")
    if keyed := re.fullmatch(r"(labels|annotations)\['(.+)'\]", rest):
        return str(pod[section].get(keyed[1], {}).get(keyed[2], ""))
    return str(pod[section][rest])


async def read_data(
    api: Api, pod: Object, plural: str, name: str, optional: bool
) -> dict[str, bytes]:
    """The contents of a ConfigMap or a Secret in the pod's namespace."""
    path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/{plural}/{name}"
    try:
        data = (await api.request("GET", path)).get("data", {})
    except ApiError as error:
        if optional:
            return {}
        raise ContainerConfigError(f'{plural.removesuffix("s")} "{name}" not found') from error
    decode = base64.b64decode if plural == "secrets" else str.encode
    return {key: decode(value) for key, value in data.items()}


async def environment(api: Api, pod: Object, container: Object) -> dict[str, str]:
    if "envFrom" in container:
        raise ContainerConfigError("the test node has no envFrom")
    variables: dict[str, str] = {}
    for entry in container.get("env", []):
        if "valueFrom" not in entry:
            variables[entry["name"]] = expand(entry.get("value", ""), variables)
        elif (value := await _value_from(api, pod, container, entry["valueFrom"])) is not None:
            variables[entry["name"]] = value
    return variables


async def _value_from(api: Api, pod: Object, container: Object, source: Object) -> str | None:
    ((kind, reference),) = source.items()
    if kind == "fieldRef":
        return field_of(pod, reference["fieldPath"])
    if kind == "resourceFieldRef":
        section, _, resource = reference["resource"].partition(".")
        # With no limit, a kubelet gives what the node has.
        size = container["resources"].get(section, {}).get(resource, "1Ti")
        return str(int(TypeAdapter(ByteSize).validate_python(f"{size}B")))
    plural = {"secretKeyRef": "secrets", "configMapKeyRef": "configmaps"}.get(kind)
    if plural is None:
        raise ContainerConfigError(f"the test node has no {kind}")
    name, key, optional = reference["name"], reference["key"], reference.get("optional", False)
    value = (await read_data(api, pod, plural, name, optional)).get(key)
    if value is None and not optional:
        raise ContainerConfigError(f"couldn't find key {key} in {name}")
    return None if value is None else value.decode()
