"""Throughput and goodput with default settings, against each rival's best for the same traffic."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

from benchmarks.figures import Finding, Plot, Spread, Table, Target, interleaved
from benchmarks.serving.servers import DEFAULT, LlamaCpp, Servers, Setup
from benchmarks.serving.traffic import TRAFFIC, Slo, draw, throughput
from disagg_cli.bench.workload import Request

SEARCH_REQUESTS = 32
THROUGHPUT_REQUESTS = 64
GOODPUT_REQUESTS = 96
# llama.cpp is offered about a third of the rate, so a trial of as many would take that much longer.
LLAMA_REQUESTS = 32
# As shares of the set-up's own throughput, the highest first.
LOADS = (1.0, 0.75, 0.5, 0.25)

_trials = count()


@dataclass(frozen=True)
class Best:
    """What the search found for one set-up under one kind of traffic, in requests a second."""

    throughput: float
    # Both 0 if its throughput is already below another's goodput.
    goodput: float = 0.0
    rate: float = 0.0


def _work(traffic: str, requests: int, seed: str) -> list[Request]:
    """Equal seeds give equal lengths. The words are new each time, so that nothing is cached."""
    trial = next(_trials)
    return [
        Request([p._replace(key=f"{trial} {p.key}") for p in each.prompt], each.output_tokens)
        for each in draw(TRAFFIC[traffic], requests, seed)
    ]


def search(servers: Servers, slo: Slo, traffic: str, setups: Sequence[Setup]) -> dict[Setup, Best]:
    requests = SEARCH_REQUESTS // (2 if isinstance(setups[0], LlamaCpp) else 1)
    work = partial(_work, traffic, requests, "search")
    most = {setup: throughput(servers[setup], work()) for setup in setups}
    found: dict[Setup, Best] = {}
    for setup in sorted(most, key=most.get, reverse=True):
        best = Best(most[setup])
        for rate in (load * most[setup] for load in LOADS):
            if rate <= max(each.goodput for each in (best, *found.values())):
                break
            if (good := slo.goodput(servers[setup], work(), rate, "search")) >= best.goodput:
                best = Best(most[setup], good, rate)
        found[setup] = best
    return found


def compare(
    model: str, servers: Servers, rivals: Sequence[Setup], llamas: Sequence[Setup], rounds: int
) -> Iterator[Finding]:
    slo = Slo.scaled_to(servers[rivals[0]])
    searched, rows, bars = [], [], {}
    # Its trials are slow, so its settings are chosen once.
    tried = search(servers, slo, "Mixed", llamas)
    llamas = [max(tried, key=lambda setup: (tried[setup].goodput, tried[setup].throughput))]
    for traffic in TRAFFIC:
        ours, theirs, llama = (
            search(servers, slo, traffic, each) for each in ([DEFAULT], rivals, llamas)
        )
        for setup, best in (ours | theirs | llama).items():
            searched.append((traffic, str(setup), best.throughput, best.goodput or ""))
        fastest = max(theirs, key=lambda setup: theirs[setup].throughput)
        most = _throughputs(servers, traffic, [DEFAULT, fastest], rounds)
        finalists = [
            max(each.items(), key=lambda i: i[1].goodput) for each in (ours, theirs, llama)
        ]
        good = _goodputs(servers, slo, traffic, dict(finalists), rounds)
        (_, our_good), (rival, rival_good), (_, llama_good) = good.items()
        name = f"{model}, {traffic.lower()}"
        yield Target(
            f"{name}: throughput over {fastest}", most[DEFAULT] / most[fastest], "at least", 0.95
        )
        yield Target(f"{name}: goodput over {rival}", our_good / rival_good, "at least", 0.95)
        yield Target(f"{name}: goodput over llama.cpp's", our_good / llama_good, "at least", 3)
        rows.append((traffic, *most.values(), *good.values()))
        for series, each in zip(("Default", "Best fixed", "llama.cpp"), good.values(), strict=True):
            bars.setdefault(series, {})[traffic] = each
    yield Table(
        f"{model}: requests a second. The SLO is a first token within {slo.first_token_s:.2f} s, "
        f"and a p99 gap within {1000 * slo.p99_gap_s:.0f} ms.",
        ("Traffic", "Throughput", "Best fixed", "Goodput", "Best fixed", "llama.cpp"),
        rows,
    )
    yield Plot(f"goodput-{model}", f"Goodput, {model}", "", "Good requests a second", bars)
    names = list(dict.fromkeys(row[1] for row in searched))
    cells = {
        (row[1], row[0]): f"{row[2]:.1f}" + (f" / {row[3]:.1f}" if row[3] else "")
        for row in searched
    }
    yield Table(
        f"The search, with {SEARCH_REQUESTS} requests a trial: throughput / goodput, where that "
        "could have been the best.",
        ("Set-up", *TRAFFIC),
        [(name, *(cells[name, traffic] for traffic in TRAFFIC)) for name in names],
    )


def _throughputs(
    servers: Servers, traffic: str, setups: Sequence[Setup], rounds: int
) -> dict[Setup, Spread]:
    def turn(setup: Setup, turns: Iterator[int]) -> float:
        work = _work(traffic, THROUGHPUT_REQUESTS, f"round {next(turns)}")
        return throughput(servers[setup], work)

    runs = interleaved(rounds, {str(each): partial(turn, each, count()) for each in setups})
    return {setup: Spread.of(runs[str(setup)]) for setup in setups}


def _goodputs(
    servers: Servers, slo: Slo, traffic: str, finalists: Mapping[Setup, Best], rounds: int
) -> dict[Setup, Spread]:
    def turn(setup: Setup, turns: Iterator[int]) -> float:
        requests = LLAMA_REQUESTS if isinstance(setup, LlamaCpp) else GOODPUT_REQUESTS
        seed, rate = f"round {next(turns)}", finalists[setup].rate
        # One that served none counts as having served one, which can only flatter a rival.
        least = 0 if setup == DEFAULT else rate / requests
        return max(least, slo.goodput(servers[setup], _work(traffic, requests, seed), rate, seed))

    runs = interleaved(rounds, {str(each): partial(turn, each, count()) for each in finalists})
    return {setup: Spread.of(runs[str(setup)]) for setup in finalists}
