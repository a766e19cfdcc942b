"""Recorded traffic, as lines of JSON in the form of the Mooncake traces."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from disagg_api.errors import ConfigError
from disagg_api.text_files import read_text
from disagg_cli.bench.workload import Piece, Request

MAX_TRACE_BYTES = 256 << 20
MAX_PROMPT_TOKENS = 1 << 24
# Each of a line's `hash_ids` stands for this many tokens.
BLOCK_TOKENS = 512


class _Line(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    timestamp: float
    output_length: int = Field(ge=1)
    input_length: int | None = Field(None, ge=1, le=MAX_PROMPT_TOKENS)
    hash_ids: list[int] = []
    text_input: str | None = Field(None, min_length=1)


def read_trace(path: Path, speed: float, seed: str) -> list[Request]:
    """Reads the requests, in order of arrival."""
    try:
        content = read_text(path, "give the path of a trace, or shorten it", MAX_TRACE_BYTES)
    except ConfigError as error:
        raise ConfigError(f"--trace: {path}: {error}") from None
    numbered = enumerate(content.split("\n"), 1)
    lines = [_parsed(path, number, text) for number, text in numbered if text.strip()]
    if not lines:
        raise ConfigError(f"--trace: {path} is empty")
    lines.sort(key=lambda line: line.timestamp)
    return [
        Request(
            line.text_input or _pieces(line, seed, index),
            line.output_length,
            (line.timestamp - lines[0].timestamp) / 1000 / speed,
        )
        for index, line in enumerate(lines)
    ]


def _parsed(path: Path, number: int, text: str) -> _Line:
    try:
        line = _Line.model_validate_json(text)
        if (problem := _mismatch(line)) is None:
            return line
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join([*map(str, first["loc"][:1]), first["msg"]])
    raise ConfigError(
        f"--trace: {path}, line {number}: {problem}. A line looks like "
        '{"timestamp": 0, "input_length": 700, "output_length": 50, "hash_ids": [0, 1]}'
    )


def _mismatch(line: _Line) -> str | None:
    if line.text_input:
        return None
    if line.input_length is None:
        return "it needs input_length or text_input"
    if (len(line.hash_ids) - 1) * BLOCK_TOKENS >= line.input_length:
        return f"hash_ids has too many for input_length, as each stands for {BLOCK_TOKENS} tokens"
    return None


def _pieces(line: _Line, seed: str, index: int) -> list[Piece]:
    length = line.input_length or 0
    starts = range(0, length, BLOCK_TOKENS)
    pieces = [
        Piece(f"{seed} block {block}", min(BLOCK_TOKENS, length - start))
        for block, start in zip(line.hash_ids, starts, strict=False)
    ]
    return [*pieces, Piece(f"{seed} {index}", length - sum(piece.tokens for piece in pieces))]
