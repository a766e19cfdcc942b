"""Lets one process download into a cache, while the others wait and pass on its progress.

The kernel frees a dead holder's lock. A file is always renamed into place, so where a file system
has no locks, the only cost is a second download.
"""

import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from disagg_api.errors import DownloadError
from disagg_api.model_files.source import Progress

POLL_S = 0.1
# Longer than the longest pause between two attempts.
HOLDER_SILENCE_S = 10 * 60.0


@contextmanager
def try_lock(path: Path) -> Iterator[bool | None]:
    """Yields whether it got the lock, or None if the file system has none."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        held: bool | None = True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):  # The second is SMB's.
            held = False
        except OSError:
            held = None
        yield held
    finally:
        os.close(descriptor)


@contextmanager
def download_lock(path: Path, progress: Progress) -> Iterator[Callable[[str], None]]:
    """Waits for the lock, and yields a function that tells the waiting processes what is new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    notes = path.with_suffix(".progress")
    holder = f"process {os.getpid()} on {socket.gethostname()}"

    def note(line: str) -> None:
        with suppress(OSError):
            notes.write_text(f"{holder}: {line}")

    heard, heard_at = "", time.monotonic()
    while True:
        with try_lock(path) as held:
            if held is not False:
                try:
                    yield note
                finally:
                    with suppress(OSError):
                        notes.unlink()
                return
        if (line := _read(notes)) and line != heard:
            heard, heard_at = line, time.monotonic()
            progress(f"waiting for {line}")
        elif time.monotonic() - heard_at > HOLDER_SILENCE_S:
            raise DownloadError(
                f"model.name: the download that holds {path} has not moved for "
                f"{HOLDER_SILENCE_S:g} s ({heard or 'it has said nothing'}); end that process"
            )
        time.sleep(POLL_S)


def _read(notes: Path) -> str:
    try:
        return notes.read_text(errors="replace")[:500]
    except OSError:
        return ""
