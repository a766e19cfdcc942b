"""The base class of the spec's sections, and the custom resource's names."""

import re
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from disagg_api.errors import ConfigError

MAX_TOKENS = 1 << 30

_DURATION = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,3})?)(ms|s|m|h)")
DURATION_PATTERN = f"^{_DURATION.pattern}$"
DURATION_RULE = "write a positive number and a unit, such as 500ms, 60s, 5m or 1h"
_UNIT_S = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
GROUP = "serving.disagg.dev"
VERSION = "v1alpha1"
KIND = "DisaggDeployment"
# A pod's controller-revision-hash label holds 63 characters, and for the last group of a
# LeaderWorkerSet it is "<name>-prefill-<7 of revision>-999-<10 of hash>".
MAX_NAME_LENGTH = 32
NAME_PATTERN = "[a-z]([-a-z0-9]*[a-z0-9])?"
NAME_RULE = (
    f"metadata.name: use at most {MAX_NAME_LENGTH} lower-case letters, digits and hyphens, from a "
    "letter to a letter or digit, as the names of the Service and the pods are made from it"
)


def seconds(duration: str) -> float:
    match = _DURATION.fullmatch(duration)
    if match is None or float(match[1]) == 0:
        raise ValueError(DURATION_RULE)
    return float(match[1]) * _UNIT_S[match[2]]


def _checked_duration(duration: str) -> str:
    seconds(duration)
    return duration


Duration: TypeAlias = Annotated[
    str,
    AfterValidator(_checked_duration),
    Field(json_schema_extra={"pattern": DURATION_PATTERN, "maxLength": 16}),
]
ObjectName: TypeAlias = Annotated[
    str, Field(max_length=253, pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$")
]
Name: TypeAlias = Annotated[str, Field(min_length=1, max_length=1024)]


class Section(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", frozen=True, use_attribute_docstrings=True
    )

    def as_written(self) -> dict[str, Any]:
        """Dumps only the fields that were set, since defaults would override `spec.engine`."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


def merged(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in override.items():
        below = result.get(key)
        both_maps = isinstance(below, dict) and isinstance(value, dict)
        result[key] = merged(result[key], value) if both_maps else value
    return result


def check_name(name: str) -> None:
    """Refuses a deployment's name that would not work on a cluster."""
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(NAME_PATTERN, name):
        raise ConfigError(NAME_RULE)
