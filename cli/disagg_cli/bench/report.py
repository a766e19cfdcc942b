"""The runs' figures as a table, as JSON and as a picture."""

import importlib.util
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from disagg_api.errors import ConfigError
from disagg_cli.bench.settings import Settings
from disagg_cli.bench.summary import PERCENTILES, Slo, samples, summarize
from disagg_cli.bench.target import Result
from disagg_cli.bench.workload import Run
from disagg_cli.client import printable

FORMAT_VERSION = 1
_RATES = {
    "requests_per_s": "Requests/s",
    "prompt_tokens_per_s": "Prompt tokens/s",
    "output_tokens_per_s": "Output tokens/s",
    "full_batch_tokens_per_s": "Output tokens/s at a full batch",
    "goodput_per_s": "Goodput, requests/s",
}
# Each with the factor to the unit in its name.
_SPREADS = {
    "first_token_s": ("First token, ms", 1000),
    "between_chunks_s": ("Between chunks, ms", 1000),
    "per_token_s": ("Per further token, ms", 1000),
    "request_s": ("Whole request, ms", 1000),
    "tokens_per_s_per_user": ("Tokens/s per user", 1),
}


def check_outputs(json_file: Path | None, plot_file: Path | None) -> None:
    """Checks the output files before the test, which may take an hour."""
    for flag, path in (("--json", json_file), ("--plot", plot_file)):
        if path and (
            path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise ConfigError(f"{flag}: cannot write {path}; choose a file in a folder that exists")
    if plot_file and plot_file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot: {plot_file} must end in .png, .svg or .pdf")
    if plot_file and importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib; run `pip install matplotlib`")


def report(
    settings: Settings,
    runs: list[Run],
    results: dict[str, list[Result]],
    json_file: Path | None,
    plot_file: Path | None,
) -> None:
    slo = Slo(settings.slo_first_token, settings.slo_per_token)
    summaries = {
        run.name: summarize(results[run.name], slo, run.clients if run.in_waves else None)
        for run in runs
        if run.name in results
    }
    Console(width=10_000, highlight=False).print(_table(summaries))
    for name, summary in summaries.items():
        failures = [f"{count} failed: {error}" for error, count in summary["errors"].items()]
        for line in (*failures, *summary["warnings"]):
            click.echo(f"{name}: {printable(line)}", err=True)
    if json_file:
        document = {"version": FORMAT_VERSION, "settings": asdict(settings), "runs": summaries}
        json_file.write_text(json.dumps(document, indent=2, default=_as_written) + "\n")
    if plot_file:
        _plot(plot_file, results, summaries)


def _as_written(value: range | Path) -> str:
    return f"{value.start}:{value[-1]}" if isinstance(value, range) else str(value)


def _table(summaries: Mapping[str, Mapping[str, Any]]) -> Table:
    """Builds a table with a column for each run."""
    made, runs = Table("", box=None, pad_edge=False), list(summaries.values())
    for name in summaries:
        made.add_column(name, justify="right")
    made.add_row("Requests (failed)", *(f"{run['requests']} ({run['failed']})" for run in runs))
    made.add_row(
        "Prompt tokens (cached)", *(f"{r['prompt_tokens']} ({r['cached_tokens']})" for r in runs)
    )
    for key, title in _RATES.items():
        if key in runs[0]:
            made.add_row(title, *(_number(run[key]) for run in runs))
    if "slo_met" in runs[0]:
        made.add_row("Met the SLO", *(f"{run['slo_met']:.1%}" for run in runs))
    cuts = [f"p{percentile}" for percentile in PERCENTILES]
    for key, (title, factor) in _SPREADS.items():
        cells = [
            " / ".join(_number(run[key][cut] * factor) for cut in cuts) if run[key] else "-"
            for run in runs
        ]
        made.add_row(f"{title}: {' / '.join(cuts)}", *cells)
    return made


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _plot(
    path: Path, runs: Mapping[str, Sequence[Result]], summaries: Mapping[str, Mapping[str, Any]]
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4), layout="constrained")
    first, between, trade_off = figure.subplots(1, 3)
    for index, (name, results) in enumerate(runs.items()):
        measured, summary, color = samples(results), summaries[name], f"C{index}"
        for axes, key in ((first, "first_token_s"), (between, "between_chunks_s")):
            axes.set(xlabel=_SPREADS[key][0], ylabel="Share at or below")
            if measured[key]:
                axes.ecdf([1000 * value for value in measured[key]], color=color, label=name)
        if pace := summary["tokens_per_s_per_user"]:
            trade_off.plot(pace["p50"], summary["output_tokens_per_s"], "o", color=color)
    trade_off.update_datalim([(0, 0)])
    trade_off.set(xlabel="Tokens/s per user, median", ylabel="Output tokens/s")
    if first.lines:
        first.legend()
    figure.savefig(path)
