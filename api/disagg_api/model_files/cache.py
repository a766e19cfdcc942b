"""One model's downloads, in the layout of the hub's cache, whichever source they came from.

    snapshots/COMMIT/NAME    a link to a blob
    blobs/DIGEST             a file, named for its content when it was downloaded
    blobs/LOCK.*.incomplete  a file on its way, whose writer holds that lock
    refs/REVISION            the commit to use when the origin cannot be asked
    listings/COMMIT.json     the commit's files, so that the origin is asked only once

Nothing is written while the cache has what is wanted, so it may be read-only.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from disagg_api.errors import ConfigError
from disagg_api.kubernetes import DISK_LIMIT_VARIABLE
from disagg_api.model_files.folder import CONFIG, weight_files
from disagg_api.model_files.lock import try_lock
from disagg_api.model_files.source import COMMIT, File, Listing, OnBytes, is_config_file
from disagg_api.sizes import format_bytes

# The hub names a large file by its SHA-256, and a small one by git's SHA-1.
DIGEST = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")
SPACE_FIX = (
    "on a cluster, raise model.volume.size or name a larger claim in model.cache; "
    "elsewhere, free some space or move the cache with HF_HOME"
)


class CorruptFileError(Exception):
    """What arrived is not what was promised."""


def commit_of(folder: Path) -> str:
    """Returns a snapshot's commit, or "" for any other folder."""
    is_snapshot = folder.parent.name == "snapshots" and COMMIT.fullmatch(folder.name)
    return folder.name if is_snapshot else ""


class ModelCache:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._blobs = root / "blobs"
        # Where the hub's client has its own, one for each blob.
        self._locks = root.parent / ".locks" / root.name

    def snapshot(self, commit: str) -> Path:
        return self.root / "snapshots" / commit

    def lock_for(self, name: str) -> Path:
        """There are two, so that a router never waits for weights."""
        return self._locks / ("configs.lock" if is_config_file(name) else "weights.lock")

    def complete_snapshot(self, commit: str, *, weights: bool) -> Path | None:
        """The config comes last, so a snapshot that has it has the whole tokenizer too."""
        folder = self.snapshot(commit)
        with suppress(OSError):
            if commit and (folder / CONFIG).is_file():
                return (
                    None if weights and not all(map(Path.is_file, weight_files(folder))) else folder
                )
        return None

    def ref(self, revision: str | None) -> str:
        """Returns the commit that a revision last stood for, or ""."""
        commit = revision or "main"
        if not COMMIT.fullmatch(commit):
            with suppress(OSError, ValueError):
                commit = (self.root / "refs" / commit).read_text()
        return commit if COMMIT.fullmatch(commit) else ""

    def save_ref(self, revision: str | None, commit: str) -> None:
        if self.ref(revision) != commit:
            _replace(self.root / "refs" / (revision or "main"), commit)

    def listing(self, commit: str) -> Listing | None:
        try:
            files = json.loads((self.root / "listings" / f"{commit}.json").read_bytes())
            return Listing.of(commit, {name: File(*file) for name, file in files.items()})
        except (OSError, ValueError):
            return None

    def save_listing(self, listing: Listing) -> None:
        if self.listing(listing.commit) is None:
            _replace(self.root / "listings" / f"{listing.commit}.json", json.dumps(listing.files))

    def digest(self, commit: str, name: str) -> str:
        """Returns what a file hashed to at its origin, or "" if that is not known."""
        with suppress(OSError):
            if DIGEST.fullmatch(blob := (self.snapshot(commit) / name).readlink().name):
                return blob
        return ""

    def missing(self, commit: str, names: Iterable[str]) -> list[str]:
        return [name for name in names if not (self.snapshot(commit) / name).is_file()]

    def held_blobs(self, listing: Listing, names: Sequence[str]) -> dict[str, str]:
        """Finds the digests of those files that the cache has from another commit."""
        others = [self.listing(path.stem) for path in self.root.glob("listings/*.json")]
        held = {}
        for name in names:
            file = listing.files[name]
            same = (o.commit for o in others if o and file.etag and o.files.get(name) == file)
            for digest in (file.etag, *(self.digest(commit, name) for commit in same)):
                if DIGEST.fullmatch(digest) and (self._blobs / digest).is_file():
                    held[name] = digest
        return held

    def require_space(self, size_bytes: int) -> None:
        self._blobs.mkdir(parents=True, exist_ok=True)
        free_bytes = shutil.disk_usage(self._blobs).free
        if limit_bytes := _disk_limit_bytes():
            free_bytes = max(0, min(free_bytes, limit_bytes - _held_bytes()))
        if free_bytes < size_bytes:
            raise ConfigError(
                f"model.name: the download needs {format_bytes(size_bytes)}, and {self.root} has "
                f"{format_bytes(free_bytes)} free; {SPACE_FIX}"
            )

    def add(
        self,
        commit: str,
        name: str,
        chunks: Iterable[bytes | memoryview],
        size_bytes: int,
        on_bytes: OnBytes,
        digest: str = "",
    ) -> None:
        """Writes a file, under its lock. Raises CorruptFileError, and then keeps nothing."""
        git_header = b"blob %d\0" % size_bytes
        hasher = hashlib.sha1(git_header) if len(digest) == 40 else hashlib.sha256()
        partial = self._blobs / f"{self.lock_for(name).stem}.{secrets.token_hex(4)}.incomplete"
        try:
            with partial.open("wb") as file:
                on_bytes(0, size_bytes)
                for chunk in chunks:
                    hasher.update(chunk)
                    file.write(chunk)
                    on_bytes(file.tell(), size_bytes)
                if file.tell() != size_bytes or digest not in ("", hasher.hexdigest()):
                    raise CorruptFileError(f"{name} arrived with another size or digest")
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._blobs / hasher.hexdigest())
        finally:
            partial.unlink(missing_ok=True)
        self.link(commit, name, hasher.hexdigest())

    def link(self, commit: str, name: str, digest: str) -> None:
        path, blob = self.snapshot(commit) / name, self._blobs / digest
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # A link whose blob was deleted.
        try:
            path.symlink_to(os.path.relpath(blob, path.parent))
        except FileExistsError:
            pass
        except OSError:  # SMB shares have no links.
            blob.replace(path)

    def remove_orphans(self, own_lock: Path | None = None) -> None:
        """Removes the partial files whose writers are dead, as their free locks show."""
        with suppress(OSError):
            for partial in self._blobs.glob("*.incomplete"):
                lock = self._locks / f"{partial.name.partition('.')[0]}.lock"
                with suppress(OSError), try_lock(lock) as held:
                    if held or (held is False and lock == own_lock):
                        partial.unlink()


def hub_caches() -> Path:
    return Path(constants.HF_HUB_CACHE)


def store_caches() -> Path:
    return Path(constants.HF_ASSETS_CACHE, "disagg")


def _disk_limit_bytes() -> int:
    limit = os.environ.get(DISK_LIMIT_VARIABLE) or "0"
    if not re.fullmatch(r"[0-9]{1,20}", limit):
        raise ConfigError(f"{DISK_LIMIT_VARIABLE}: write a number of bytes, or 0 for no limit")
    return int(limit)


def _held_bytes() -> int:
    """What all downloads take, since a model and its drafter share the pod's limit."""
    total = 0
    for blob in (*hub_caches().glob("*/blobs/*"), *store_caches().glob("*/blobs/*")):
        with suppress(FileNotFoundError):  # Another process's partial file has been renamed.
            total += blob.stat().st_size
    return total


def _replace(path: Path, text: str) -> None:
    """Writes a hint, which a read-only cache can do without."""
    new = path.with_name(f".{secrets.token_hex(4)}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        new.write_text(text)
        new.replace(path)
