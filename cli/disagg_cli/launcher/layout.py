"""Turns a spec into the processes that serve it: their names, arguments and addresses."""

from dataclasses import dataclass, field

from disagg_api.rpc import join_address
from disagg_api.spec import ROLES, seconds
from disagg_api.spec_file import Manifest
from disagg_cli.launcher.ports import Ports
from disagg_cli.launcher.sharing import Sharing
from disagg_cli.options import LOOPBACK

_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": LOOPBACK, "::": "::1"}


@dataclass(frozen=True)
class Program:
    name: str
    # What follows `disagg`.
    arguments: tuple[str, ...]
    url: str
    # Answers 200 once the process has finished starting.
    started_path: str
    drain_timeout_s: float
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    manifest: Manifest
    router: Program
    # By gRPC address, which is how the router's /status names them.
    workers: dict[str, Program]


def lay_out(manifest: Manifest, host: str, port: int, ports: Ports, log_level: str) -> Layout:
    spec, sharing = manifest.spec, Sharing(manifest.spec)
    common = (f"--log-level={log_level}",)
    workers, endpoints = {}, []
    for role in ROLES:
        for index in range(spec.role(role).replicas):
            grpc_port, http_port = ports.reserve(LOOPBACK), ports.reserve(LOOPBACK)
            address = join_address(LOOPBACK, grpc_port)
            endpoints += ["--worker", f"{role}={address}"]
            workers[address] = Program(
                name=f"{role}-{index}",
                arguments=(
                    *(*common, "worker", "--role", role, "--host", LOOPBACK),
                    *("--port", str(grpc_port), "--http-port", str(http_port)),
                    *("--neighbours", str(sharing.neighbours(role)), "--node=0", "--nodes=1"),
                ),
                url=f"http://{join_address(LOOPBACK, http_port)}",
                started_path="/readyz",
                drain_timeout_s=seconds(spec.engine_for(role).drain_timeout),
                environment=sharing.next_environment(role),
            )
    router = Program(
        name="router",
        arguments=(*common, "router", "--host", host, "--port", str(port), *endpoints),
        url=f"http://{join_address(_LOOPBACK_FOR_WILDCARD.get(host, host), port)}",
        started_path="/livez",
        drain_timeout_s=seconds(spec.router.drain_timeout),
    )
    return Layout(manifest, router, workers)
