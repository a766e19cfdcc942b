"""Turns a spec into the processes that serve it: their names, arguments and addresses."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from disagg_api.rpc import join_address
from disagg_api.spec import ROLES, RoleName, Spec, seconds
from disagg_cli.launcher.cores import Cores
from disagg_cli.launcher.entrance import Entrance
from disagg_cli.launcher.ports import Ports
from disagg_cli.launcher.sharing import Sharing
from disagg_cli.options import LOOPBACK

_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": LOOPBACK, "::": "::1"}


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


@dataclass(frozen=True)
class Layout:
    spec: Spec
    router: Invocation
    # By gRPC address, which is how the router's /status names them.
    workers: dict[str, Invocation]
    entrance: Entrance


def lay_out(
    spec: Spec,
    host: str,
    port: int,
    ports: Ports,
    log_level: str,
    cores: Cores | None = None,
) -> Layout:
    sharing = Sharing(spec)
    workers, endpoints = {}, []
    for role in ROLES:
        for index in range(spec.role(role).replicas):
            name = f"{role}-{index}"
            address, invocation = worker_invocation(name, role, spec, LOOPBACK, ports, log_level)
            endpoints.append(f"{role}={address}")
            workers[address] = replace(
                invocation,
                arguments=(*invocation.arguments, "--neighbours", str(sharing.neighbours(role))),
                environment=sharing.next_environment(role),
                cores=cores.get((role, index)) if cores else None,
            )
    router = router_invocation(spec, host, port, endpoints, log_level)
    if spec.security.tls or spec.security.api_keys:
        router = _with_plain_port(router, ports.reserve(LOOPBACK))
    entrance = Entrance.at(_LOOPBACK_FOR_WILDCARD.get(host, host), port, spec.security)
    return Layout(spec, router, workers, entrance)


def _with_plain_port(router: Invocation, port: int) -> Invocation:
    """For the launcher, which has no key and trusts no CA."""
    arguments = (*router.arguments, "--http-host", LOOPBACK, "--http-port", str(port))
    return replace(router, arguments=arguments, url=f"http://{join_address(LOOPBACK, port)}")


def worker_invocation(
    name: str, role: RoleName, spec: Spec, host: str, ports: Ports, log_level: str
) -> tuple[str, Invocation]:
    """With its gRPC address."""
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
