"""`disagg vllm`: vLLM's launch command, with its own arguments."""

import os
from functools import partial
from pathlib import Path

import click
from huggingface_hub import constants

from disagg_cli.failure import require_torch
from disagg_cli.importer import machine
from disagg_cli.importer.report import reporting
from disagg_cli.importer.translation import spec_overrides
from disagg_cli.launcher.layout import check_security
from disagg_cli.launcher.ports import Ports
from disagg_cli.launcher.supervisor import launch
from disagg_cli.preflight import find_config
from disagg_cli.vllm.arguments import Arguments
from disagg_cli.vllm.flags import GPU_SHARE
from disagg_cli.vllm.gpu_share import within_share_here
from disagg_cli.vllm.secret_files import with_secrets
from disagg_cli.vllm.translation import Local, settle_server, spec_to_serve


@click.group("vllm")
def command() -> None:
    """Take vLLM's own arguments."""


def _parse(context: click.Context, _: click.Parameter, words: tuple[str, ...]) -> Arguments:
    if "-h" in words:
        click.echo(context.get_help())
        context.exit()
    return Arguments.of_words(words, os.environ)


# As an option of click's, -h would be found inside short forms such as -dph.
@command.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument(
    "arguments", nargs=-1, type=click.UNPROCESSED, callback=_parse, metavar="MODEL [FLAGS]..."
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="spec.PATH=VALUE",
    help="One field of disagg's spec, over vLLM's flags, such as spec.prefill.replicas=1.",
)
@click.pass_context
def serve(context: click.Context, arguments: Arguments, settings: tuple[str, ...]) -> None:
    """Serve MODEL with the flags, the --config file and the variables of `vllm serve`.

    What became of each is printed on stderr, and docs/vllm.md lists them all.
    """
    device, overrides = machine.choose_device(os.environ), spec_overrides(settings)
    with reporting() as report:
        role, local = settle_server(arguments, report)
        _configure_hub(local)
        spec = spec_to_serve(role, device, partial(find_config, fetch=True), overrides)
    require_torch()
    with with_secrets(spec, local) as spec, Ports() as ports:
        check_security(spec.security)
        host, log_level = machine.resolve(local.host), context.find_root().params["log_level"]
        port, share = ports.reserve(host, local.port), role.fields.get(GPU_SHARE)
        launch(within_share_here(spec, share), host, port, ports, log_level)


def _configure_hub(local: Local) -> None:
    if local.hub_token:
        os.environ["HF_TOKEN"] = local.hub_token
    if local.download_dir:
        # The library has read the variable by now, but children have yet to.
        constants.HF_HUB_CACHE = os.environ["HF_HUB_CACHE"] = str(
            Path(local.download_dir).absolute()
        )
