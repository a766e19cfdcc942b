"""The runs' figures as a table, and as a picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

from disagg_cli.bench.summary import PERCENTILES, samples
from disagg_cli.bench.target import Result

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


def table(summaries: Mapping[str, Mapping[str, Any]]) -> Table:
    """A column for each run."""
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


def plot(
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
