"""Finds a model's files: in a folder, in the cache, on the hub, in an object store or on a peer."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from disagg_api.errors import ConfigError, DownloadError
from disagg_api.model_files.cache import SPACE_FIX, ModelCache
from disagg_api.model_files.download import COMMAND_PATIENCE_S, SERVER_PATIENCE_S, Download
from disagg_api.model_files.folder import (
    CONFIG,
    GPTQ_CONFIG,
    QUANTIZATION_CONFIG,
    local_folder,
    read_json,
    require_weights,
    weight_files,
)
from disagg_api.model_files.hub import Hub
from disagg_api.model_files.object_store import ObjectStore
from disagg_api.model_files.source import Progress, Source

__all__ = [
    "CONFIG",
    "GPTQ_CONFIG",
    "QUANTIZATION_CONFIG",
    "SERVER_PATIENCE_S",
    "Progress",
    "as_drafter",
    "cache_folder",
    "cached_config",
    "fetch",
    "fetch_drafter",
    "read_json",
    "weight_files",
]

_DRAFTER_FIELDS = {
    "model.name": "engine.speculation.model",
    "model.revision": "engine.speculation.revision",
}


def fetch(
    name: str,
    revision: str | None,
    *,
    weights: bool,
    progress: Progress | None = None,
    patience_s: float = COMMAND_PATIENCE_S,
    commit: str = "",
    peers: Callable[[ModelCache], Source] | None = None,
) -> Path:
    """The folder with the model's configs and tokenizer and, if `weights`, its safetensors.

    `commit` is taken in place of a branch's latest. Raises ConfigError, or DownloadError if the
    origin has been failing for `patience_s`.
    """
    try:
        if (folder := local_folder(name, revision)) is None:
            origin = _origin(name, revision)
            folder = Download(
                name,
                revision,
                origin.cache,
                origin,
                peers(origin.cache) if peers else None,
                weights=weights,
                commit=commit,
                progress=progress or (lambda line: None),
                patience_s=patience_s,
            ).run()
        if not (folder / CONFIG).is_file():
            raise ConfigError(f"model.name: {folder} has no {CONFIG}; name the model's own folder")
        if weights:
            require_weights(folder)
    except OSError as error:
        fix = "check the path and its permissions (HF_HOME moves the cache)"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = SPACE_FIX
        raise ConfigError(
            f"model.name: cannot get the files of {name!r}: {error}; {fix}"
        ) from error
    return folder


def fetch_drafter(
    name: str, revision: str | None, *, weights: bool, progress: Progress | None = None
) -> Path:
    with as_drafter():
        return fetch(name, revision, weights=weights, progress=progress)


@contextmanager
def as_drafter() -> Iterator[None]:
    """Makes the errors of `fetch` name the drafter's fields."""
    try:
        yield
    except (ConfigError, DownloadError) as error:
        field, colon, rest = str(error).partition(":")
        raise type(error)(f"{_DRAFTER_FIELDS.get(field, field)}{colon}{rest}") from error


def cache_folder(name: str) -> Path:
    """Where a model of the hub or an object store is downloaded to. Raises ConfigError."""
    return _origin(name, None).cache.root


def cached_config(name: str, revision: str | None) -> Path | None:
    """The cache's folder with the model's configs, if it has one. It uses no network."""
    origin = ObjectStore(name, revision) if "://" in name else None
    # A name that is no hub id may be a folder on another machine.
    with suppress(ConfigError):
        cache = (origin or Hub(name, revision)).cache
        return cache.complete_snapshot(cache.ref(revision), weights=False)
    return None


def _origin(name: str, revision: str | None) -> Hub | ObjectStore:
    return ObjectStore(name, revision) if "://" in name else Hub(name, revision)
