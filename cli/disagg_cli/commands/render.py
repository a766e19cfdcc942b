"""`disagg render`: what the operator would make of a file."""

from pathlib import Path
from typing import Any

import click

from disagg_api.spec import check_name
from disagg_api.spec_file import load_manifest
from disagg_cli import installation, options
from disagg_operator.resources.children import render
from disagg_operator.resources.kinds import SECRET
from disagg_operator.resources.owner import Owner
from disagg_operator.resources.pods import TOKEN_KEY, token_secret_name
from disagg_operator.resources.yaml_text import to_yaml
from disagg_operator.settings import Settings


@click.command("render", context_settings={"show_default": True})
@options.spec_file
@options.overrides
@click.option(
    "-n",
    "--namespace",
    callback=installation.check_namespace,
    help="Default: the file's, else `default`.",
)
@installation.options
def command(file: Path, overrides: tuple[str, ...], namespace: str | None, **chosen: Any) -> None:
    """Print the Kubernetes objects that the operator would make.

    It needs no cluster. The Secret with the worker token is left out.
    """
    manifest = load_manifest(file, overrides)
    check_name(manifest.name)
    owner = Owner(manifest.name, namespace or manifest.namespace or "default")
    objects = render(owner, manifest.spec, Settings(**chosen)).in_order()
    click.echo(f"# Not shown: the Secret {token_secret_name(owner)}, with the key `{TOKEN_KEY}`.")
    click.echo(to_yaml(item for item in objects if item["kind"] != SECRET.name), nl=False)
