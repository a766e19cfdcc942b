"""`disagg router`: what a router pod runs."""

import re
from pathlib import Path

import click

from disagg_api.errors import ConfigError
from disagg_api.spec import ROLES
from disagg_api.spec_file import load_manifest
from disagg_cli import options
from disagg_cli.failure import reporting_to
from disagg_router.discovery import Discovery, Endpoint, StaticDiscovery

_ADDRESS = re.compile(r"(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})")


@click.command("router", context_settings={"show_default": True})
@options.spec_file
@click.option("--host", default=options.LOOPBACK, help="The address to bind.")
@click.option("--port", type=options.PORT, default=options.ROUTER_PORT, help="The API's port.")
@click.option(
    "--http-port",
    type=options.PORT,
    help="A second port, with no TLS or key, for probes and metrics.",
)
@click.option("--http-host", help="The address to bind for that.  [default: --host]")
@click.option(
    "--worker",
    "workers",
    multiple=True,
    metavar="ROLE=HOST:PORT",
    help="A worker's gRPC address. May be repeated.",
)
@click.option("--pods", metavar="LABEL_SELECTOR", help="Find workers by watching these Pods.")
@click.option("--namespace", help="The namespace of those Pods.")
@options.termination_log
def command(
    file: Path,
    host: str,
    port: int,
    http_port: int | None,
    http_host: str | None,
    workers: tuple[str, ...],
    pods: str | None,
    namespace: str | None,
    termination_log: Path | None,
) -> None:
    """Run one router.

    DISAGG_WORKER_TOKEN must hold the secret that the deployment's processes share.
    """
    with reporting_to(termination_log):
        spec = load_manifest(file).spec
        discovery = _discovery(workers, pods, namespace)
        if http_host and not http_port:
            raise ConfigError("--http-host: give --http-port too")
        from disagg_router.main import run

        run(
            spec,
            host=host,
            port=port,
            discovery=discovery,
            plain_address=(http_host or host, http_port) if http_port else None,
            behind_service=pods is not None,
        )


def _discovery(workers: tuple[str, ...], pods: str | None, namespace: str | None) -> Discovery:
    if workers and not (pods or namespace):
        return StaticDiscovery(frozenset(map(_endpoint, workers)))
    if pods and namespace and not workers:
        from disagg_router.pod_discovery import PodDiscovery

        return PodDiscovery(namespace, pods)
    raise ConfigError("give either --worker for each worker, or both --pods and --namespace")


def _endpoint(text: str) -> Endpoint:
    name, _, address = text.partition("=")
    role = next((role for role in ROLES if role == name), None)
    match = _ADDRESS.fullmatch(address)
    if role is None or match is None or not 0 < int(match[1]) < 65536:
        raise ConfigError(f"--worker {text!r}: write prefill=HOST:PORT or decode=HOST:PORT")
    return Endpoint(role, address)
