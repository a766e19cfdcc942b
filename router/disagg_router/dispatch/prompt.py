"""A prompt as placement sees it: the keys under which workers would have its blocks cached."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from disagg_api.blocks import block_hashes, cache_key, salt_hash

# A longer prompt is hashed over several turns of the loop, so that streams go on meanwhile.
TOKENS_PER_TURN = 4096


class Scheme(NamedTuple):
    block_tokens: int
    looks_ahead: bool


class Prompt:
    """A prompt's keys under each scheme, as far as they have been worked out."""

    def __init__(self, tokens: Sequence[int], salt: bytes) -> None:
        self.keys: dict[Scheme, list[int]] = {}
        self._tokens = tokens
        self._salt = salt
        self._last_hashes: dict[Scheme, bytes] = {}

    def hash_more(self, schemes: Iterable[Scheme]) -> bool:
        """Does one turn's work, and tells whether all the keys are there."""
        return all(map(self._hash_more, schemes))

    def _hash_more(self, scheme: Scheme) -> bool:
        size, looks_ahead = scheme
        keys = self.keys.setdefault(scheme, [])
        start = len(keys) * size
        end = start + max(TOKENS_PER_TURN, size) + looks_ahead
        parent = self._last_hashes.get(scheme) or salt_hash(self._salt)
        if hashes := [
            *block_hashes(parent, self._tokens[start:end], size, looks_ahead=looks_ahead)
        ]:
            self._last_hashes[scheme] = hashes[-1]
            keys += map(cache_key, hashes)
        return end >= len(self._tokens)
