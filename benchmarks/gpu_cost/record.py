"""The counts that CI keeps from growing."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

RECORD = Path(__file__).with_name("recorded.json")
_TOLERANCE = 1.01


def guarded(counts: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """Every plain count, and the roofline times, which also show a move to a slower precision."""
    flat: dict[str, float] = {}
    for case, figures in counts.items():
        for name, value in figures.items():
            if name.endswith("roofline_s"):
                flat |= {f"{case} {name} {gpu}": seconds for gpu, seconds in value.items()}
            elif not isinstance(value, dict):
                flat[f"{case} {name}"] = value
    return flat


def grown(before: Mapping[str, float], now: Mapping[str, float]) -> list[str]:
    return [
        f"{name}: {before.get(name)} to {value}"
        for name, value in now.items()
        if name not in before or value > before[name] * _TOLERANCE
    ]


def write(counts: Mapping[str, Mapping[str, Any]]) -> None:
    record = {"generated": "by `make gpu-cost ARGS=--record`", "counts": guarded(counts)}
    RECORD.write_text(json.dumps(record, indent=1) + "\n")
