"""Whole deployments under load: a steady stream, goodput, and where splitting loses."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count

from benchmarks.figures import Finding, Options, Spread, Table, interleaved
from benchmarks.serving import goodput, interference
from benchmarks.serving.client import offer, requests
from benchmarks.serving.servers import Disagg, LlamaCpp, Servers, Setup
from disagg_api.sizes import ceil_div
from disagg_worker.utils.resources import usable_cores

# As docs/cli.md advises for steady streams.
SPLIT = Disagg(prefill=1, decode=1, own_cores=True, step_tokens=64)
SHARED = Disagg(prefill=1, decode=1)
UNSPLIT = Disagg(prefill=0, decode=1)
STEP_TOKENS = (8, 12, 16, 24, 32, 64)
SPLIT_LADDERS = ([SPLIT], [SHARED], [Disagg(1, 1, step_tokens=64)])
UNSPLIT_LADDERS = (
    [UNSPLIT],
    [Disagg(0, 1, step_tokens=tokens) for tokens in STEP_TOKENS],
    [Disagg(0, 2, own_cores=True, step_tokens=tokens) for tokens in STEP_TOKENS],
)
LLAMA_LADDERS = (
    [LlamaCpp(512)],
    [LlamaCpp(tokens) for tokens in STEP_TOKENS],
    [LlamaCpp(16, unified=False)],
    [LlamaCpp(16, flash_attention=False)],
)
# Requests at once, and the tokens of each one's prompt and answer.
UNEVEN_WORK = {"One request": (1, 256, 32), "Two prompts to score": (2, 256, 1)}


def run(options: Options) -> Iterator[Finding]:
    if usable_cores() < 2:
        raise SystemExit("the serving section needs two cores")
    (name, model), *larger = options.models.items()
    with Servers(model) as servers:
        workload = goodput.Workload.scaled_to(servers[UNSPLIT])
        finalists, trials = [], {}
        # Each at a load near its limit: under a much higher one, all its settings would fail alike.
        light, middle, heavy, _ = goodput.LOADS
        searches = ((SPLIT_LADDERS, middle), (UNSPLIT_LADDERS, heavy), (LLAMA_LADDERS, light))
        for ladders, load in searches:
            best, tried = goodput.search(servers, workload, ladders, load)
            servers.stop(set(tried) - {best, SPLIT, SHARED, UNSPLIT})
            finalists.append(best)
            trials |= tried
        setups = list(dict.fromkeys([SPLIT, SHARED, UNSPLIT, finalists[1]]))
        yield from interference.compare(name, servers, setups, options.rounds)
        yield goodput.search_table(name, trials)
        good = goodput.sweep(servers, workload, finalists)
        loads = goodput.best_loads(good)
        for number in range(1, options.rounds):
            goodput.add_round(good, servers, workload, loads, number)
        yield from goodput.findings(name, workload, good)
        yield _losses(name, servers, [SPLIT, SHARED], options.rounds)
    # These are slow, so they keep the settings and loads found above, and get fewer rounds.
    for name, model in larger:
        with Servers(model) as servers:
            workload, good = goodput.Workload.scaled_to(servers[UNSPLIT]), {}
            yield from interference.compare(name, servers, [SPLIT], ceil_div(options.rounds, 2))
            for number in range(ceil_div(options.rounds, 3)):
                goodput.add_round(good, servers, workload, loads, number)
            yield from goodput.findings(name, workload, good)


def _losses(model: str, servers: Servers, splits: Sequence[Setup], rounds: int) -> Table:
    def took_s(setup: Setup, work: str, turns: Iterator[int]) -> float:
        answers = offer(servers[setup], requests(*UNEVEN_WORK[work], f"{work} {next(turns)}"))
        return max(each.ended_at for each in answers) - min(each.sent_at for each in answers)

    rows = []
    for work, (_, prompt_tokens, answer_tokens) in UNEVEN_WORK.items():
        turns = {str(each): partial(took_s, each, work, count()) for each in (UNSPLIT, *splits)}
        unsplit, *others = map(Spread.of, interleaved(rounds, turns).values())
        ratios = (each / unsplit for each in others)
        rows.append((work, prompt_tokens, answer_tokens, unsplit, *ratios))
    return Table(
        f"{model}: where splitting loses. Work that keeps only one role busy leaves the other's "
        "cores idle. The last columns are times over the unsplit worker's.",
        ("Work", "Prompt tokens", "Answer tokens", "Unsplit, seconds", *map(str, splits)),
        rows,
    )
