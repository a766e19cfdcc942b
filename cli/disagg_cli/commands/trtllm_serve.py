"""`disagg trtllm-serve`: TensorRT-LLM's commands, with their own arguments."""

import asyncio
import ipaddress
import logging
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from disagg_api.errors import ConfigError
from disagg_api.rpc import TOKEN_VARIABLE, join_address
from disagg_api.spec import ROLES, RoleName, Spec, merged
from disagg_cli import options
from disagg_cli.failure import require_torch
from disagg_cli.importer import machine
from disagg_cli.importer.report import KeyResult, Report, reporting
from disagg_cli.importer.translation import spec_overrides
from disagg_cli.launcher.layout import check_security
from disagg_cli.launcher.ports import Ports
from disagg_cli.launcher.preparation import fetch_if_it_fits, pinned
from disagg_cli.launcher.supervisor import launch
from disagg_cli.trtllm import keys
from disagg_cli.trtllm.arguments import ServerArguments, read_orchestrator
from disagg_cli.trtllm.serving.claims import shared_token
from disagg_cli.trtllm.serving.orchestrator import Servers
from disagg_cli.trtllm.serving.server import Server
from disagg_cli.trtllm.serving.tasks import is_spare_task

_ROLES: dict[str, RoleName] = {"context": "prefill", "generation": "decode"}
_LOG_LEVELS = {
    **dict.fromkeys(("internal_error", "error"), "error"),
    **{level: level for level in ("warning", "info")},
    **dict.fromkeys(("verbose", "debug", "trace"), "debug"),
}
_NOT_HERE = {
    "disaggregated_mpi_worker": "to start all of a file's workers and their router at once, run "
    "`disagg import FILE > spec.yaml` and `disagg serve -f spec.yaml`",
    "mm_embedding_serve": "only text generation is served",
    "embeddings": "only text generation is served",
}

log = logging.getLogger(__name__)


class _ServeByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] in _NOT_HERE:
            raise ConfigError(f"there is no {args[0]}; {_NOT_HERE[args[0]]}")
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["serve", *args]
        return super().parse_args(ctx, args)


@click.group("trtllm-serve", cls=_ServeByDefault)
def command() -> None:
    """Take trtllm-serve's own arguments. Without a command, they are those of `serve`."""


def _flags_for_keys(function: Callable[..., None]) -> Callable[..., None]:
    for flag in reversed((*keys.FLAGS, *keys.SWITCHES)):
        rule = keys.WORKER[keys.SPELLINGS.get(flag, flag)]
        function = click.option(
            *dict.fromkeys((f"--{flag}", f"--{flag.replace('_', '-')}")),
            flag,
            is_flag=flag in keys.SWITCHES,
            help=rule.describe().replace("<br>", " | "),
        )(function)
    return function


_report_addr = click.option("--report_addr", type=options.FILE, help="Write host:port to it.")
_log_level = click.option(
    "-l", "--log_level", type=click.Choice(list(_LOG_LEVELS), case_sensitive=False)
)


@command.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--host", default="localhost", help="The address to bind.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 picks a free one.")
@click.option("--config", "--extra_llm_api_options", type=options.FILE, help="A file of options.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="PATH=VALUE",
    help="One key of such a file or, if PATH starts with `spec.`, one field of disagg's spec.",
)
@click.option(
    "--server_role",
    type=click.Choice(list(_ROLES), case_sensitive=False),
    help="Load the model at once.  [default: when an orchestrator gives the role]",
)
@_report_addr
@_log_level
@_flags_for_keys
def serve(
    host: str,
    port: int,
    config: Path | None,
    settings: tuple[str, ...],
    server_role: str | None,
    report_addr: Path | None,
    log_level: str | None,
    **flags: Any,
) -> None:
    """Run one server: by itself, or for an orchestrator if it has a cache_transceiver_config."""
    level, role = _set_log_level(log_level), _ROLES.get(server_role or "")
    given = {flag: value for flag, value in flags.items() if value not in (None, False)}
    with reporting() as report:
        arguments = ServerArguments.of(given, config, settings, os.environ, report)
        device = machine.choose_device(os.environ)
        spec = arguments.spec(role or "decode", device, report)
    worker = spec.role(role or "decode")
    if worker.nodes > 1:
        raise ConfigError(machine.MANY_HOSTS)
    if is_spare_task(os.environ, worker.parallel.ranks):
        log.info("the first task starts all of this server's ranks, so this one has nothing to do")
        return
    check_security(spec.security)
    require_torch()
    with Ports() as ports:
        address, port = _reserve(ports, host, port, report_addr)
        if not (role or arguments.hands_off):
            launch(spec, address, port, ports, level)
            return
        if spec.security.tls:
            raise ConfigError(
                "spec.security.tls: this port is plain HTTP; give it to the orchestrator"
            )
        token, folder = shared_token(), fetch_if_it_fits(spec)
        specs = {
            each: _for_any_folder(arguments.spec(each, device, Report()))
            for each in ((role,) if role else ROLES)
        }
        for_children = {each: pinned(its, folder) for each, its in specs.items()}
        asyncio.run(Server(address, port, role, specs, for_children, level, token).run(ports))


@command.command(context_settings={"show_default": True})
@click.option("-c", "--config", "--config_file", type=options.FILE, required=True)
@click.option(
    "-t",
    "--server_start_timeout",
    type=click.IntRange(min=1),
    default=180,
    help="Seconds for every server to answer. Loading the model may take longer.",
)
@click.option(
    "-r",
    "--request_timeout",
    type=click.IntRange(1, 999_999),
    default=180,
    help="Seconds that a request may wait for a worker.",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="spec.PATH=VALUE",
    help="One field of the router's spec, such as spec.router.fallback=never.",
)
@click.option("-m", "--metadata_server_config_file", help="No effect.")
@click.option("--metrics-log-interval", help="No effect.")
@click.option("-s", "--schedule_style", help="No effect.")
@click.option("--telemetry/--no-telemetry", default=None, help="No effect.")
@_report_addr
@_log_level
def disaggregated(
    config: Path,
    server_start_timeout: int,
    request_timeout: int,
    settings: tuple[str, ...],
    report_addr: Path | None,
    log_level: str | None,
    **unused: object,
) -> None:
    """Run the orchestrator: a router for the servers at the file's `urls`."""
    _set_log_level(log_level)
    overrides = spec_overrides(settings)
    with reporting() as report:
        for flag in (flag for flag, value in unused.items() if value is not None):
            key = "print_iter_log" if flag == "metrics_log_interval" else flag
            report.add(KeyResult.NO_EFFECT, f"--{flag}", keys.ALL_KEYS[key].judge(None).words)
        orchestrator = read_orchestrator(config, request_timeout, os.environ, report)
    os.environ[TOKEN_VARIABLE] = token = shared_token()
    servers = Servers(orchestrator.urls, token)
    with Ports() as ports:
        host, port = _reserve(ports, orchestrator.host, orchestrator.port, report_addr)
        asyncio.run(servers.wait_for_all(server_start_timeout))
        from disagg_router.main import run

        spec = orchestrator.router_spec(servers, overrides)
        servers.keyed = spec.security.api_keys is not None
        run(spec, host=host, port=port, discovery=servers)


def _set_log_level(theirs: str | None) -> str:
    level: str = click.get_current_context().find_root().params["log_level"]
    level = _LOG_LEVELS.get(theirs or "", level)
    logging.getLogger().setLevel(level.upper())
    return level


def _for_any_folder(spec: Spec) -> Spec:
    """Makes the model's path absolute, as the orchestrator may run in another directory."""
    folder = os.path.abspath(os.path.expanduser(spec.model.name))  # noqa: PTH100, PTH111
    name = folder if os.path.isdir(folder) else spec.model.name  # noqa: PTH112
    model = {"name": name, "servedName": spec.served_name}
    return Spec.model_validate(merged(spec.as_written(), {"model": model}))


def _reserve(ports: Ports, host: str, port: int, report_addr: Path | None) -> tuple[str, int]:
    address = machine.resolve(host)
    port = ports.reserve(address, port)
    if report_addr:
        # Others dial what is reported, and a script that waits for the file never reads half of it.
        name = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else host
        draft = Path(f"{report_addr}.{os.getpid()}")
        try:
            draft.write_text(f"{join_address(name, port)}\n")
            draft.replace(report_addr)
        except OSError as error:
            raise ConfigError(f"--report_addr {report_addr}: {error.strerror}") from None
    return address, port
