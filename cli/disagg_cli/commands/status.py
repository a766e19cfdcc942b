"""`disagg status`: the router's /status as a table."""

import json
from typing import Any

import click
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from disagg_cli import options
from disagg_cli.client import RouterClient, printable

_COLUMNS = ("role", "address", "pid", "state", "kernels", "transport", "requests", "handoffs")
_STATE_STYLES = {"ready": "green", "unavailable": "red"}
# Wide enough that no cell is ever cut short; a narrow terminal wraps the lines itself.
_WIDTH = 10_000


@click.command("status")
@options.url
@click.option("--json", "as_json", is_flag=True, help="Print the router's whole answer.")
def command(url: str, as_json: bool) -> None:
    """Show a deployment's state and its workers.

    KV counts the blocks that requests hold, the blocks cached for reuse, and all blocks.
    """
    client = RouterClient(url)
    status = client.get("/status")
    with client.expecting_a_router():
        parts = _describe(status)
    if as_json:
        click.echo(json.dumps(status, indent=2))
        return
    console = Console(width=_WIDTH, highlight=False)
    for part in parts:
        console.print(part)


def _describe(status: dict[str, Any]) -> list[RenderableType]:
    heading = _state(status["state"])
    if status.get("model"):
        heading = Text.assemble(_cell(status["model"]), ": ", heading)
    if status.get("detail"):
        heading = Text.assemble(heading, " (", _cell(status["detail"]), ")")
    workers = status["workers"]
    if not workers:
        return [heading, "The router knows of no workers."]
    table = Table(
        *map(str.upper, _COLUMNS), "KV HELD/CACHED/ALL", "NETWORK", box=None, pad_edge=False
    )
    notes = []
    for worker in workers:
        cells = [(_state if key == "state" else _cell)(worker.get(key)) for key in _COLUMNS]
        network = worker.get("network") or {}
        routes = ",".join([*network.get("kv", ()), *network.get("collectives", ())])
        table.add_row(*cells, _blocks(worker.get("kv")), _cell(routes))
        for note in filter(None, (worker.get("detail"), network.get("fallback"))):
            notes.append(_cell(f"{worker['address']}: {note}"))
    return [heading, table, *notes]


def _cell(value: Any) -> Text:
    """Wraps a value in Text, which rich never parses as markup."""
    return Text("-" if value in (None, "") else printable(str(value)))


def _state(state: Any) -> Text:
    text = _cell(state)
    text.stylize(_STATE_STYLES.get(state, "yellow"))
    return text


def _blocks(kv: dict[str, int] | None) -> Text:
    return _cell(f"{kv['held']}/{kv['cached']}/{kv['total']}" if kv else None)
