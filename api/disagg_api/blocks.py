"""Block hashes for prefix caching, and the short keys by which workers report them to routers."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence

HASH_BYTES = 16
# A larger cache reports only every n-th key, so that about this many cover all of it.
SAMPLED_KEYS = 4096
# The most keys that a router keeps for one worker. Only adversarial prompts reach it.
MAX_KEYS = 2 * SAMPLED_KEYS


def salt_hash(salt: bytes) -> bytes:
    """Returns the parent hash of a request's first block. It cannot collide with a block's."""
    return hashlib.blake2b(salt, digest_size=HASH_BYTES, person=b"salt").digest()


def adapter_salt(salt: bytes, name: str, version: str) -> bytes:
    """Returns a salt for one version of one adapter. No client's own salt can equal it."""
    whole = repr((salt, name, version)).encode()
    return hashlib.blake2b(whole, digest_size=2 * HASH_BYTES, person=b"adapter").digest()


def block_hash(parent: bytes, tokens: "array[int]") -> bytes:
    """Hashes a full block, chained to its prefix. The hash is cryptographic, since clients choose
    the tokens and could otherwise forge another's prefix."""
    return hashlib.blake2b(parent + tokens.tobytes(), digest_size=HASH_BYTES).digest()


def block_hashes(
    parent: bytes, tokens: Sequence[int], block_tokens: int, *, looks_ahead: bool
) -> Iterator[bytes]:
    """Yields the hash of each full block after `parent`. With `looks_ahead`, for MTP or EAGLE KV, a
    block's hash also covers the token after it."""
    span, packed = block_tokens + looks_ahead, array("I", tokens)
    for start in range(0, len(tokens) - span + 1, block_tokens):
        parent = block_hash(parent, packed[start : start + span])
        yield parent


def cache_key(block_hash: bytes) -> int:
    """Truncates a block hash. A collision can only send a request to the wrong worker."""
    return int.from_bytes(block_hash[:8])
