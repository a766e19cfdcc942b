"""Labels and annotations that a user puts on an object of the operator's."""

import re
from typing import Annotated

from pydantic import Field, field_validator

from disagg_api.spec.base import GROUP, Section

_NAME = r"[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"
_NAME_RULE = "at most 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end"
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_KEY = re.compile(rf"((?=[^/]{{1,253}}/){_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_NAME}")
_OURS = re.compile(rf"{re.escape(GROUP)}/.*")
# LeaderWorkerSet finds its StatefulSets by its labels, and copies the set's own onto them.
_RESERVED_LABELS = re.compile(
    rf"{_OURS.pattern}|app\.kubernetes\.io/(name|instance|component|managed-by)"
    r"|leaderworkerset\.sigs\.k8s\.io/.*"
)


class Metadata(Section):
    """For the role's LeaderWorkerSet, where Kueue, Volcano and exclusive topology read their
    settings. A change makes a new revision. Those of pods go in `template.metadata`."""

    labels: dict[str, str] = Field({}, max_length=64)
    """Up to 64, such as `kueue.x-k8s.io/queue-name`."""
    # Together they stay within the 256 KiB that Kubernetes allows.
    annotations: dict[str, Annotated[str, Field(max_length=1024)]] = Field({}, max_length=48)
    """Up to 48 of 1,024 characters, such as `leaderworkerset.sigs.k8s.io/exclusive-topology`."""

    @field_validator("labels")
    @classmethod
    def _check_labels(cls, labels: dict[str, str]) -> dict[str, str]:
        for key, value in labels.items():
            _check_key(key, _RESERVED_LABELS)
            if value and not re.fullmatch(_NAME, value):
                raise ValueError(f"give {key} a value of {_NAME_RULE}")
        return labels

    @field_validator("annotations")
    @classmethod
    def _check_annotations(cls, annotations: dict[str, str]) -> dict[str, str]:
        for key in annotations:
            _check_key(key, _OURS)
        return annotations


def _check_key(key: str, reserved: re.Pattern[str]) -> None:
    if not _KEY.fullmatch(key):
        raise ValueError(f"{key[:80]!r} is no key; write an optional `domain/`, then {_NAME_RULE}")
    if reserved.fullmatch(key):
        raise ValueError(f"the operator or LeaderWorkerSet sets {key}; leave it out")
