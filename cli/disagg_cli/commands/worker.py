"""`disagg worker`: what a prefill or decode pod runs."""

from pathlib import Path

import click

from disagg_api.spec import ROLES, RoleName
from disagg_api.spec_file import load_manifest
from disagg_cli import options
from disagg_cli.failure import reporting_to, require_torch


@click.command("worker", context_settings={"show_default": True})
@click.option("--role", type=click.Choice(ROLES), required=True, help="The worker's job.")
@options.spec_file
@click.option("--host", default=options.LOOPBACK, help="The address to bind, and to give to peers.")
@click.option("--port", type=options.PORT, default=9000, help="The port for gRPC.")
@click.option("--http-port", type=options.PORT, default=9001, help="For probes and metrics.")
@options.termination_log
@click.option(
    "--neighbours",
    type=click.IntRange(min=1),
    default=1,
    help="Workers that share this machine's memory, this one included.",
)
def command(
    role: RoleName,
    file: Path,
    host: str,
    port: int,
    http_port: int,
    termination_log: Path | None,
    neighbours: int,
) -> None:
    """Run one prefill or decode worker.

    DISAGG_WORKER_TOKEN must hold the secret that the deployment's processes share.
    """
    with reporting_to(termination_log):
        require_torch()
        spec = load_manifest(file).spec
        from disagg_worker.service.main import run

        run(
            spec,
            role,
            host=host,
            port=port,
            http_port=http_port,
            termination_log=termination_log,
            neighbours=neighbours,
        )
