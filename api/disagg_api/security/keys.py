"""API keys, of which only digests are kept."""

import hashlib
import hmac
import re
from dataclasses import dataclass
from pathlib import Path

from disagg_api.errors import ConfigError
from disagg_api.security.files import Renewed, read_secret
from disagg_api.spec.security import ApiKeys

MAX_KEYS = 1000
MAX_KEY_CHARS = 1024

_KEY = re.compile(rf"[!-~]{{1,{MAX_KEY_CHARS}}}")


@dataclass(frozen=True)
class Keyring:
    digests: frozenset[bytes]

    def has(self, key: str) -> bool:
        """The time that this takes tells nothing of any key, its length included."""
        offered = _digest(key)
        return sum(hmac.compare_digest(offered, digest) for digest in self.digests) > 0


def api_keys(source: ApiKeys | None) -> Renewed[Keyring] | None:
    return None if source is None else Renewed("apiKeys", source, _load)


def _load(path: Path) -> Keyring:
    files = [path]
    if path.is_dir():
        # A mounted Secret has hidden entries of its own. An editor's backup may have revoked keys.
        files = sorted(f for f in path.iterdir() if f.name[0] != "." and f.name[-1] != "~")
    keys: list[str] = []
    for file in files:
        keys += _keys_in(file)
        if len(keys) > MAX_KEYS:
            raise ConfigError(f"{str(path)!r} has over {MAX_KEYS} keys; use a gateway for so many")
    if not keys:
        raise ConfigError(f"{str(path)!r} has no key; write one on each line")
    return Keyring(frozenset(map(_digest, keys)))


def _keys_in(file: Path) -> list[str]:
    keys = []
    for number, line in enumerate(map(str.strip, read_secret(file).split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if not _KEY.fullmatch(line):
            raise ConfigError(
                f"{str(file)!r}, line {number}: a key is up to {MAX_KEY_CHARS} ASCII characters "
                "with no space, on a line of its own"
            )
        keys.append(line)
    return keys


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()
