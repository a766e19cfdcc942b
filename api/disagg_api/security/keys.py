"""API keys, of which only digests are kept, and what the owner has granted each."""

import hashlib
import hmac
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from disagg_api.errors import ConfigError
from disagg_api.security.files import Renewed, read_secret
from disagg_api.spec.security import ApiKeys

MAX_KEYS = 1000
MAX_KEY_CHARS = 1024

_KEY = re.compile(rf"[!-~]{{1,{MAX_KEY_CHARS}}}")
_COUNT = r"=([1-9][0-9]{0,11})"
# By the field of `Key` that each sets.
_OPTIONS = {
    "group": (re.compile(r"group=([-.\w]{1,64})"), str),
    "is_operator": (re.compile(r"(operator)"), bool),
    "priority_ceiling": (re.compile(r"priority=(-?[0-9]{1,9})"), int),
    "requests_per_minute": (re.compile("requestsPerMinute" + _COUNT), int),
    "tokens_per_minute": (re.compile("tokensPerMinute" + _COUNT), int),
}


@dataclass(frozen=True, slots=True)
class Key:
    digest: bytes = field(repr=False)
    group: str = ""
    is_operator: bool = False
    # The most urgent `priority` that counts against other clients. Lower is sooner.
    priority_ceiling: int = 0
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None

    @property
    def tenant(self) -> bytes:
        """The tenant id. Keys with the same one share a prefix cache, figures and a fair share."""
        name = b"group " + self.group.encode() if self.group else b"key " + self.digest
        return hashlib.sha256(name).digest()[:16]


@dataclass(frozen=True)
class Keyring:
    keys: frozenset[Key]

    def find(self, key: str) -> Key | None:
        """Looks a key up in constant time, which leaks nothing of any key, even its length."""
        offered = _digest(key)
        matches = [each for each in self.keys if hmac.compare_digest(offered, each.digest)]
        return matches[0] if matches else None


def api_keys(source: ApiKeys | None) -> Renewed[Keyring] | None:
    return None if source is None else Renewed("apiKeys", source, _load)


def _load(path: Path) -> Keyring:
    files = [path]
    if path.is_dir():
        # A mounted Secret has hidden entries of its own. An editor's backup may have revoked keys.
        files = sorted(f for f in path.iterdir() if f.name[0] != "." and f.name[-1] != "~")
    keys: dict[bytes, Key] = {}
    for file in files:
        for number, line in enumerate(map(str.strip, read_secret(file).split("\n")), 1):
            if not line or line.startswith("#"):
                continue
            key = _parse(line, place := f"{str(file)!r}, line {number}")
            if keys.setdefault(key.digest, key) != key:
                raise ConfigError(f"{place}: this key is listed before, with other options")
            if len(keys) > MAX_KEYS:
                message = f"{str(path)!r} has over {MAX_KEYS} keys; use a gateway for so many"
                raise ConfigError(message)
    if not keys:
        raise ConfigError(f"{str(path)!r} has no key; write one on each line")
    return Keyring(frozenset(keys.values()))


def _parse(line: str, place: str) -> Key:
    """Parses a key's line. Errors quote none of it, since any word may be a key."""
    key, *words = line.split()
    options: dict[str, Any] = {
        name: convert(match[1])
        for name, (pattern, convert) in _OPTIONS.items()
        for match in filter(None, map(pattern.fullmatch, words))
    }
    if not _KEY.fullmatch(key) or len(options) < len(words):
        raise ConfigError(
            f"{place}: a key is up to {MAX_KEY_CHARS} ASCII characters with no space. After it, "
            "the line may have each of these once: group=NAME, operator, priority=N, "
            "requestsPerMinute=N, tokensPerMinute=N"
        )
    return Key(_digest(key), **options)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()
