"""Finds a LoRA adapter's two files, and names their version.

A version is a hub's commit, the digest of a bucket's listing, or that of a folder's files. A router
finds it and sends it with each request, and a worker loads that version or none.
"""

import functools
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from disagg_api.errors import ConfigError, DownloadError
from disagg_api.model_files.download import COMMAND_PATIENCE_S, Download
from disagg_api.model_files.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_folder, local_folder
from disagg_api.model_files.hub import Hub
from disagg_api.model_files.object_store import ObjectStore
from disagg_api.model_files.source import COMMIT

_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
_FIX = "name what PEFT's save_pretrained wrote, with safetensors weights"
_CHANGED = "its files are not those that the router found; they may have changed"
_REMEMBERED_FOLDERS = 1024


class _IncompleteError(Exception):
    """The source answered, and lacks a file. For a ConfigError, `Download` would fall back on its
    cached copy and stop asking for a while, and so miss the upload that follows a delete."""


def find_version(path: str, revision: str | None) -> str:
    """Downloads no weights. Raises ConfigError or DownloadError."""
    with _explained():
        if is_folder(path):
            return _digest(_local(path, revision))
        return _download(path, revision, weights=False).name


def can_change(path: str) -> bool:
    """Whether a version may cease to be there. The hub keeps its commits."""
    return is_folder(path) or "://" in path


def fetch_version(path: str, version: str) -> Path:
    """The folder with that version's files. Raises ConfigError or DownloadError."""
    with _explained():
        if is_folder(path):
            found = _digest(folder := _local(path, None))
        elif COMMIT.fullmatch(version):
            found = (folder := _download(path, None, weights=True, commit=version)).name
        else:
            found = ""
    if found != version:
        raise DownloadError(_CHANGED)
    return folder


def find_files(path: str, revision: str | None, *, fetch: bool) -> Path | None:
    """The folder with both files, if this machine has it. Only `fetch` uses the network."""
    with _explained():
        if is_folder(path):
            is_here = os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111
            return _local(path, revision) if is_here else None
        if fetch:
            return _download(path, revision, weights=True)
        bucket = ObjectStore(path, revision) if "://" in path else None
        # A name that is no hub id may be a folder on another machine.
        with suppress(ConfigError):
            cache = (bucket or Hub(path, revision)).cache
            if (commit := cache.ref(revision)) and not cache.missing(commit, _FILES):
                return cache.snapshot(commit)
        return None


def _local(path: str, revision: str | None) -> Path:
    folder = local_folder(path, revision, ADAPTER_CONFIG)
    assert folder is not None
    for name in _FILES:
        if not (folder / name).is_file():
            raise ConfigError(f"{folder} has no {name}; {_FIX}")
    return folder


def _digest(folder: Path) -> str:
    stats = ((folder / name).stat() for name in _FILES)
    return _hashed(folder, tuple((s.st_ino, s.st_size, s.st_ctime_ns) for s in stats))


@functools.lru_cache(_REMEMBERED_FOLDERS)
def _hashed(folder: Path, _stats: object) -> str:
    digest = hashlib.sha256()
    for name in _FILES:
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _download(path: str, revision: str | None, *, weights: bool, commit: str = "") -> Path:
    origin = ObjectStore(path, revision) if "://" in path else Hub(path, revision)
    return _AdapterDownload(
        path,
        revision,
        origin.cache,
        origin,
        None,
        weights=weights,
        commit=commit,
        progress=lambda line: None,
        patience_s=COMMAND_PATIENCE_S,
    ).run()


class _AdapterDownload(Download):
    @property
    def _wanted(self) -> tuple[str, ...]:
        return _FILES if self._weights else (ADAPTER_CONFIG,)

    def _cached(self) -> Path | None:
        commit = self._commit or self._cache.ref(self._revision)
        is_whole = commit and not self._cache.missing(commit, self._wanted)
        return self._cache.snapshot(commit) if is_whole else None

    def _download(self) -> Path:
        listing = self._listing()
        if self._commit and listing.commit != self._commit:
            raise DownloadError(_CHANGED)
        for name in _FILES:
            if name not in listing.files:
                raise _IncompleteError(f"{self._name!r} has no {name}; {_FIX}")
        self._cache.save_listing(listing)
        self._get(listing, self._wanted)
        if not self._commit:
            self._cache.save_ref(self._revision, listing.commit)
        return self._cache.snapshot(listing.commit)


@contextmanager
def _explained() -> Iterator[None]:
    """Errors of the code that finds models would name the model's fields."""
    try:
        yield
    except (ConfigError, DownloadError) as error:
        message = str(error).removeprefix("model.name: ").removeprefix("model.")
        raise type(error)(message) from error
    except _IncompleteError as error:
        raise ConfigError(str(error)) from None
    except OSError as error:
        raise DownloadError(f"cannot get its files: {error}") from error
