"""`disagg import`: prints a DisaggDeployment for TensorRT-LLM's files."""

from pathlib import Path
from typing import Any

import click

from disagg_api.errors import ConfigError
from disagg_api.spec import ROLES, check_name
from disagg_cli import options
from disagg_cli.importer.entries import load_options
from disagg_cli.importer.manifest import as_yaml
from disagg_cli.importer.report import reporting
from disagg_cli.trtllm.importing import import_options


@click.command("import")
@click.argument("file", type=options.FILE, required=False)
@click.option("--model", help="A hub id or a folder. It wins over the file's `model`.")
@click.option("--prefill", type=options.FILE, help="The options file of the context servers.")
@click.option("--decode", type=options.FILE, help="The options file of the generation servers.")
@click.option("--name", help="The deployment's name.  [default: after the model]")
@click.option(
    "--device",
    type=click.Choice(["cuda", "cpu"]),
    default="cuda",
    show_default=True,
    help="Where the workers run.",
)
def command(
    file: Path | None,
    model: str | None,
    prefill: Path | None,
    decode: Path | None,
    name: str | None,
    device: str,
) -> None:
    """Print a DisaggDeployment for TensorRT-LLM's files, and on stderr what became of each key.

    FILE is an orchestrator's (`disaggregated -c`), a worker's (`--config`) or an srt-slurm recipe.
    Exits 0, or 2 with the keys that were refused.
    """
    if file is None and not (prefill and decode):
        raise ConfigError("give a FILE, or both --prefill FILE and --decode FILE, or all three")
    if name is not None:
        check_name(name)
    common = _options_in(file) if file else {}
    paths = zip(ROLES, (prefill, decode), strict=True)
    workers = {role: _options_in(path) for role, path in paths if path}
    with reporting() as report:
        spec = import_options(common, workers, report, model=model, device=device)
    click.echo(as_yaml(spec, name), nl=False)


def _options_in(path: Path) -> dict[str, Any]:
    if not (found := load_options(path)):
        raise ConfigError(f"{path}: there are no options in it; check the path")
    return found
