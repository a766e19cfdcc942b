"""Options that several commands share."""

from pathlib import Path

import click

LOOPBACK = "127.0.0.1"
ROUTER_PORT = 8000
PORT = click.IntRange(1, 65535)
FILE = click.Path(path_type=Path, readable=False)

spec_file = click.option(
    "-f", "--file", type=FILE, required=True, help="A DisaggDeployment, in YAML or JSON."
)
overrides = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="PATH=VALUE",
    help="Set a field of the spec, such as engine.maxSeqLen=4096. May be repeated.",
)
termination_log = click.option(
    "--termination-log", type=FILE, help="Write the cause of a fatal error to this file."
)
url = click.option(
    "--url", default=f"http://{LOOPBACK}:{ROUTER_PORT}", show_default=True, help="The router."
)
