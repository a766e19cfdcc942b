"""Requests a second that are served within an SLO, which is in units of one lone request."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import NamedTuple

from benchmarks.figures import Finding, Plot, Spread, Table, Target
from benchmarks.serving.client import Server, gaps_s, offer, p99, requests
from benchmarks.serving.servers import Servers, Setup
from disagg_cli.bench.summary import first_token_s

PROMPT_TOKENS = 256
ANSWER_TOKENS = 32
FIRST_TOKEN_PREFILLS = 5
P99_GAPS = 4
WINDOW_PREFILLS = 16
# Requests in the time of one lone prefill.
LOADS = (0.25, 0.5, 0.75, 1.0)
_LONE_REQUESTS = 3
# Of the limit. Larger steps only make gaps longer.
_HOPELESS_GAP = 1.5

# For each set-up and load, the good requests of each round.
Good = dict[Setup, dict[float, list[int]]]


class Trial(NamedTuple):
    offered: int
    good: int
    answered: int
    # Means over the answered requests, as shares of the SLO's limits.
    first_token: float
    p99_gap: float

    @property
    def merit(self) -> tuple[float, ...]:
        """Among equals, the earliest first tokens show the most room left."""
        return self.good, self.answered, -self.first_token


@dataclass(frozen=True)
class Workload:
    lone_prefill_s: float
    lone_gap_s: float

    @classmethod
    def scaled_to(cls, server: Server) -> "Workload":
        answers = [
            offer(server, [request])[0]
            for request in requests(_LONE_REQUESTS, PROMPT_TOKENS, ANSWER_TOKENS, "lone")
        ]
        gaps = [gap for answer in answers for gap in gaps_s(answer)]
        return cls(median(map(first_token_s, answers)), median(gaps))

    @property
    def window_s(self) -> float:
        return WINDOW_PREFILLS * self.lone_prefill_s

    @property
    def first_token_limit_s(self) -> float:
        return FIRST_TOKEN_PREFILLS * self.lone_prefill_s

    @property
    def gap_limit_s(self) -> float:
        return P99_GAPS * self.lone_gap_s

    def trial(self, server: Server, load: float, seed: str) -> Trial:
        """Poisson arrivals, stretched so that the window holds just the load's number."""
        count, seed = _offered(load), f"{seed} {load}"
        *arrivals, beyond = requests(count + 1, PROMPT_TOKENS, ANSWER_TOKENS, seed, rate=1)
        due = [replace(r, due_s=r.due_s / beyond.due_s * self.window_s) for r in arrivals]
        shares = [
            (first_token_s(each) / self.first_token_limit_s, p99(gaps_s(each)) / self.gap_limit_s)
            for each in offer(server, due, self.first_token_limit_s)
        ]
        means = map(fmean, zip(*shares or [(1.0, 1.0)], strict=True))
        return Trial(count, sum(max(pair) <= 1 for pair in shares), len(shares), *means)


def search(
    servers: Servers, workload: Workload, ladders: Sequence[Sequence[Setup]], load: float
) -> tuple[Setup, dict[Setup, Trial]]:
    """Climbs each ladder of ever larger steps until long gaps cost it good requests."""
    trials = {}
    for ladder in ladders:
        below = None
        for setup in ladder:
            trial = trials[setup] = workload.trial(servers[setup], load, "search")
            if (
                below
                and trial.p99_gap > 1
                and (trial.good < below.good or trial.p99_gap > _HOPELESS_GAP)
            ):
                break
            below = trial
    return max(trials, key=lambda each: trials[each].merit), trials


def search_table(model: str, trials: dict[Setup, Trial]) -> Table:
    return Table(
        f"The search for each server's best settings, with {model}. Times are means over the "
        "answered requests, as shares of the SLO's limits.",
        ("Set-up", "Requests", "Good", "Answered", "First token", "p99 gap"),
        [(str(setup), *trial) for setup, trial in trials.items()],
    )


def sweep(servers: Servers, workload: Workload, setups: Sequence[Setup]) -> Good:
    good: Good = {setup: {} for setup in setups}
    for load in LOADS:
        add_round(good, servers, workload, dict.fromkeys(setups, load), 0)
    return good


def best_loads(good: Good) -> dict[Setup, float]:
    """By the first round. Among equals, the lowest that offered more than was served."""

    def best(counts: Mapping[float, Sequence[int]]) -> float:
        return max(counts, key=lambda load: (counts[load][0], counts[load][0] < _offered(load)))

    return {setup: best(counts) for setup, counts in good.items()}


def add_round(
    good: Good, servers: Servers, workload: Workload, loads: Mapping[Setup, float], number: int
) -> None:
    setups = deque(loads)
    setups.rotate(-number)
    for setup in setups:
        trial = workload.trial(servers[setup], loads[setup], f"round {number}")
        good.setdefault(setup, {}).setdefault(loads[setup], []).append(trial.good)


def findings(model: str, workload: Workload, good: Good) -> Iterator[Finding]:
    """The first set-up is judged against the others."""
    loads, per_s = best_loads(good), 1 / workload.window_s
    best = {setup: Spread.of(good[setup][load]) for setup, load in loads.items()}
    ours, *rivals = best
    for rival in rivals:
        # A rival that served none counts as having served one, which can only flatter it.
        ratio = best[ours] / Spread.of(max(1, count) for count in best[rival].values)
        yield Target(f"{model}: goodput, split against {rival}", ratio, "at least", 2)
    yield Table(
        f"{model}: each set-up at its best load. The SLO is a first token within "
        f"{workload.first_token_limit_s:.2f} s, and a p99 gap within "
        f"{1000 * workload.gap_limit_s:.0f} ms.",
        ("Set-up", "Requests", "Good", "Offered a second", "Goodput a second"),
        [
            (str(setup), _offered(load), best[setup], _offered(load) * per_s, best[setup] * per_s)
            for setup, load in loads.items()
        ],
    )
    if len(good[ours]) > 1:
        series = {
            str(setup): {
                load / workload.lone_prefill_s: Spread.of(counts) * per_s
                for load, counts in each.items()
            }
            for setup, each in good.items()
        }
        title = f"Goodput against offered load, {model}"
        yield Plot(f"goodput-{model}", title, "Requests a second", "Good ones a second", series)


def _offered(load: float) -> int:
    return round(load * WINDOW_PREFILLS)
