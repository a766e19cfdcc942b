"""Reads the text files that users write: specs, traces, keys and TensorRT-LLM's options."""

import io
import json
from pathlib import Path

from disagg_api.errors import ConfigError

MAX_FILE_BYTES = 1 << 20


def read_text(path: Path, fix: str = "check the path", max_bytes: int = MAX_FILE_BYTES) -> str:
    """Raises ConfigError, which ends in `fix` if the file cannot be opened or is too large."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{error.strerror}; {fix}") from None
    if len(raw) > max_bytes:
        raise ConfigError(f"the file is over {max_bytes >> 20} MiB; {fix}")
    return decode_text(raw)


def decode_text(raw: bytes) -> str:
    """Decodes UTF-8, -16 or -32 as `json.loads` does, with universal newlines."""
    try:
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line}: this is not Unicode text; save it as UTF-8") from None
