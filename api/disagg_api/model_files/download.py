"""Fills a model's cache from its sources, one process at a time, and waits out their failures."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from disagg_api.errors import ConfigError, DownloadError
from disagg_api.model_files.cache import ModelCache
from disagg_api.model_files.folder import CONFIG, WEIGHTS, WEIGHTS_INDEX, weight_files
from disagg_api.model_files.lock import download_lock
from disagg_api.model_files.source import (
    COMMIT,
    Listing,
    OnBytes,
    Progress,
    Source,
    UnavailableError,
    is_config_file,
)
from disagg_api.sizes import format_bytes

logger = logging.getLogger(__name__)

# How long one listing or file is retried: with a person waiting, and in a worker or a router.
COMMAND_PATIENCE_S = 15.0
SERVER_PATIENCE_S = 10 * 60.0
FIRST_RETRY_S = 1.0
MAX_BACKOFF_S = 30.0
# The hub counts its rate limits over five minutes.
MAX_RETRY_AFTER_S = 300.0
# After its origin has failed, a cached copy is used for this long without asking again.
REST_S = 60.0
PROGRESS_INTERVAL_S = 1.0

T = TypeVar("T")

_rests_until: dict[Path, float] = {}


class Download:
    def __init__(
        self,
        name: str,
        revision: str | None,
        cache: ModelCache,
        origin: Source,
        peers: Source | None,
        *,
        weights: bool,
        commit: str,
        progress: Progress,
        patience_s: float,
    ) -> None:
        self._name, self._revision, self._weights = name, revision, weights
        self._cache, self._origin, self._peers = cache, origin, peers
        # Empty if the origin is to say what the revision stands for.
        self._commit = revision if revision and COMMIT.fullmatch(revision) else commit
        self._progress, self._patience_s = progress, patience_s
        # Tells the processes that wait for this one, while it holds a lock.
        self._note: Progress = lambda line: None

    def run(self) -> Path:
        """Raises ConfigError, DownloadError, or the cache's OSError."""
        self._cache.remove_orphans()
        cached = self._cached()
        if cached and time.monotonic() < _rests_until.get(cached, 0):
            return cached
        try:
            return self._download()
        except (ConfigError, DownloadError, OSError) as error:
            if not (cached := self._cached()):
                raise
            logger.warning("Using the cached copy of %r (%s)", self._name, error.__cause__ or error)
            _rests_until[cached] = time.monotonic() + REST_S
            return cached

    def _cached(self) -> Path | None:
        commit = self._commit or self._cache.ref(self._revision)
        return self._cache.complete_snapshot(commit, weights=self._weights)

    def _download(self) -> Path:
        cache, listing = self._cache, self._listing()
        folder, files = cache.snapshot(listing.commit), listing.files
        if CONFIG not in files:
            raise ConfigError(
                f"model.name: {self._name!r} has no {CONFIG}; name a transformers model"
            )
        if self._weights and WEIGHTS not in files and WEIGHTS_INDEX not in files:
            raise ConfigError(
                f"model.name: {self._name!r} has no {WEIGHTS} or {WEIGHTS_INDEX}; name a model or "
                "a revision with safetensors weights, since no other format is read"
            )
        cache.save_listing(listing)
        self._get(listing, sorted(filter(is_config_file, files), key=lambda name: name == CONFIG))
        if self._weights:
            self._get(listing, [WEIGHTS if WEIGHTS in files else WEIGHTS_INDEX])
            shards = [path.name for path in weight_files(folder)]
            if lacking := sorted(set(shards) - set(files)):
                raise ConfigError(
                    f"model.name: {self._name!r} lacks {lacking[0]}; try another revision"
                )
            self._get(listing, shards)
        # A whole copy stays the fallback until there is another.
        if self._weights or not cache.complete_snapshot(cache.ref(self._revision), weights=True):
            cache.save_ref(self._revision, listing.commit)
        return folder

    def _listing(self) -> Listing:
        if self._commit and (listing := self._cache.listing(self._commit)):
            return listing
        # Only the origin knows where a branch is now.
        sources = [self._peers, self._origin] if self._commit else [self._origin, self._peers]
        return self._from_any(sources, lambda source: source.listing(self._commit))

    def _get(self, listing: Listing, names: Sequence[str]) -> None:
        cache = self._cache
        if not cache.missing(listing.commit, names):
            return
        lock = cache.lock_for(names[0])
        with download_lock(lock, self._progress) as note:
            cache.remove_orphans(lock)
            missing = cache.missing(listing.commit, names)
            held = cache.held_blobs(listing, missing)
            left_bytes = sum(listing.files[n].size_bytes for n in missing if n not in held)
            self._note = note
            for name in missing:
                if name in held:
                    cache.link(listing.commit, name, held[name])
                else:
                    # For each file, since other pods may be filling the same disk.
                    cache.require_space(left_bytes)
                    note(f"asking for {name}")
                    self._from_any([self._peers, self._origin], partial(self._take, listing, name))
                    left_bytes -= listing.files[name].size_bytes
            self._note = lambda line: None

    def _take(self, listing: Listing, name: str, source: Source) -> None:
        verb = "downloading" if source is self._origin else "copying a peer's"
        # Other files arrive too quickly for a line of their own.
        tell = self._tell if name.endswith(".safetensors") else self._note
        source.download(listing, name, _as_lines(f"{verb} {name}", tell))

    def _from_any(self, sources: Sequence[Source | None], ask: Callable[[Source], T]) -> T:
        """Asks each source in turn, and then all again, with backoff and jitter."""
        deadline, attempt = None, 0
        while True:
            attempt += 1
            failures: list[UnavailableError] = []
            refusal: Exception | None = None
            for source in filter(None, sources):
                try:
                    return ask(source)
                except UnavailableError as error:
                    failures.append(error)
                except (ConfigError, DownloadError) as error:
                    refusal = error
            busy = any(failure.busy for failure in failures)
            if refusal and not busy:
                raise refusal
            cause = "; ".join(filter(None, map(str, failures)))
            if deadline is None or busy:
                deadline = time.monotonic() + self._patience_s
            if (time.monotonic() >= deadline and not busy) or self._cached():
                raise DownloadError(
                    f"model.name: cannot download {self._name!r} ({cause}), and it is not in "
                    f"{self._cache.root}; check the network, or name a folder that has the model"
                ) from UnavailableError(cause)
            pause_s = _pause_s(attempt, max(failure.retry_after_s for failure in failures))
            logger.warning(
                "Cannot download %r (%s); retrying in %.0f s", self._name, cause, pause_s
            )
            self._tell(f"waiting to download: attempt {attempt} failed ({cause})")
            time.sleep(pause_s)

    def _tell(self, line: str) -> None:
        self._note(line)
        self._progress(line)


def _pause_s(attempt: int, retry_after_s: float) -> float:
    """The jitter comes on top of Retry-After, or all pods would come back in the same second."""
    backoff_s = min(FIRST_RETRY_S * 2 ** min(attempt - 1, 16), MAX_BACKOFF_S)
    asked_s = min(max(retry_after_s, 0), MAX_RETRY_AFTER_S)
    return asked_s + random.uniform(0.5, 1) * max(backoff_s, asked_s / 10)


def _as_lines(subject: str, tell: Progress) -> OnBytes:
    due_at, told_bytes = 0.0, -1

    def on_bytes(done_bytes: int, size_bytes: int) -> None:
        nonlocal due_at, told_bytes
        if done_bytes != told_bytes and (done_bytes == size_bytes or time.monotonic() >= due_at):
            due_at, told_bytes = time.monotonic() + PROGRESS_INTERVAL_S, done_bytes
            tell(f"{subject}: {format_bytes(done_bytes)} of {format_bytes(size_bytes)}")

    return on_bytes
