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
    help="Ranks, of any worker, that share one memory.  [default: only this pod's]",
)
@click.option("--device-id", default="", hidden=True)
@click.option("--core-table", type=(click.Path(path_type=Path), int), hidden=True)
@click.option(
    "--nodes",
    type=click.IntRange(min=1),
    envvar="LWS_GROUP_SIZE",
    show_envvar=True,
    help="The pods that share out the worker's ranks.  [default: the role's `nodes`]",
)
@click.option(
    "--node",
    type=click.IntRange(min=0),
    default=0,
    envvar="LWS_WORKER_INDEX",
    show_envvar=True,
    help="Which of those pods this is. The first leads.",
)
@click.option(
    "--leader",
    metavar="HOST",
    envvar="LWS_LEADER_ADDRESS",
    show_envvar=True,
    help="Where the other pods find the first, at --port.",
)
def command(
    role: RoleName,
    file: Path,
    host: str,
    port: int,
    http_port: int,
    termination_log: Path | None,
    neighbours: int | None,
    device_id: str,
    core_table: tuple[Path, int] | None,
    nodes: int | None,
    node: int,
    leader: str | None,
) -> None:
    """Run one prefill or decode worker, or one pod's share of its ranks.

    DISAGG_WORKER_TOKEN must hold the secret that the deployment's processes share.
    """
    with reporting_to(termination_log):
        require_torch()
        spec = load_manifest(file).spec
        from disagg_api.rpc import token_from_environment
        from disagg_api.security.certificates import mutual_tls
        from disagg_worker.server.main import run
        from disagg_worker.server.pod import Pod

        pod = Pod(
            spec=spec,
            role=role,
            token=token_from_environment(),
            tls=mutual_tls(spec.security.mutual_tls),
            host=host,
            port=port,
            http_port=http_port,
            termination_log=termination_log,
            neighbours=neighbours,
            node=node,
            nodes=nodes or spec.role(role).nodes,
            leader_host=leader,
            device_id=device_id,
            core_table=core_table,
        )
        run(pod)
