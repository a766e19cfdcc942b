"""The tier's files, which any number of processes and machines may share. Every call may block.

    disagg-kv/ab/KEY.kv       a block, whose modification time is its last use
    disagg-kv/partial/ID.tmp  one that is being written
    disagg-kv/usage           a count that is never below the bytes of both kinds

A writer locks `usage`, makes room, and creates its partial files at their full size. So the limit
holds without a lock around the slow part. Readers take no lock. Nothing is synced, since a file
that a power cut has torn fails its checksum.
"""

import errno
import fcntl
import heapq
import os
import re
import secrets
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from disagg_worker.kv_disk.file_format import HEADER_BYTES, header_of, is_good

FOLDER_NAME = "disagg-kv"
# A partial file of this age has lost its writer.
ABANDONED_S = 600
# A sweep lists every file, so it frees this share of the limit beyond what is needed.
_SWEPT_SHARE = 0.1
# Bounds a sweep's memory.
_MOST_SWEPT_FILES = 200_000
_USAGE_DIGITS = 20
_FAN, _BLOCK, _PARTIAL = map(re.compile, ("[0-9a-f]{2}", r"[0-9a-f]{32}\.kv", r"[0-9a-f]{32}\.tmp"))


class Outcome(IntEnum):
    ABSENT = 0
    GOOD = 1
    DAMAGED = 2


class _File(NamedTuple):
    used_ns: int
    size: int
    path: str


class Folder:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self._root, self._max_bytes = path / FOLDER_NAME, max_bytes
        self._partials = self._root / "partial"

    def check(self) -> None:
        """Raises OSError unless the tier can be written, or is there already and can be read."""
        try:
            self._make_folders()
            tempfile.TemporaryFile(dir=self._partials).close()
        except OSError as error:
            if error.errno != errno.EROFS or not os.access(self._root, os.R_OK | os.X_OK):
                raise

    def find(self, key: bytes, size: int) -> Outcome:
        try:
            is_whole = self._path(key).lstat().st_size == HEADER_BYTES + size
        except FileNotFoundError:
            return Outcome.ABSENT
        return Outcome.GOOD if is_whole else Outcome.DAMAGED

    def touch(self, key: bytes, size: int) -> Outcome:
        if (outcome := self.find(key, size)) is not Outcome.GOOD:
            return outcome
        # The file system's own clock is too coarse to keep the order of a prefix's blocks.
        now = time.time_ns()
        try:
            os.utime(self._path(key), ns=(now, now), follow_symlinks=False)
        except FileNotFoundError:
            return Outcome.ABSENT
        return outcome

    def read(self, key: bytes, block: memoryview) -> Outcome:
        """Fills `block`. A damaged file is removed, so that it will be written again."""
        path = self._path(key)
        try:
            with open(path, "rb", opener=_private) as file:
                header, size = file.read(HEADER_BYTES), file.readinto(block)
        except FileNotFoundError:
            return Outcome.ABSENT
        if is_good(key, header, block[:size], len(block)):
            return Outcome.GOOD
        with suppress(OSError):
            path.unlink()
        return Outcome.DAMAGED

    def write(self, blocks: Mapping[bytes, memoryview]) -> int:
        """Writes as many of the first blocks as the limit could hold, and returns their count."""
        sizes = [HEADER_BYTES + len(block) for block in blocks.values()]
        while sum(sizes) > self._max_bytes:
            sizes.pop()
        if not sizes:
            raise OSError(errno.EFBIG, "one block is larger than maxSize")
        partials = [self._partials / f"{secrets.token_hex(16)}.tmp" for _ in sizes]
        try:
            self._reserve(partials, sizes)
            for partial, (key, block) in zip(partials, blocks.items(), strict=False):
                with open(partial, "r+b", opener=_private) as file:
                    file.write(header_of(key, block))
                    file.write(block)
                self._path(key).parent.mkdir(0o700, exist_ok=True)
                partial.replace(self._path(key))
        except OSError as error:
            for partial in partials:
                with suppress(OSError):
                    partial.unlink()
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                # The volume is smaller than the limit. Old blocks must still give way to new ones.
                used = sum(file.size for file in self._blocks())
                self._sweep(int(used * (1 - _SWEPT_SHARE)))
            raise
        return len(sizes)

    def _path(self, key: bytes) -> Path:
        name = key.hex()
        return self._root / name[:2] / f"{name}.kv"

    def _make_folders(self) -> None:
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        self._partials.mkdir(0o700, exist_ok=True)

    def _reserve(self, partials: Sequence[Path], sizes: Sequence[int]) -> None:
        self._make_folders()
        with open(self._root / "usage", "r+b", buffering=0, opener=_created) as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)
            self._remove_abandoned()
            count, room = usage.read(_USAGE_DIGITS), self._max_bytes - sum(sizes)
            is_known = len(count) == _USAGE_DIGITS and count.isdigit()
            used = int(count) if is_known else self._sweep(room)
            if used > room:
                used = self._sweep(max(0, room - int(self._max_bytes * _SWEPT_SHARE)))
            if used > room:
                raise OSError(errno.EAGAIN, "no room could be made within maxSize")
            os.pwrite(usage.fileno(), b"%0*d" % (_USAGE_DIGITS, used + sum(sizes)), 0)
            for partial, size in zip(partials, sizes, strict=True):
                with open(partial, "xb", opener=_private) as file:
                    file.truncate(size)

    def _remove_abandoned(self) -> None:
        for file in _files(self._partials, _PARTIAL):
            if abs(time.time() - file.used_ns / 1e9) > ABANDONED_S:
                Path(file.path).unlink(missing_ok=True)

    def _sweep(self, keep_bytes: int) -> int:
        """Removes the least recently used blocks, and returns the bytes that are left."""
        # Partial files first: one that is renamed meanwhile may count twice, but is never missed.
        used = sum(file.size for file in _files(self._partials, _PARTIAL))

        def counted() -> Iterator[_File]:
            nonlocal used
            for file in self._blocks():
                used += file.size
                yield file

        for file in heapq.nsmallest(_MOST_SWEPT_FILES, counted()):
            if used <= keep_bytes:
                break
            Path(file.path).unlink(missing_ok=True)
            used -= file.size
        return used

    def _blocks(self) -> Iterator[_File]:
        for fan in self._root.iterdir():
            if _FAN.fullmatch(fan.name) and fan.is_dir() and not fan.is_symlink():
                yield from _files(fan, _BLOCK)


def _files(folder: Path, name: re.Pattern[str]) -> Iterator[_File]:
    """Lists only what has our kind of name, so nothing else is ever counted or removed."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if name.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    yield _File(status.st_mtime_ns, status.st_size, entry.path)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _created(path: str, flags: int) -> int:
    return _private(path, flags | os.O_CREAT)
