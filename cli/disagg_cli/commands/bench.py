"""`disagg bench`: a load test of any OpenAI server."""

import contextlib
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import uvloop
from click.core import ParameterSource

from disagg_api.errors import ConfigError
from disagg_api.open_files import raise_open_file_limit
from disagg_cli import options
from disagg_cli.bench import parameters
from disagg_cli.bench.load import measure
from disagg_cli.bench.report import check_outputs, report
from disagg_cli.bench.settings import MAX_REQUESTS, Settings, runs_of
from disagg_cli.bench.target import Result
from disagg_cli.client import RouterClient
from disagg_cli.failure import CommandError

_NOT_TOGETHER = {
    "trace": ("concurrency", "rate", "input_tokens", "output_tokens", "shared_prefix", "only"),
    "rate": ("concurrency",),
    "chat": ("vocabulary",),
}
_NEEDS = {"speed": "trace", "prefixes": "shared_prefix"}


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
    type=parameters.extra_fields,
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
    check_outputs(json_file, plot_file)
    settings = Settings(**given)
    runs, client = runs_of(settings), RouterClient(settings.url)
    if settings.model is None:
        with client.expecting_a_router():
            settings = replace(settings, model=client.get("/v1/models")["data"][0]["id"])
    results: dict[str, list[Result]] = {}
    raise_open_file_limit()
    try:
        with contextlib.suppress(KeyboardInterrupt):
            uvloop.run(measure(settings, client, runs, results))
    finally:
        if results := {name: ended for name, ended in results.items() if ended}:
            report(settings, runs, results, json_file, plot_file)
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
