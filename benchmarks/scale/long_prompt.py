"""Peak memory of real processes while ever longer prompts pass through a hand-off."""

import random
import re
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from benchmarks.figures import Finding, Plot, Spread, Table, Target
from benchmarks.scale.client import complete
from tests.support.deployment import Deployment, deploy
from tests.support.models import SMALL_VOCABULARY, tiny_model
from tests.support.traffic import metric

LENGTHS = (25_000, 50_000, 100_000)
# Linear growth gives 1 and quadratic growth 2. One huge page more or less is worth a quarter.
MOST_STEEPENING = 1.25
_WARM_UP_TOKENS = 4096
_HEAD_WIDTH = 16
# Of one layer with one head, in float32.
_KV_BYTES_A_TOKEN = 2 * _HEAD_WIDTH * 4
# Attention's time is quadratic, so the model is as small as can be.
_MODEL = {
    "hidden_size": 32,
    "head_dim": _HEAD_WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1 << 17,
}


def run() -> Iterator[Finding]:
    """One round: a peak can be measured only once in a process's life."""
    # Without reuse, each prompt takes the blocks of the one before it.
    settings = {"engine.kvCache.prefixReuse": False, "router.fallback": "never"}
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model(folder, small_vocabulary=True, **_MODEL)
        with deploy(model, settings=settings) as deployment:
            pids = {worker["role"]: worker["pid"] for worker in deployment.workers()}
            pids["router"] = deployment.router_pid()
            _hand_off(deployment, model, _WARM_UP_TOKENS)
            before = {name: _peak_mib(pid) for name, pid in pids.items()}
            seconds, grown = {}, {_WARM_UP_TOKENS: dict.fromkeys(pids, 0.0)}
            for length in LENGTHS:
                seconds[length] = _hand_off(deployment, model, length)
                grown[length] = {name: _peak_mib(pid) - before[name] for name, pid in pids.items()}
    # Slopes, since a process has some room to spare before its peak starts to grow.
    each = {
        end: (sum(grown[end].values()) - sum(grown[start].values())) * 2**20 / (end - start)
        for start, end in pairwise(grown)
    }
    _, middle, longest = LENGTHS
    yield Target(
        f"Memory for each further token of a hand-off, up to {longest:,} against up to {middle:,}",
        Spread.of([each[longest] / each[middle]]),
        "at most",
        MOST_STEEPENING,
    )
    yield Table(
        f"Growth of peak memory in MiB, beyond that for {_WARM_UP_TOKENS:,} tokens. A token's KV "
        f"is {_KV_BYTES_A_TOKEN} bytes in each worker.",
        ("Prompt tokens", *map(str.capitalize, pids), "Bytes for each further token", "Seconds"),
        [(n, *grown[n].values(), each[n], seconds[n]) for n in LENGTHS],
    )
    yield Plot(
        "long-prompt",
        "A long prompt's memory",
        "Prompt tokens",
        "Growth of peak memory, MiB",
        {name: {float(n): Spread.of([grown[n][name]]) for n in LENGTHS} for name in pids},
    )


def _hand_off(deployment: Deployment, model: Path, length: int) -> float:
    prompt = random.Random(length).choices(range(3, SMALL_VOCABULARY), k=length)
    before, started = _received_bytes(deployment), time.monotonic()
    complete(deployment, model, prompt)
    took_s = time.monotonic() - started
    if _received_bytes(deployment) - before < (length - 1) * _KV_BYTES_A_TOKEN:
        raise SystemExit(f"the prompt of {length} tokens was not handed off")
    return took_s


def _received_bytes(deployment: Deployment) -> float:
    (decode,) = deployment.workers("decode")
    return float(metric(decode["probes"], "disagg_worker_handoff_bytes_total"))


def _peak_mib(pid: int) -> float:
    (kib,) = re.findall(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kib) / 1024
