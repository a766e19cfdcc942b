"""Turns a spec into the processes that serve it: their names, arguments and addresses."""

import ipaddress
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from disagg_api.rpc import join_address
from disagg_api.security.certificates import AUTHORITY_FILE, mutual_tls, router_tls
from disagg_api.security.keys import api_keys
from disagg_api.spec import ROLES, RoleName, Spec, seconds
from disagg_api.spec.security import Security
from disagg_cli.client import AUTHORITY_VARIABLE, KEY_VARIABLE
from disagg_cli.launcher.devices import Cores, GpuAssignment
from disagg_cli.launcher.ports import Ports
from disagg_cli.options import LOOPBACK
from disagg_worker.server.fork import VISIBLE_GPUS

_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": LOOPBACK, "::": "::1"}


def check_security(security: Security) -> None:
    """Raises ConfigError for key or certificate files that a child would refuse."""
    api_keys(security.api_keys)
    router_tls(security.tls)
    mutual_tls(security.mutual_tls)


@dataclass(frozen=True)
class PublicEndpoint:
    """How a client on this machine reaches the router."""

    url: str
    needs_key: bool = False
    # The private CA that signed the router's certificate.
    authority: Path | None = None

    @classmethod
    def at(cls, host: str, port: int, security: Security) -> Self:
        needs_key, certificate = security.api_keys is not None, router_tls(security.tls)
        if certificate is None:
            return cls(f"http://{join_address(host, port)}", needs_key)
        address = join_address(_name_for(host, certificate.current().names), port)
        authority = certificate.path.absolute() / AUTHORITY_FILE
        return cls(f"https://{address}", needs_key, authority if authority.is_file() else None)

    def banner(self, model: str) -> str:
        """Returns the ready message. It shows /v1/completions, which needs no chat template."""
        body = {"model": model, "prompt": "The capital of France is", "max_tokens": 16}
        curl = shlex.join(
            [
                *("curl", f"{self.url}/v1/completions"),
                *("-H", "Content-Type: application/json", "-d", json.dumps(body)),
            ]
        )
        chat, heading = shlex.join(["disagg", "chat", "--url", self.url]), ""
        if self.authority:
            quoted = shlex.quote(str(self.authority))
            curl, chat = f"{curl} --cacert {quoted}", f"{AUTHORITY_VARIABLE}={quoted} {chat}"
        if self.needs_key:
            curl += f' -H "Authorization: Bearer ${KEY_VARIABLE}"'
            heading = f"Export one of its API keys as {KEY_VARIABLE}.\n"
        return f"\nReady at {self.url}\n{heading}\n  {curl}\n  {chat}\n\nCtrl-C stops it.\n\n"


def _name_for(host: str, names: tuple[str, ...]) -> str:
    """Picks a host name from the certificate, since clients verify the one in the URL."""
    usable = [_canonical(name) for name in names if "*" not in name]
    return next((name for name in (host, "localhost", *usable) if name in usable), host)


def _canonical(name: str) -> str:
    try:
        return str(ipaddress.ip_address(name))
    except ValueError:
        return name


@dataclass(frozen=True)
class Invocation:
    """How to start one process, and how to watch it."""

    name: str
    # What follows `disagg`.
    arguments: tuple[str, ...]
    url: str
    # Answers 200 once the process has finished starting.
    started_path: str
    drain_timeout_s: float
    environment: dict[str, str] = field(default_factory=dict)
    # None: any that the launcher may use.
    cores: frozenset[int] | None = None
    # Open files that its arguments name.
    descriptors: tuple[int, ...] = ()


@dataclass(frozen=True)
class Layout:
    spec: Spec
    router: Invocation
    # By gRPC address, which is how the router's /status names them.
    workers: dict[str, Invocation]
    public_endpoint: PublicEndpoint


def lay_out(
    spec: Spec,
    host: str,
    port: int,
    ports: Ports,
    log_level: str,
    cores: Cores | None,
    core_table: int,
) -> Layout:
    """`core_table` is an open file with a row for each worker."""
    gpus = GpuAssignment(spec)
    workers: dict[str, Invocation] = {}
    endpoints = []
    for role in ROLES:
        for index in range(spec.role(role).replicas):
            name = f"{role}-{index}"
            address, invocation = worker_invocation(name, role, spec, LOOPBACK, ports, log_level)
            endpoints.append(f"{role}={address}")
            environment = gpus.next_environment(role)
            sharing = ["--neighbours", str(gpus.neighbours(role))]
            if environment:
                sharing += ["--device-id", environment[VISIBLE_GPUS]]
            elif not cores and spec.engine_for(role).threads is None:
                sharing += ["--device-id", "cpu"]
                if spec.role(role).parallel.ranks == 1:
                    sharing += ["--core-table", f"/dev/fd/{core_table}", str(len(workers))]
            workers[address] = replace(
                invocation,
                arguments=(*invocation.arguments, *sharing),
                environment=environment,
                cores=cores.get((role, index)) if cores else None,
                descriptors=(core_table,),
            )
    router = router_invocation(spec, host, port, endpoints, log_level)
    if spec.security.tls or spec.security.api_keys:
        router = _with_plain_port(router, ports.reserve(LOOPBACK))
    public_endpoint = PublicEndpoint.at(_LOOPBACK_FOR_WILDCARD.get(host, host), port, spec.security)
    return Layout(spec, router, workers, public_endpoint)


def _with_plain_port(router: Invocation, port: int) -> Invocation:
    """Adds a plain HTTP port for the launcher's probes, which have no API key or CA."""
    arguments = (*router.arguments, "--http-host", LOOPBACK, "--http-port", str(port))
    return replace(router, arguments=arguments, url=f"http://{join_address(LOOPBACK, port)}")


def worker_invocation(
    name: str, role: RoleName, spec: Spec, host: str, ports: Ports, log_level: str
) -> tuple[str, Invocation]:
    """Returns a worker's gRPC address and its invocation."""
    grpc_port, http_port = ports.reserve(host), ports.reserve(host)
    return join_address(host, grpc_port), Invocation(
        name=name,
        arguments=(
            *(f"--log-level={log_level}", "worker", "--role", role, "--host", host),
            *("--port", str(grpc_port), "--http-port", str(http_port), "--node=0", "--nodes=1"),
        ),
        url=f"http://{join_address(host, http_port)}",
        started_path="/readyz",
        drain_timeout_s=seconds(spec.engine_for(role).drain_timeout),
    )


def router_invocation(
    spec: Spec, host: str, port: int, endpoints: Sequence[str], log_level: str
) -> Invocation:
    """Each endpoint is `ROLE=ADDRESS`."""
    return Invocation(
        name="router",
        arguments=(
            *(f"--log-level={log_level}", "router", "--host", host, "--port", str(port)),
            *(word for endpoint in endpoints for word in ("--worker", endpoint)),
        ),
        url=f"http://{join_address(_LOOPBACK_FOR_WILDCARD.get(host, host), port)}",
        started_path="/livez",
        drain_timeout_s=seconds(spec.router.drain_timeout),
    )
