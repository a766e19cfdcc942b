"""`disagg serve`: checks what can be checked, the quickest first, then starts the launcher."""

import logging
from typing import Any

import click

from disagg_api.errors import ConfigError
from disagg_api.spec import Spec
from disagg_cli import options
from disagg_cli.failure import require_torch
from disagg_cli.launcher.devices import cores_to_divide, divide_cores, with_devices
from disagg_cli.launcher.layout import check_security
from disagg_cli.launcher.ports import Ports
from disagg_cli.launcher.supervisor import launch
from disagg_cli.spec_options import PointsFromVllm, gpu_share, read_manifest, spec_options
from disagg_cli.vllm.gpu_share import within_share_here

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

log = logging.getLogger(__name__)


@click.command("serve", cls=PointsFromVllm, context_settings={"show_default": True})
@spec_options
@click.option(
    "--own-cores",
    is_flag=True,
    help="Divide the cores among the CPU workers: steadier streams, but a lone request is slower.",
)
@click.option("--host", default=options.LOOPBACK, help="The address that the router binds.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=options.ROUTER_PORT,
    help="The router's port; 0 picks a free one.",
)
@click.pass_context
def command(context: click.Context, /, own_cores: bool, host: str, port: int, **given: Any) -> None:
    """Run a router and its workers on this machine, and restart those that die.

    MODEL is a Hugging Face hub id or a folder. Without it or a file, the model is
    HuggingFaceTB/SmolLM2-135M-Instruct. Arguments win over --set, and --set over the file.
    """
    spec = read_manifest(given, DEFAULT_MODEL).spec
    _check_runs_here(spec)
    spec = with_devices(spec, own_cores=own_cores)
    cores = divide_cores(spec, cores_to_divide()) if own_cores else None
    with Ports() as ports:
        log_level = context.find_root().params["log_level"]
        port = ports.reserve(host, port)
        launch(within_share_here(spec, gpu_share(given)), host, port, ports, log_level, cores)


def _check_runs_here(spec: Spec) -> None:
    if spec.decode.replicas == 0:
        raise ConfigError("spec.decode.replicas: with 0, nothing can be served; add --decode 1")
    check_security(spec.security)
    require_torch()
    cluster_only = {
        "model.tokenSecret": spec.model.token_secret,
        "model.cache": spec.model.cache,
        "model.volume": spec.model.volume,
        "model.image": spec.model.image,
        "prefill.metadata": spec.prefill.metadata.as_written(),
        "decode.metadata": spec.decode.metadata.as_written(),
        "prefill.template": spec.prefill.template,
        "decode.template": spec.decode.template,
        "prefill.nodes": spec.prefill.nodes > 1,
        "decode.nodes": spec.decode.nodes > 1,
        "router.template": spec.router.template,
        "router.replicas": spec.router.replicas > 1,
        "rollout": spec.rollout.as_written(),
        "autoscaling": spec.as_written().get("autoscaling"),
    }
    if given := [f"spec.{path}" for path, value in cluster_only.items() if value]:
        log.warning("only a cluster applies %s", ", ".join(given))
