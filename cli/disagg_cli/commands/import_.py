"""`disagg import`: prints a DisaggDeployment for vLLM's or TensorRT-LLM's commands and files."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from disagg_api.errors import ConfigError
from disagg_api.spec import ROLES, check_name
from disagg_api.text_files import read_text
from disagg_cli.importer.entries import parse_options
from disagg_cli.importer.manifest import as_yaml
from disagg_cli.importer.report import reporting
from disagg_cli.preflight import find_config
from disagg_cli.trtllm import keys
from disagg_cli.trtllm.importing import import_options
from disagg_cli.vllm import shell
from disagg_cli.vllm.arguments import Arguments, flag_named
from disagg_cli.vllm.translation import import_arguments

# A vLLM command, or the options in either server's file.
Source = Arguments | dict[str, Any]
_TRTLLM_NAMES = {
    key.partition(".")[0]
    for key in (*keys.ALL_KEYS, *keys.SPELLINGS, *keys.WRAPPERS, *keys.GROUPS.values())
}


class _TakesACommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Joins `[NAME=VALUE]... vllm serve ...` into one argument, so its flags stay its own."""
        start = next((i for i in range(len(args)) if args[i : i + 2] == ["vllm", "serve"]), None)
        if start is not None:
            while start and shell.ASSIGNMENT.fullmatch(args[start - 1]):
                start -= 1
            args = [*args[:start], shlex.join(args[start:])]
        return super().parse_args(ctx, args)


@click.command("import", cls=_TakesACommand)
@click.argument("file", required=False, metavar="[FILE | vllm serve ...]")
@click.option("--model", help="A hub id or a folder. It wins over the file's `model`.")
@click.option("--prefill", metavar="FILE", help="The prefill (context) servers' file or command.")
@click.option("--decode", metavar="FILE", help="The same for the decode (generation) servers.")
@click.option("--name", help="The deployment's name.  [default: after the model]")
@click.option(
    "--device",
    type=click.Choice(["cuda", "cpu"]),
    default="cuda",
    show_default=True,
    help="Where the workers run.",
)
@click.option(
    "--from",
    "server",
    type=click.Choice(["vllm", "trtllm"]),
    help="Whose options a YAML file has.  [default: by its keys]",
)
def command(
    file: str | None,
    model: str | None,
    prefill: str | None,
    decode: str | None,
    name: str | None,
    device: str,
    server: str | None,
) -> None:
    """Print a DisaggDeployment, and on stderr what became of each flag and key.

    For vLLM, give its command after these options, or a FILE: a launch script or a `--config`.
    For TensorRT-LLM, FILE is an orchestrator's (`disaggregated -c`), a worker's (`--config`) or an
    srt-slurm recipe. Exits 0, or 2 with what was refused.
    """
    if file is None and not (prefill and decode):
        raise ConfigError("give a FILE, or both --prefill FILE and --decode FILE, or all three")
    if name is not None:
        check_name(name)
    common = _read(file) if file else {}
    own = {role: _read(its) for role, its in zip(ROLES, (prefill, decode), strict=True) if its}
    with reporting() as report:
        if (server or _whose([common, *own.values()])) == "vllm":
            servers = {role: _as_arguments(its) for role, its in own.items()}
            spec = import_arguments(
                _as_arguments(common),
                servers,
                report,
                model=model,
                device=device,
                find_config=find_config,
            )
        else:
            workers = {role: _as_options(its) for role, its in own.items()}
            spec = import_options(_as_options(common), workers, report, model=model, device=device)
    click.echo(as_yaml(spec, name), nl=False)


def _read(given: str) -> Source:
    if shell.has_command(given):
        return Arguments.of_words(*shell.command_in(given))
    if " -" in given and not os.path.exists(given):  # noqa: PTH110, as Path's own can raise
        # It is not shown, since it may have a key.
        raise ConfigError("an argument is neither a file nor a command with `vllm serve` in it")
    try:
        if shell.has_command(text := read_text(Path(given))):
            return Arguments.of_words(*shell.command_in(text))
        if not (options := parse_options(text)):
            raise ConfigError("there are no options in it; check the path")
    except ConfigError as error:
        raise ConfigError(f"{given}: {error}") from None
    return options


def _whose(sources: Iterable[Source]) -> str:
    """Picks the server that knows more of the keys, or TensorRT-LLM if both know as many."""
    lead = 0
    for source in sources:
        if isinstance(source, Arguments):
            return "vllm"
        lead += sum(
            bool(flag_named(key.partition(".")[0])) - (key in _TRTLLM_NAMES) for key in source
        )
    return "vllm" if lead > 0 else "trtllm"


def _as_arguments(source: Source) -> Arguments:
    return source if isinstance(source, Arguments) else Arguments.of_file(source)


def _as_options(source: Source) -> dict[str, Any]:
    if isinstance(source, Arguments):
        raise ConfigError("--from trtllm: this is a vLLM command; leave the option out")
    return source
