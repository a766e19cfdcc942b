"""Whole deployments under load: default settings against the best fixed set-ups and llama.cpp."""

from collections.abc import Iterator

from benchmarks.figures import Finding, Options
from benchmarks.serving import goodput
from benchmarks.serving.servers import Disagg, LlamaCpp, Servers
from disagg_worker.utils.resources import usable_cores

RIVALS = (
    Disagg(prefill=0, step_tokens=2048),
    Disagg(prefill=0),
    *(Disagg(prefill=0, step_tokens=tokens) for tokens in (24, 48)),
    Disagg(prefill=0, decode=2, own_cores=True),
    Disagg(split="always"),
    Disagg(split="always", own_cores=True, step_tokens=64),
)
LLAMAS = (LlamaCpp(16), LlamaCpp(32), LlamaCpp(32, flash_attention=False), LlamaCpp(512))


def run(options: Options) -> Iterator[Finding]:
    if usable_cores() < 2:
        raise SystemExit("the serving section needs two cores")
    name, model = next(iter(options.models.items()))
    with Servers(model) as servers:
        yield from goodput.compare(name, servers, RIVALS, LLAMAS, options.rounds)
