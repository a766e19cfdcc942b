"""`disagg operator`: what the operator's pod runs."""

import os
import socket
from typing import Any

import click

from disagg_cli import installation, options
from disagg_operator.main import Options, run
from disagg_operator.settings import Settings


@click.command("operator", context_settings={"show_default": True})
@click.option(
    "--namespace", callback=installation.check_namespace, help="Serve only this namespace."
)
@click.option(
    "--home-namespace",
    required=True,
    callback=installation.check_namespace,
    help="Where to keep the Lease, and the key that worker tokens are made from.",
)
@click.option("--identity", help="This replica's name in the Lease. Default: host and process id.")
@click.option("--host", default=options.LOOPBACK, help="The address to bind.")
@click.option("--port", type=options.PORT, default=8080, help="For /livez, /readyz and /metrics.")
@click.option(
    "--resync-seconds",
    type=click.IntRange(1, 3600),
    default=30,
    help="How often to look at every deployment, whether or not it is known to have changed.",
)
@installation.options
def command(
    namespace: str | None,
    home_namespace: str,
    identity: str | None,
    host: str,
    port: int,
    resync_seconds: int,
    **chosen: Any,
) -> None:
    """Run the Kubernetes operator.

    Credentials come from $KUBECONFIG, else the pod's service account, else ~/.kube/config.
    """
    identity = identity or f"{socket.gethostname()}-{os.getpid()}"
    process = Options(namespace, home_namespace, identity, host, port, resync_seconds)
    run(Settings(**chosen), process)
