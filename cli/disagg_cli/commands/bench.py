"""`disagg bench`: a load test of any OpenAI server."""

import contextlib
import importlib.util
import json
import os
import secrets
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import click
import uvloop
from click.core import ParameterSource
from rich.console import Console

from disagg_api.errors import ConfigError
from disagg_api.open_files import raise_open_file_limit
from disagg_cli import options
from disagg_cli.bench import parameters, report
from disagg_cli.bench.runs import Run, measure, session
from disagg_cli.bench.summary import Slo, summarize
from disagg_cli.bench.target import Result, Target
from disagg_cli.bench.trace import read_trace
from disagg_cli.bench.workload import Synthetic
from disagg_cli.client import RouterClient, printable
from disagg_cli.failure import CommandError

MAX_REQUESTS = 1 << 20
FORMAT_VERSION = 1
_NOT_TOGETHER = {
    "trace": ("concurrency", "rate", "input_tokens", "output_tokens", "shared_prefix", "only"),
    "rate": ("concurrency",),
    "chat": ("vocabulary",),
}
_NEEDS = {"speed": "trace", "prefixes": "shared_prefix"}


@dataclass(frozen=True, slots=True, kw_only=True)
class _Settings:
    url: str
    model: str | None
    chat: bool
    concurrency: list[int]
    rate: list[float] | None
    requests: int | None
    input_tokens: range
    output_tokens: range
    shared_prefix: int
    prefixes: int
    vocabulary: int | None
    trace: Path | None
    speed: float
    only: str | None
    slo_first_token: float | None
    slo_per_token: float | None
    extra: dict[str, Any]
    seed: int
    timeout: float


@click.command("bench", context_settings={"show_default": True})
@options.url
@click.option("--model", help="The name to ask for. Default: the server's first.")
@click.option("--chat", is_flag=True, help="Use /v1/chat/completions, and not /v1/completions.")
@click.option(
    "--concurrency",
    type=parameters.client_counts,
    default="1",
    metavar="N[,N...]",
    help="Clients that each send a request when their last has ended. One run for each.",
)
@click.option(
    "--rate",
    type=parameters.rates,
    metavar="R[,R...]",
    help="Or requests a second, with Poisson arrivals.",
)
@click.option(
    "--requests",
    type=click.IntRange(1, MAX_REQUESTS),
    help="In each run. Default: 4 for each client and at least 16, 30 seconds' worth, "
    "or the whole trace.",
)
@click.option(
    "--input-tokens",
    type=parameters.lengths,
    default="256",
    metavar="N[:M]",
    help="A prompt's length, or a range.",
)
@click.option(
    "--output-tokens",
    type=parameters.lengths,
    default="64",
    metavar="N[:M]",
    help="An answer's length, or a range.",
)
@click.option(
    "--shared-prefix",
    type=click.IntRange(0),
    default=0,
    help="This many of a prompt's first tokens are shared.",
)
@click.option("--prefixes", type=click.IntRange(1), default=1, help="Different shared prefixes.")
@click.option(
    "--vocabulary",
    type=click.IntRange(4, 1 << 32),
    help="Send token ids below this, for exact lengths, and not words.",
)
@click.option("--trace", type=options.FILE, help="Or replay this file of JSON lines.")
@click.option("--speed", type=click.FloatRange(0.001, 1e6), default=1.0, help="Of the replay.")
@click.option(
    "--only",
    type=click.Choice(["prefill", "decode"]),
    help="prefill: answers of one token. decode: waves of --concurrency requests, "
    "to meet engine.batchGate.",
)
@click.option(
    "--slo-first-token", type=parameters.duration, metavar="TIME", help="For goodput, such as 2s."
)
@click.option(
    "--slo-per-token",
    type=parameters.duration,
    metavar="TIME",
    help="For goodput: a request's mean, such as 50ms.",
)
@click.option(
    "--extra",
    type=parameters.json_object,
    default="{}",
    metavar="JSON",
    help="More fields for each request. null removes one.",
)
@click.option(
    "--seed",
    type=int,
    default=lambda: secrets.randbits(31),
    show_default="random, so that no earlier test is cached",
    help="Of the prompts and arrivals.",
)
@click.option(
    "--timeout",
    type=parameters.duration,
    default="10m",
    metavar="TIME",
    help="A request fails after this long a silence.",
)
@click.option("--json", "json_file", type=options.FILE, help="Write the figures to this file.")
@click.option(
    "--plot", "plot_file", type=options.FILE, help="Draw them in this .png, .svg or .pdf."
)
def command(json_file: Path | None, plot_file: Path | None, **given: Any) -> None:
    """Measure any OpenAI server under load. Exits 1 if a request failed."""
    _check_options()
    _check_outputs(json_file, plot_file)
    settings = _Settings(**given)
    runs, client = _runs(settings), RouterClient(settings.url)
    if settings.model is None:
        with client.expecting_a_router():
            settings = replace(settings, model=client.get("/v1/models")["data"][0]["id"])
    results: dict[str, list[Result]] = {}
    raise_open_file_limit()
    try:
        with contextlib.suppress(KeyboardInterrupt):
            uvloop.run(measure(runs, lambda: _target(settings, client), results))
    finally:
        if results := {name: ended for name, ended in results.items() if ended}:
            _report(settings, runs, results, json_file, plot_file)
    if sum(map(len, results.values())) < sum(len(run.requests) for run in runs):
        raise CommandError("interrupted; the figures are of the requests that had ended")
    if any(result.error for ended in results.values() for result in ended):
        raise CommandError("some requests failed")


def _check_options() -> None:
    context = click.get_current_context()
    given = {
        n for n in context.params if context.get_parameter_source(n) is not ParameterSource.DEFAULT
    }
    flags = {name: f"--{name.replace('_', '-')}" for name in context.params}
    clashes = {"prefill": "output_tokens", "decode": "rate"}.get(context.params["only"], "")
    for name, others in (*_NOT_TOGETHER.items(), ("only", (clashes,))):
        for other in given.intersection(others) if name in given else ():
            raise ConfigError(f"{flags[other]} has no effect with this {flags[name]}; remove one")
    for name, needed in _NEEDS.items():
        if name in given and needed not in given:
            raise ConfigError(f"{flags[name]} needs {flags[needed]}")
    if context.params["shared_prefix"] >= context.params["input_tokens"].start:
        raise ConfigError("--shared-prefix must be shorter than --input-tokens")


def _check_outputs(json_file: Path | None, plot_file: Path | None) -> None:
    """Before the test, which may take an hour."""
    for flag, path in (("--json", json_file), ("--plot", plot_file)):
        if path and (
            path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise ConfigError(f"{flag}: cannot write {path}; choose a file in a folder that exists")
    if plot_file and plot_file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot: {plot_file} must end in .png, .svg or .pdf")
    if plot_file and importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib; run `pip install matplotlib`")


def _runs(settings: _Settings) -> list[Run]:
    if settings.trace is not None:
        replayed = read_trace(settings.trace, settings.speed, str(settings.seed))
        return [Run(name="trace", warm_up=(), requests=replayed[: settings.requests], clients=None)]
    shape = Synthetic(
        input_tokens=settings.input_tokens,
        output_tokens=range(1, 2) if settings.only == "prefill" else settings.output_tokens,
        shared_prefix=settings.shared_prefix,
        prefixes=settings.prefixes,
    )

    def run(name: str, count: int, clients: int | None, rate: float | None) -> Run:
        wave = clients if clients and settings.only == "decode" else 1
        count = -(-(settings.requests or min(max(count, 16), MAX_REQUESTS)) // wave) * wave
        return Run(
            name=name,
            warm_up=list(shape.requests(wave, None, f"{settings.seed} {name} warm-up")),
            requests=list(shape.requests(count, rate, f"{settings.seed} {name}")),
            clients=clients,
            in_waves=settings.only == "decode",
        )

    if settings.rate:
        return [run(f"{rate:g} requests/s", round(30 * rate), None, rate) for rate in settings.rate]
    return [run(f"concurrency {count}", 4 * count, count, None) for count in settings.concurrency]


def _target(settings: _Settings, client: RouterClient) -> Target:
    return Target(
        http=session(client.url, client.headers, settings.timeout),
        url=client.url,
        model=settings.model or "",
        chat=settings.chat,
        vocabulary=settings.vocabulary,
        extra=settings.extra,
    )


def _report(
    settings: _Settings,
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
    Console(width=10_000, highlight=False).print(report.table(summaries))
    for name, summary in summaries.items():
        failures = [f"{count} failed: {error}" for error, count in summary["errors"].items()]
        for line in (*failures, *summary["warnings"]):
            click.echo(f"{name}: {printable(line)}", err=True)
    if json_file:
        document = {"version": FORMAT_VERSION, "settings": asdict(settings), "runs": summaries}
        json_file.write_text(json.dumps(document, indent=2, default=_as_written) + "\n")
    if plot_file:
        report.plot(plot_file, results, summaries)


def _as_written(value: range | Path) -> str:
    return f"{value.start}:{value[-1]}" if isinstance(value, range) else str(value)
