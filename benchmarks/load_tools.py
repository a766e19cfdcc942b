"""Checks `disagg bench` against NVIDIA's AIPerf, and both against the router's own metrics.

The tools take turns to replay one trace against one real split deployment. Exits 1 if their token
counts differ, or if a tool's mean times differ from the router's over the same requests.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from disagg_cli.bench.workload import Piece, as_text
from tests.support.deployment import DISAGG, deploy
from tests.support.models import REAL_MODEL, real_model
from tests.support.traffic import all_at_once, arguments, metric

AIPERF = "aiperf==0.13.0"
# It needs other versions of libraries that we use.
AIPERF_VENV = Path(".cache/load-tools")
PROMPT_WORDS = 64
OUTPUT_TOKENS = 24
# Every turn has the same prompts, so none may find them cached.
SETTINGS = {"engine.kvCache.prefixReuse": False, "engine.threads": 1}
COUNTS = ("requests", "prompt_tokens", "output_tokens")
MEANS = ("first_token_ms", "per_token_ms", "request_ms")
TOLERANCE = 0.05


def install_aiperf():
    if not (AIPERF_VENV / "bin/aiperf").exists():
        subprocess.run([sys.executable, "-m", "venv", AIPERF_VENV], check=True)
        subprocess.run([AIPERF_VENV / "bin/pip", "install", AIPERF], check=True)


def write_trace(path, requests, rate):
    rng, due_s, lines = random.Random(0), 0.0, []
    for index in range(requests):
        text = as_text([Piece(str(index), PROMPT_WORDS)]).strip()
        line = {"timestamp": int(1000 * due_s), "text_input": text, "output_length": OUTPUT_TOKENS}
        lines.append(json.dumps(line) + "\n")
        due_s += rng.expovariate(rate)
    path.write_text("".join(lines))


def run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stdout}\n{command[0]} exited with code {done.returncode}")


def disagg_bench(url, trace, folder):
    report = folder / "bench.json"
    run(*DISAGG, "bench", "--url", url, "--chat", "--trace", trace, "--json", report)
    figures = json.loads(report.read_text())["runs"]["trace"]
    means = {name: 1000 * figures[name.replace("_ms", "_s")]["mean"] for name in MEANS}
    return {name: figures[name] for name in COUNTS} | means


def aiperf(url, trace, folder):
    run(
        *(AIPERF_VENV / "bin/aiperf", "profile", "--url", url, "--model", REAL_MODEL),
        *("--tokenizer", real_model(), "--endpoint-type", "chat", "--streaming"),
        *("--input-file", trace, "--custom-dataset-type", "mooncake_trace", "--fixed-schedule"),
        *("--extra-inputs", "ignore_eos:true", "--extra-inputs", "temperature:0"),
        *("--use-server-token-count", "--artifact-dir", folder, "--ui", "none"),
        # By default it looks for GPU exporters on two local ports, and takes most of the cores.
        *("--no-gpu-telemetry", "--workers-max", "1", "--record-processors", "1"),
    )
    figures = json.loads((folder / "profile_export_aiperf.json").read_text())
    names = ("request_count", "total_isl", "total_osl")
    names += ("time_to_first_token", "inter_token_latency", "request_latency")
    return {ours: figures[name]["avg"] for ours, name in zip(COUNTS + MEANS, names, strict=True)}


def router_totals(url):
    names = {
        "requests": "e2e_request_latency_seconds_count",
        "prompt_tokens": "prompt_tokens_total",
        "output_tokens": "generation_tokens_total",
        "first_token_s": "time_to_first_token_seconds_sum",
        "further_tokens_s": "inter_token_latency_seconds_sum",
        "request_s": "e2e_request_latency_seconds_sum",
    }
    return {ours: metric(url, f"disagg_{name}") for ours, name in names.items()}


def router_figures(before, after):
    added = {name: after[name] - before[name] for name in after}
    further_tokens = added["output_tokens"] - added["requests"]
    return {name: added[name] for name in COUNTS} | {
        "first_token_ms": 1000 * added["first_token_s"] / added["requests"],
        "per_token_ms": 1000 * added["further_tokens_s"] / further_tokens,
        "request_ms": 1000 * added["request_s"] / added["requests"],
    }


def print_row(title, figures):
    cells = [f"{figures[name]:.0f}" for name in COUNTS] + [f"{figures[name]:.1f}" for name in MEANS]
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def take_turns(url, trace, folder, rounds):
    """Returns each turn's figures: the tool's, and the router's."""
    print(f"| Measured by | {' | '.join(COUNTS + MEANS)} |\n{'|---' * 7}|")
    turns = []
    for index, tool in enumerate([disagg_bench, aiperf] * rounds + [disagg_bench]):
        (own_folder := folder / str(index)).mkdir()
        before = router_totals(url)
        measured = tool(url, trace, own_folder)
        seen = router_figures(before, router_totals(url))
        print_row(tool.__name__.replace("_", " "), measured)
        print_row("the router, meanwhile", seen)
        turns.append((measured, seen))
    return turns


def main(requests, rate, rounds):
    install_aiperf()
    with tempfile.TemporaryDirectory() as name, deploy(REAL_MODEL, settings=SETTINGS) as fleet:
        write_trace(trace := Path(name, "trace.jsonl"), requests, rate)
        asyncio.run(all_at_once(fleet, [arguments(REAL_MODEL, "Warm up. " * 20)] * 4))
        turns = take_turns(fleet.url, trace, Path(name), rounds)
    if len({tuple(figures[name] for name in COUNTS) for turn in turns for figures in turn}) > 1:
        raise SystemExit("The counts differ.")
    worst = max(abs(measured[name] / seen[name] - 1) for measured, seen in turns for name in MEANS)
    print(f"\nThe counts are equal. Each tool's means are within {worst:.1%} of the router's.")
    if worst > TOLERANCE:
        raise SystemExit(f"That is more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=16, help="in the trace")
    parser.add_argument("--rate", type=float, default=0.5, help="requests a second")
    parser.add_argument("--rounds", type=int, default=1, help="AIPerf's turns")
    main(**vars(parser.parse_args()))
