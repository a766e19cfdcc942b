"""What all ranks of a worker must agree on, or their collectives would hang or add up wrongly."""

import json
from collections.abc import Iterator, Mapping
from functools import partial

from pydantic import BaseModel

from disagg_api import __version__
from disagg_worker.server.pod import Pod


def shared_settings(pod: Pod) -> dict[str, str]:
    """Returns the settings that all ranks must share, or their collectives would hang or be
    wrong."""
    dump = partial(BaseModel.model_dump, mode="json", by_alias=True)
    settings = {
        "the version of disagg": __version__,
        "--role": pod.role,
        "--nodes": pod.nodes,
        "model": dump(pod.spec.model, include={"name", "revision", "dtype", "quantization"}),
        f"{pod.role}.parallel": dump(pod.spec.role(pod.role).parallel),
        "engine": dump(pod.engine, exclude={"threads"}) | {"device": pod.device},
    }
    return dict(_flattened(settings, ""))


def difference(leaders: Mapping[str, str], followers: Mapping[str, str]) -> str | None:
    for path, value in leaders.items():
        if (theirs := followers.get(path, "nothing")) != value:
            return f"{path}: the follower has {theirs}, and its leader {value}"
    return None


def _flattened(section: Mapping[str, object], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(value)
