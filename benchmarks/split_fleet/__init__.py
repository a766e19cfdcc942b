"""`router.split: auto` against every fixed set-up, over a day in a simulated GPU fleet."""

from collections import Counter

from benchmarks.figures import Plot, Spread, Table, Target
from benchmarks.split_fleet import day
from benchmarks.split_fleet.model import SetUp, simulate

WORKERS, SAMPLE_S = 8, 20
BUSY_HOURS, HEAVIER = range(11, 20), 1.3
CHUNKS = (192, 256, 384, 2048)
AUTO, TOLD = "Auto", "Auto, with the SLO's gap as timeBetweenTokens"
# A target is for the usual step, and the SLO for all but the slowest.
TARGET_S = 0.9 * day.GAP_LIMIT_S

HALF = WORKERS // 2
OURS = {AUTO: SetUp(HALF, HALF, "auto"), TOLD: SetUp(HALF, HALF, "auto", target_s=TARGET_S)}
RIVALS = {
    **{f"Always, {n}:{WORKERS - n}": SetUp(n, WORKERS - n) for n in range(3, WORKERS - 1)},
    **{f"Unsplit, steps of {chunk}": SetUp(0, WORKERS, chunk=chunk) for chunk in CHUNKS},
}


def run(options):
    """Each round is another day. All rivals run the first, and the best of each kind the rest."""
    days = [day.arrivals(WORKERS, SAMPLE_S, seed) for seed in range(options.rounds)]
    offered = [Counter(arrival.hour for arrival in each) for each in days]
    setups = OURS | RIVALS
    good = {name: [simulate(setup, days[0]).good] for name, setup in setups.items()}
    ranked = sorted(RIVALS, key=lambda name: -good[name][0].total())
    kinds = [next(n for n in ranked if n.startswith(kind)) for kind in ("Always", "Unsplit")]
    for name in (*OURS, *kinds):
        good[name] += (simulate(setups[name], each).good for each in days[1:])

    def percent(name, hours=day.HOURS):
        return Spread.of(
            100 * sum(ours[hour] for hour in hours) / sum(asked[hour] for hour in hours)
            for ours, asked in zip(good[name], offered, strict=False)
        )

    def worst_hour(figure):
        return Spread.of(map(min, zip(*(figure(hour).values for hour in day.HOURS), strict=True)))

    yield Table(
        f"{WORKERS} simulated workers, and {len(days[0]):,} requests on the first day",
        ["Set-up", "Within the SLO (%)", "In its worst hour (%)"],
        [[n, percent(n), worst_hour(lambda hour, n=n: percent(n, [hour]))] for n in setups],
    )
    lines = {name: {h: percent(name, [h]) for h in day.HOURS} for name in (*OURS, *kinds)}
    yield Plot("split-fleet", "A simulated day", "Hour", "Within the SLO (%)", lines)
    best = ranked[0]
    heavy = day.arrivals(WORKERS, SAMPLE_S, 0, BUSY_HOURS, HEAVIER)
    yield Table(
        f"The busiest hours, with {HEAVIER} times the traffic",
        ["Set-up", "Within the SLO (%)"],
        [[name, 100 * simulate(setups[name], heavy).good.total() / len(heavy)] for name in lines],
    )
    for name in OURS:
        title = f"{name}: simulated goodput against the best fixed set-up ({best})"
        yield Target(title, percent(name) / percent(best), "at least", 1.5)
        hourly = worst_hour(lambda hour, n=name: percent(n, [hour]) / percent(best, [hour]))
        yield Target(f"{name}: the same, in the worst hour", hourly, "at least", 0.95)
