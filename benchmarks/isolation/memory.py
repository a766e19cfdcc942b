"""The router's peak memory under sixteen bodies of the largest size at once."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil
import uvloop

from benchmarks.figures import Finding, Spread, Table, Target
from benchmarks.isolation import loads
from benchmarks.isolation.loads import Body
from disagg_api.spec.router import Router
from disagg_operator.resources.pods import ROUTER_MEMORY_MIB
from tests.support.deployment import deploy

BODIES = 16
SIZE_BYTES = Router.model_validate({}).max_body_bytes - 1024


def _text(unit: str, size_bytes: int = SIZE_BYTES) -> str:
    return unit * (size_bytes // len(unit.encode()))


def _bodies() -> Iterator[tuple[str, Body]]:
    for name, text in {
        "English": _text("the quick brown fox "),
        "Chinese": _text("你好世界"),
        "Emoji": _text("👩‍👩‍👧"),
        # Python then takes four bytes for each character.
        "English with one emoji": "😀" + _text("the quick brown fox "),
        "One word": "😀" + _text("a"),
        "Control tokens": "😀" + _text("<|im_end|>"),
    }.items():
        yield name, loads.chat(text, 1)
    values = {str(n): {} for n in range(120_000)}
    padded = loads.chat("😀" + _text("a ", SIZE_BYTES - (2 << 20)), 1)
    yield "120,000 JSON objects", padded | {"chat_template_kwargs": {"x": values}}
    yield (
        "Chinese, truncated and served",
        loads.chat(_text("你好世界"), 1, truncate_prompt_tokens=16),
    )


def run(model: Path) -> Iterator[Finding]:
    """One router takes them all in turn, so what one kind leaves behind counts for the next."""
    rows = []
    with deploy(model, prefill=0, settings={"router.requestLog": "none"}) as deployment:
        router = psutil.Process(deployment.router_pid())
        uvloop.run(_send(deployment.url, loads.chat("Hello", 1, guided_choice=["a"]), 1))
        helpers_mib = sum(child.memory_full_info().pss for child in router.children(True)) >> 20
        rows.append(("None", "", helpers_mib + (router.memory_info().rss >> 20)))
        for name, body in _bodies():
            Path(f"/proc/{router.pid}/clear_refs").write_text("5")  # Resets the peak.
            statuses = uvloop.run(_send(deployment.url, body, BODIES))
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{router.pid}/status").read_text())
            rows.append((name, statuses, helpers_mib + (int(peak[1]) >> 10)))
    name, _, most = max(rows, key=lambda row: row[-1])
    title = f"The router's memory under {BODIES} of the largest bodies, at worst ({name})"
    yield Target(title, Spread((most,)), "at most", ROUTER_MEMORY_MIB, "MiB")
    yield Table("With the processes that try grammars.", ("Bodies", "Answers", "Peak, MiB"), rows)


async def _send(url: str, body: Body, count: int) -> str:
    path, data = loads.encoded(body)
    async with loads.session(url) as http:
        replies = await asyncio.gather(*(loads.post(http, path, data) for _ in range(count)))
    counts = Counter(status for status, _ in replies)
    return ", ".join(f"{times} of {status}" for status, times in sorted(counts.items()))
