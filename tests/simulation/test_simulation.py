"""The simulator passes the real code, catches planted bugs, and repeats itself exactly."""

import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path as FilePath

import pytest

from tests.simulation import planted_disk  # noqa: F401
from tests.simulation.disk import DiskFault, DiskPath
from tests.simulation.events import Fault, Path
from tests.simulation.planted import BUGS
from tests.simulation.run import rare_collections, simulate
from tests.simulation.scenario import pick_scenario

ROOT = FilePath(__file__).parents[2]
SEEDS = 300
# A search stops at its first catch, so this costs time only when a bug goes unseen.
SEEDS_TO_CATCH_A_BUG = 3000
# A few hundred seeds need not reach these.
RAREST = {Path.GAVE_UP, Path.MODEL_GONE, Path.UNLUCKY}


@pytest.fixture(scope="module", autouse=True)
def _rare_collections():
    with rare_collections():
        yield


def test_the_checks_hold_under_every_fault_and_on_every_rare_path():
    hits = Counter()
    for seed in range(SEEDS):
        result = simulate(seed)
        assert result.violation is None, f"python -m tests.simulation --seed {seed} --trace"
        hits += result.hits
    assert {*Fault, *Path, *DiskFault, *DiskPath} - RAREST - set(hits) == set()


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    bug = BUGS[name]
    seeds = (
        seed
        for seed in range(bug.seed, bug.seed + SEEDS_TO_CATCH_A_BUG)
        if bug.may_show_in(pick_scenario(random.Random(seed)))
    )
    with bug.planted():
        violations = ((seed, simulate(seed).violation) for seed in seeds)
        seed = next((seed for seed, v in violations if v and v.check is bug.check), None)
    assert seed is not None
    print(f"caught with seed={seed}")
    assert simulate(seed).violation is None, "the seed fails without the bug too"


def test_a_seed_gives_the_same_run_untraced_and_in_a_process_with_other_hashes():
    lines = []
    for seed in range(20):
        assert simulate(seed, lines.append) == simulate(seed)
    code = "from tests.simulation.run import simulate\nfor s in range(20): simulate(s, print)"
    hashes = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    assert len(lines) > 1000
    assert python("-c", code, PYTHONHASHSEED=hashes).stdout == "\n".join([*lines, ""])


def test_the_command_sums_up_a_range_and_replays_a_seed():
    summary = python("-m", "tests.simulation", "--seeds", "3:8", "--jobs", "2").stdout
    assert "5 seeds, 0 failed" in summary
    assert Path.HANDOFF in summary
    replay = python("-m", "tests.simulation", "--seed", "3", "--trace").stdout
    assert "gets submits" in replay
    assert replay.endswith("seed 3: passed\n")


def python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=True,
    )
