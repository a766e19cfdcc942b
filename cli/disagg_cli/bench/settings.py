"""What a test was asked to do, and the runs that this comes to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from disagg_api.sizes import ceil_div
from disagg_cli.bench.trace import read_trace
from disagg_cli.bench.workload import Run, Synthetic

MAX_REQUESTS = 1 << 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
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


def runs_of(settings: Settings) -> list[Run]:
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
        count = ceil_div(settings.requests or min(max(count, 16), MAX_REQUESTS), wave) * wave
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
