"""One host's part of a worker: its ranks and addresses, and the settings that all must share."""

import ipaddress
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from disagg_api import __version__
from disagg_api.errors import ConfigError
from disagg_api.rpc import Tls, join_address
from disagg_api.spec import RoleName, Spec
from disagg_api.spec.engine import Engine


@dataclass(frozen=True, slots=True, kw_only=True)
class Pod:
    """The arguments of `disagg worker`. Construction raises ConfigError if they cannot work."""

    spec: Spec
    role: RoleName
    token: str = field(repr=False)
    tls: Tls
    host: str
    port: int
    http_port: int
    termination_log: Path | None
    # Ranks that share one memory. None counts only this pod's.
    neighbours: int | None
    node: int
    nodes: int
    leader_host: str | None
    # Equal for workers that compete for the same cores or GPUs. Empty if it has its own.
    device_id: str = ""
    # The file through which it shares cores with other workers, and its own row there.
    core_table: tuple[Path, int] | None = None

    def __post_init__(self) -> None:
        if _is_wildcard(self.host):
            raise ConfigError(
                f"--host {self.host}: peers connect to this address, so give a real one"
            )
        if self.all_ranks % self.nodes:
            raise ConfigError(
                f"--nodes (LWS_GROUP_SIZE): {self.nodes} must divide {self.role}'s "
                f"parallel.tensor times parallel.pipeline, {self.all_ranks}"
            )
        if self.node >= self.nodes:
            raise ConfigError(
                f"--node (LWS_WORKER_INDEX): {self.node} must be below --nodes, {self.nodes}"
            )
        if self.node and not self.leader_host:
            raise ConfigError(
                f"--leader (LWS_LEADER_ADDRESS): node {self.node} needs node 0's host"
            )

    @property
    def engine(self) -> Engine:
        return self.spec.engine_for(self.role)

    @property
    def leader_address(self) -> str:
        host = self.leader_host if self.node and self.leader_host else self.host
        return join_address(host, self.port)

    @property
    def memory_sharers(self) -> int:
        return self.neighbours or (1 if self.device == "cuda" else len(self.ranks))

    @property
    def device(self) -> str:
        return self.spec.device_for(self.role)

    @property
    def all_ranks(self) -> int:
        return self.spec.role(self.role).parallel.ranks

    @property
    def ranks(self) -> range:
        """This pod's ranks: consecutive, so that all-reduces cross as few pods as possible."""
        count = self.all_ranks // self.nodes
        return range(self.node * count, (self.node + 1) * count)


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False  # A name. Binding will tell.


def shared_settings(pod: Pod) -> dict[str, str]:
    """Returns the settings that all ranks must share, or their collectives would hang or be
    wrong."""
    dump = partial(BaseModel.model_dump, mode="json", by_alias=True)
    settings = {
        "the version of disagg": __version__,
        "--role": pod.role,
        "--nodes": pod.nodes,
        "model": dump(pod.spec.model, include={"name", "revision", "dtype", "quantization"}),
        "model.adapters": "unset" if pod.spec.model.adapters is None else "a list",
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
