"""Placement in simulated fleets of up to 1,000 workers, against round-robin."""

import functools
import gc
import itertools
from statistics import fmean, quantiles

from benchmarks.figures import Plot, Spread, Table, Target, interleaved
from benchmarks.fleet_model import ROUTERS, Figures, Simulation

SIZES = (10, 100, 1000)
POLICIES = ("cacheAndLoad", "roundRobin")
# Small fleets are run many times over, until they have this many workers in all.
LEAST_WORKERS = 200
WARM_UP_S, ROUND_S = 6, 3

FIGURES = {
    "First token, mean (ms)": lambda t: 1e3 * fmean(t.first_token_s),
    "First token, p99 (ms)": lambda t: 1e3 * quantiles(t.first_token_s, n=100)[-1],
    "Prompt tokens cached (%)": lambda t: 100 * (1 - t.computed_tokens / t.prompt_tokens),
    "Wait for prefill, p99 (ms)": lambda t: 1e3 * quantiles(t.prefill_wait_s, n=100)[-1],
    "Largest batch": lambda t: t.largest_batch,
    "CPU to place (µs)": lambda t: 1e6 * t.placing_cpu_s / t.placements,
    "CPU with all frames (µs)": lambda t: 1e6 * (t.placing_cpu_s + t.frames_cpu_s) / t.placements,
}


def run(options):
    results = simulate(options.rounds)

    def figure(name, size, policy=POLICIES[0]):
        return Spread.of(map(FIGURES[name], results[size, policy]))

    yield Table(
        f"Simulated fleets with {ROUTERS} routers. CPU time is the routers', for each request",
        ["Workers", "Policy", *FIGURES],
        [
            [str(size), policy, *(figure(n, size, policy) for n in FIGURES)]
            for size, policy in results
        ],
    )
    first_token = functools.partial(figure, "First token, mean (ms)")
    yield Plot(
        "fleet",
        "Simulated time to first token",
        "Workers",
        "Mean (ms)",
        {policy: {size: first_token(size, policy) for size in SIZES} for policy in POLICIES},
        log_x=True,
    )
    least, most = SIZES[0], SIZES[-1]
    name = f"Simulated time to first token at {most:,} workers, against"
    rival = first_token(most, POLICIES[1])
    yield Target(f"{name} round-robin", first_token(most) / rival, "at most", 0.5)
    yield Target(f"{name} {least} workers", first_token(most) / first_token(least), "at most", 1)
    cpu = functools.partial(figure, "CPU with all frames (µs)")
    for fewer, more in itertools.pairwise(SIZES):
        name = f"Router CPU for each request, {more:,} workers against {fewer}"
        yield Target(name, cpu(more) / cpu(fewer), "at most", 1)


def simulate(rounds):
    """A round is the next few simulated seconds of each fleet."""
    gc.disable()  # Nearly all that it would walk is the model's, and not the routers'.
    fleets = {
        (size, policy): [
            Simulation(size, policy, seed) for seed in range(max(1, LEAST_WORKERS // size))
        ]
        for size, policy in itertools.product(SIZES, POLICIES)
    }

    def go_on(key, seconds):
        figures = Figures()
        for simulation in fleets[key]:
            simulation.run(seconds, figures)
        return figures

    try:
        for key in fleets:
            go_on(key, WARM_UP_S)
        return interleaved(rounds, {key: functools.partial(go_on, key, ROUND_S) for key in fleets})
    finally:
        for simulation in itertools.chain(*fleets.values()):
            simulation.close()
        gc.enable()
