"""The file from which Kubernetes, or `disagg serve`, tells the user why a process ended."""

import logging
from pathlib import Path

# Kubernetes keeps only the end of a longer message, and the reason comes first.
MAX_BYTES = 4000

log = logging.getLogger(__name__)


def write(path: Path | None, words: str) -> None:
    if path is None:
        return
    try:
        path.write_bytes(words.encode(errors="backslashreplace")[:MAX_BYTES])
    except OSError as error:
        log.error("cannot write the termination log: %s", error)
