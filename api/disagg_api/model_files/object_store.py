"""A folder in S3, Google Cloud Storage or Azure Blob Storage as a source.

A bucket has no commits, so a digest of its files' names, sizes and ETags stands for one. Every read
is conditional on the ETag, so a snapshot never mixes files from before and after a change.
"""

import hashlib
import json
import os
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING

from disagg_api.errors import ConfigError, DownloadError
from disagg_api.model_files.cache import CorruptFileError, ModelCache, store_caches
from disagg_api.model_files.folder import ADAPTER_CONFIG, WEIGHTS_INDEX
from disagg_api.model_files.source import (
    TEMPLATES,
    File,
    Listing,
    OnBytes,
    UnavailableError,
    is_config_file,
)

if TYPE_CHECKING:
    from obstore.store import ObjectStore as Client

# One connection to a store is slow, so a file comes as several ranges at a time.
RANGE_BYTES = 8 << 20
RANGES_AT_ONCE = 8
SILENCE_S = 10

_URL = re.compile(r"(s3|gs|az|abfss)://[^/?#]+(/[^?#]*)?")
_STATUS = re.compile(r"status code: ([0-9]{3})")


class ObjectStore:
    def __init__(self, url: str, revision: str | None) -> None:
        if not _URL.fullmatch(url):
            raise ConfigError(
                f"model.name: {url!r} is no object store's URL; write s3://BUCKET/FOLDER, or the "
                "same with gs://, az:// or abfss://. For the hub, write owner/model"
            )
        if revision is not None:
            raise ConfigError(f"model.revision: {url!r} is in a bucket, which has none; remove it")
        self._url = url.rstrip("/")
        words = re.sub(r"[^\w.]+", "-", self._url, flags=re.ASCII)[:100]
        folder = f"{words}-{hashlib.sha256(self._url.encode()).hexdigest()[:12]}"
        self.cache = ModelCache(store_caches() / folder)

    def listing(self, commit: str) -> Listing:
        """Lists what is there now, since no earlier commit can be had."""
        with self._explained():
            top = self._client.list_with_delimiter()
            objects = list(top["objects"])
            if TEMPLATES in top["common_prefixes"]:
                objects += self._client.list_with_delimiter(TEMPLATES)["objects"]
            files = {
                name: File(each["size"], each["e_tag"] or "")
                for each in objects
                if is_config_file(name := each["path"])
                or name.endswith((".safetensors", WEIGHTS_INDEX, ADAPTER_CONFIG))
            }
            digest = hashlib.sha256(json.dumps(files, sort_keys=True).encode())
            return Listing.of(digest.hexdigest()[:40], files)

    def download(self, listing: Listing, name: str, on_bytes: OnBytes) -> None:
        file = listing.files[name]
        try:
            self.cache.add(
                listing.commit, name, self._ranges(name, file), file.size_bytes, on_bytes
            )
        except CorruptFileError as error:
            raise UnavailableError(f"{self._url}: {error}") from None

    def _ranges(self, name: str, file: File) -> Iterator[memoryview]:
        def read(start: int) -> memoryview:
            part = (start, min(start + RANGE_BYTES, file.size_bytes))
            with self._explained(name):
                reply = self._client.get(name, options={"range": part, "if_match": file.etag})
                # Not every server heeds If-Match.
                if (reply.meta["e_tag"] or "").strip('"') != file.etag.strip('"'):
                    raise FileNotFoundError
                return memoryview(reply.bytes())

        with ThreadPoolExecutor(RANGES_AT_ONCE, "download") as threads:
            reads: deque[Future[memoryview]] = deque()
            for start in range(0, file.size_bytes, RANGE_BYTES):
                if len(reads) == RANGES_AT_ONCE:
                    yield reads.popleft().result()
                reads.append(threads.submit(read, start))
            while reads:
                yield reads.popleft().result()

    @cached_property
    def _client(self) -> "Client":
        from obstore.store import from_url  # Late, since few deployments need its memory.

        # Any client option displaces all that the library would take from variables.
        allow_http = os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("1", "true")
        try:
            return from_url(
                self._url,
                client_options={
                    "read_timeout": f"{SILENCE_S}s",
                    "timeout": "5m",
                    "allow_http": allow_http,
                },
                # These save a file from starting over. Longer failures are the caller's to retry.
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=SILENCE_S)},
            )
        except Exception as error:
            raise ConfigError(
                f"model.name: cannot open {self._url!r} ({_first_line(error)}); check the URL and "
                "the store's variables"
            ) from error

    @contextmanager
    def _explained(self, name: str = "") -> Iterator[None]:
        from obstore import exceptions

        try:
            yield
        except (exceptions.BaseError, OSError, ValueError) as error:
            cause = _first_line(error)
            if name and isinstance(error, (exceptions.PreconditionError, FileNotFoundError)):
                raise DownloadError(
                    f"model.name: {name} in {self._url!r} has changed since it was listed; put "
                    "each version of a model in a folder of its own"
                ) from error
            # A listing's errors have no type of their own.
            status = int(match[1]) if (match := _STATUS.search(cause)) else 0
            refused = 300 <= status < 500 and status not in (408, 429)
            if refused or "builder error" in cause or "redirect without LOCATION" in cause:
                raise ConfigError(
                    f"model.name: cannot read {self._url!r} ({cause}); check the bucket's name and "
                    "region, and that the credentials may list and read it. An http:// endpoint "
                    "needs AWS_ALLOW_HTTP=true"
                ) from error
            raise UnavailableError(f"{self._url}: {cause}") from error


def _first_line(error: Exception) -> str:
    """Without the query of any URL, which may hold a signature."""
    line = (str(error).strip() or type(error).__name__).splitlines()[0]
    return re.sub(r"\?\S+", "", line)[:600]
