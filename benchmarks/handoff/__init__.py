"""The hand-off on one host: its rate, and what it adds to the time to first token."""

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Finding, Options
from benchmarks.handoff import first_token, rates

_BLOCK_TOKENS = first_token.PROMPT_TOKENS // rates.BLOCKS
# A key and a value, in bfloat16.
_BYTES_PER_WIDTH = 4


def run(options: Options) -> Iterator[Finding]:
    block_bytes = {name: _block_bytes(model) for name, model in options.models.items()}
    rounds = 2 * options.rounds + 1  # The targets' margins are within one round's noise.
    yield from rates.run(block_bytes, rounds)
    yield from first_token.run(options.models, rounds)


def _block_bytes(model: Path) -> int:
    config = json.loads((model / "config.json").read_text())
    head_width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    width = config["num_hidden_layers"] * config["num_key_value_heads"] * head_width
    return _BLOCK_TOKENS * _BYTES_PER_WIDTH * width
