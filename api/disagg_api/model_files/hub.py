"""The Hugging Face hub as a source. Its client writes the cache itself."""

import errno
import io
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from tqdm import tqdm

from disagg_api.errors import ConfigError
from disagg_api.model_files.cache import DIGEST, ModelCache, hub_caches
from disagg_api.model_files.source import File, Listing, OnBytes, UnavailableError

HUB_TIMEOUT_S = 10

_TOKEN_FIX = "set HF_TOKEN to a token that may read it"
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


class Hub:
    def __init__(self, name: str, revision: str | None) -> None:
        try:
            validate_repo_id(name)
        except errors.HFValidationError:
            raise ConfigError(
                f"model.name: {name!r} is neither a folder nor a hub id, such as owner/model"
            ) from None
        self._name, self._revision = name, revision
        self._answers = False
        folder = f"models--{name.replace('/', '--')}"
        self.cache = ModelCache(hub_caches() / folder)

    def listing(self, commit: str) -> Listing:
        revision = commit or self._revision
        with self._explained(revision):
            info = hub.model_info(
                self._name, revision=revision, timeout=HUB_TIMEOUT_S, files_metadata=True
            )
            files = {each.rfilename: _file(each) for each in info.siblings or ()}
            return Listing.of(info.sha or "", files)

    def download(self, listing: Listing, name: str, on_bytes: OnBytes) -> None:
        bar: Any = partial(_ByteCounter, on_bytes)
        answers, self._answers = self._answers, False
        with self._explained(listing.commit):
            if not answers:
                # A download would spend minutes on a silent hub, while a peer may come free.
                url = hub.hf_hub_url(self._name, name, revision=listing.commit)
                hub.get_hf_file_metadata(url, timeout=HUB_TIMEOUT_S)
            hub.hf_hub_download(self._name, name, revision=listing.commit, tqdm_class=bar)
        self._answers = True

    @contextmanager
    def _explained(self, revision: str | None) -> Iterator[None]:
        try:
            yield
        # The client passes on the errors of its HTTP and storage libraries, which share no base.
        except Exception as raised:
            wraps = isinstance(raised, errors.LocalEntryNotFoundError)
            error = (raised.__cause__ or raised) if wraps else raised
            if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
                raise
            if refusal := self._refusal(revision, error):
                raise ConfigError(refusal) from error
            cause, wait_s = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0], 0.0
            if isinstance(error, errors.HfHubHTTPError):
                cause, wait_s = f"HTTP {error.response.status_code}", _retry_after_s(error)
            cause = f"{hub.constants.ENDPOINT}: {cause}"
            raise UnavailableError(cause, retry_after_s=wait_s) from error

    def _refusal(self, revision: str | None, error: BaseException) -> str | None:
        """Returns a message if asking again cannot help."""
        name = self._name
        if isinstance(error, errors.OfflineModeIsEnabled):
            return (
                f"model.name: cannot download {name!r} with HF_HUB_OFFLINE set, and it is not in "
                f"{hub.constants.HF_HUB_CACHE}; unset that and check the network, or name a folder "
                "that has the model"
            )
        if isinstance(error, errors.GatedRepoError):
            return f"model.name: {name!r} is gated; accept its terms on the hub, and {_TOKEN_FIX}"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"model.revision: {name!r} has no branch, tag or commit {revision!r}; check it"
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
        if status in (401, 404):
            return (
                f"model.name: {name!r} was not found, as a folder or on the hub (HTTP {status}); "
                f"check the spelling or, if it is private, {_TOKEN_FIX}"
            )
        if 400 <= status < 500 and status not in (408, 425, 429):
            return (
                f"model.name: {hub.constants.ENDPOINT} refused {name!r} (HTTP {status}); check "
                f"that no proxy blocks it, and {_TOKEN_FIX}"
            )
        return None


def _file(sibling: RepoSibling) -> File:
    digest = sibling.lfs.sha256 if sibling.lfs else sibling.blob_id or ""
    # A masked digest, as of a gated model, would make two commits' files pass for the same.
    return File(sibling.size or 0, digest if DIGEST.fullmatch(digest) else "")


def _retry_after_s(error: errors.HfHubHTTPError) -> float:
    """Reads Retry-After, as seconds or a date, or else when the hub's own rate limit resets."""
    headers = error.response.headers
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    with suppress(ValueError):
        return parsedate_to_datetime(after).timestamp() - time.time()
    spent = re.search(r"\br=0; ?t=([0-9]+)", headers.get("RateLimit", ""))
    return float(spent[1]) if spent else 0


class _ByteCounter(tqdm):  # type: ignore[type-arg]
    """Stands in for the hub client's progress bar."""

    monitor_interval = 0

    def __init__(self, on_bytes: OnBytes, **bar: Any) -> None:
        self._on_bytes = on_bytes
        total, initial = bar.get("total"), bar.get("initial", 0)
        super().__init__(
            total=total, initial=initial, file=io.StringIO(), mininterval=0, miniters=1
        )

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.total:
            self._on_bytes(int(self.n), int(self.total))
