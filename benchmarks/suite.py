"""`make bench`: runs the sections one after another, each in a process of its own."""

import argparse
import importlib
import multiprocessing
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from benchmarks import report
from benchmarks.figures import RELEASED, Options
from disagg_api.model_files import fetch

SECTIONS = (
    "cpu",
    "handoff",
    "serving",
    "pacing",
    "isolation",
    "placement",
    "sharing",
    "router",
    "scale",
    "fleet",
    "split_fleet",
    "disk",
    "lora",
)
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
LARGE_MODELS = ("HuggingFaceTB/SmolLM2-1.7B-Instruct",)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--model", action="append", help="a hub id or a folder; may be repeated")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 21), metavar="1..20")
    parser.add_argument("--out", type=Path, default=Path(".cache/bench"), help="for JSON and plots")
    parser.add_argument("--docs", action="store_true", help=f"also rewrite {report.PAGE}")
    parser.add_argument("--baseline", default=RELEASED, help="a commit, for `isolation`")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections).difference(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    sections, failed = arguments.sections or SECTIONS, []
    large = _fetched(LARGE_MODELS if "cpu" in sections and not arguments.model else ())
    models = _fetched(arguments.model or MODELS)
    options = Options(models, arguments.rounds, arguments.baseline, large)
    print(report.machine())
    for section in sections:
        print(f"\n## {section}\n", flush=True)
        started = time.monotonic()
        process = multiprocessing.get_context("spawn").Process(
            target=_run, args=(section, options, arguments.out, arguments.docs)
        )
        process.start()
        process.join()
        print(f"({section} took {time.monotonic() - started:.0f} s)", flush=True)
        if process.exitcode:
            failed.append(section)
    sys.exit(f"these sections failed: {', '.join(failed)}" if failed else 0)


def _run(section: str, options: Options, out: Path, rewrite_docs: bool) -> None:
    findings = []
    for finding in importlib.import_module(f"benchmarks.{section}").run(options):
        print(report.as_text(finding), end="", flush=True)
        findings.append(finding)
    report.save(section, findings, out)
    if rewrite_docs:
        report.publish(section, findings)


def _fetched(names: Iterable[str]) -> dict[str, Path]:
    return {Path(n).name.removesuffix("-Instruct"): fetch(n, None, weights=True) for n in names}


if __name__ == "__main__":
    main()
