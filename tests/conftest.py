"""The order of the tests, and what keeps two processes of them out of each other's way."""

import gc
import os
from collections import Counter
from pathlib import Path

# torch's idle threads would otherwise spin, on a core that the other process needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# Other folders only compute, and go first, while CI is at its busiest. Then come those with real
# processes, and last those of short files, so that no long one is left to run alone.
LATER = ("system", "chaos", "speculation", "cli", "transport", "router", "operator", "worker")
SLOWEST_FILES = 12


def pytest_configure(config):
    # xdist would start with the files of the most tests, but the slowest have the fewest.
    config.option.loadscopereorder = False


def pytest_collection_modifyitems(items):
    places = {Path(__file__).with_name(folder): place for place, folder in enumerate(LATER)}
    items.sort(key=lambda item: places.get(item.path.parent, -1))


def pytest_collection_finish():
    # With torch and transformers imported, a full collection would halt a test for a second.
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    seconds = Counter()
    for reports in terminalreporter.stats.values():
        for report in reports:
            if hasattr(report, "duration"):
                seconds[report.nodeid.partition("::")[0]] += report.duration
    if len(seconds) > SLOWEST_FILES:
        terminalreporter.section("slowest files")
        for file, took_s in seconds.most_common(SLOWEST_FILES):
            terminalreporter.line(f"{took_s:5.0f} s  {file}")
