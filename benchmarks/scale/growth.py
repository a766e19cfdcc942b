"""Each kind of bookkeeping at one size and at ten times that, for each request or block."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from benchmarks.figures import Finding, Spread, Table, Target, interleaved
from benchmarks.scale.rig import BLOCK_TOKENS, Meter, Rig, cpu_s, lines_run, requests_of
from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import FULL_ATTENTION, AttentionWindow, CacheSpec, KvLayout
from disagg_worker.core.request import Finish, LayerProgress, Peer, TransferResult
from disagg_worker.kv_cache.copy_plan import CopyPlanner, covering
from disagg_worker.kv_cache.rank_mapping import RankMapping

FACTOR = 10
SHORT_TOKENS = 128
STEP_TOKENS = 2048
PREFILL = Peer("prefill", "first")
WINDOWED = (FULL_ATTENTION, AttentionWindow(128))


class Case(NamedTuple):
    name: str
    item: str
    size: int
    # For each item, at a size.
    cost: Callable[[Meter, int], float]

    def growth_in_lines(self, size: int) -> float:
        return self.cost(lines_run, size * FACTOR) / self.cost(lines_run, size)


def run(rounds: int) -> Iterator[Finding]:
    rows, ratios = [], []
    for case in CASES:
        sizes = {
            # As many items in all, so that both sides are as long and as noisy.
            "small": partial(_mean_us, case, case.size, FACTOR),
            "large": partial(_mean_us, case, case.size * FACTOR, 1),
        }
        small, large = map(Spread.of, interleaved(rounds, sizes).values())
        ratios.append((large / small, case.name))
        lines = case.growth_in_lines(case.size)
        rows.append((case.name, case.item, case.size, small, large, large / small, lines))
    worst, name = max(ratios, key=lambda each: each[0].median)
    yield Target(
        f"Cost for each item at ten times the size, at worst ({name})", worst, "at most", 1
    )
    yield Table(
        "Microseconds of CPU for each item.",
        ("Work", "Item", "Size", "At that size", "At ten times", "Ratio", "Ratio of lines run"),
        rows,
    )


def _mean_us(case: Case, size: int, repeats: int) -> float:
    return 1e6 * sum(case.cost(cpu_s, size) for _ in range(repeats)) / repeats


def _admission(meter: Meter, count: int) -> float:
    rig, requests = Rig(count, SHORT_TOKENS, dp_size=2), requests_of(count, SHORT_TOKENS, PREFILL)
    scheduler = rig.scheduler

    def one_by_one() -> None:
        for request in requests:
            scheduler.add(request)
            scheduler.admit()
            scheduler.granted(request)
            scheduler.admit()
            scheduler.received(request, TransferResult())
            scheduler.admit()
        assert len(scheduler.batch) == count

    return meter(one_by_one) / count


def _steps(meter: Meter, count: int, tokens: int, steps: int = BLOCK_TOKENS) -> float:
    rig = Rig(count, tokens)
    rig.start(requests_of(count, tokens))
    return meter(lambda: [rig.record(rig.plan()) for _ in range(steps)]) / steps / count


def _long_steps(meter: Meter, tokens: int) -> float:
    return _steps(meter, 4, tokens, steps=256)


def _release(meter: Meter, count: int) -> float:
    rig, requests = Rig(count, SHORT_TOKENS), requests_of(count, SHORT_TOKENS)
    rig.start(requests)
    random.Random(0).shuffle(requests)
    return meter(lambda: [rig.scheduler.end(each, Finish.CANCELLED) for each in requests]) / count


def _eviction(meter: Meter, blocks: int) -> float:
    """Every block goes to the tier, and once that is full, pushes another out of it."""
    rig = Rig(1, 0, block_counts=(blocks,), host_blocks=blocks // 2)
    pool, each = rig.scheduler.managers[0].groups[0].pool, 8
    return meter(lambda: [pool.allocate(each) for _ in range(blocks // each)]) / blocks


def _prompt(meter: Meter, tokens: int) -> float:
    rig, (request,) = Rig(1, tokens, attention_windows=WINDOWED), requests_of(1, tokens)

    def whole_life() -> None:
        rig.scheduler.add(request)
        while not request.prefilled:
            rig.record(rig.plan(STEP_TOKENS))
        rig.scheduler.end(request, Finish.CANCELLED)

    return meter(whole_life) / tokens


def _prefix_without_windows(meter: Meter, tokens: int) -> float:
    """The worst prefix to look for: all of it is cached, but for the windows."""
    rig, (request,) = Rig(1, tokens, attention_windows=WINDOWED), requests_of(1, tokens)
    rig.start([request])
    rig.scheduler.end(request, Finish.CANCELLED)
    dp_rank = rig.scheduler.managers[0]
    dp_rank.groups[1].pool.allocate(dp_rank.groups[1].pool.total)
    return meter(lambda: dp_rank.longest_prefix(request, handed_off=False)) / tokens


def _copy_plan(meter: Meter, tokens: int) -> float:
    """Between scattered blocks, with the KV of an 8B model."""
    caches = tuple(CacheSpec(layer=layer, width=128, heads=8) for layer in range(32))
    layout, blocks = (
        KvLayout(caches, 32, "bfloat16", BLOCK_TOKENS),
        ceil_div(tokens, BLOCK_TOKENS),
    )
    planner = CopyPlanner(RankMapping(layout, layout, 0), 0, tokens)
    sides = [[random.Random(seed).sample(range(blocks), blocks)] for seed in range(2)]

    def plan_all() -> None:
        last = planner.nothing_yet
        while region := planner.next_region(last, tokens, LayerProgress()):
            planner.plan(region, 0, *(covering(region, layout, tables) for tables in sides))
            last = region
        assert planner.is_last(last)

    return meter(plan_all) / tokens


CASES = (
    Case("admission", "request", 100, _admission),
    Case("a step, by its batch", "request", 100, partial(_steps, tokens=SHORT_TOKENS)),
    Case("a step, by its contexts' tokens", "request", 10_000, _long_steps),
    Case("release", "request", 100, _release),
    Case("eviction to the host tier", "block", 4_000, _eviction),
    Case("a prompt's steps, with a window", "token", 10_000, _prompt),
    Case("the search for a prefix", "token", 10_000, _prefix_without_windows),
    Case("a hand-off's copy plan", "token", 10_000, _copy_plan),
)
