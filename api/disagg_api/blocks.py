"""The names of full KV blocks. Workers find cached prefixes by them, and routers find workers."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence

HASH_BYTES = 16
# A larger cache names only every n-th key, so that about this many cover all of it.
SAMPLED_KEYS = 4096
# A router remembers no more for one worker. Only prompts made for the purpose get there.
MAX_KEYS = 2 * SAMPLED_KEYS


def salt_hash(salt: bytes) -> bytes:
    """The parent of a request's first block. No salt can pass for a block."""
    return hashlib.blake2b(salt, digest_size=HASH_BYTES, person=b"salt").digest()


def block_hash(parent: bytes, tokens: "array[int]") -> bytes:
    """Names a full block by every token up to its end. Clients choose the tokens, so it takes a
    cryptographic hash to keep one from forging another's prefix."""
    return hashlib.blake2b(parent + tokens.tobytes(), digest_size=HASH_BYTES).digest()


def block_hashes(
    parent: bytes, tokens: Sequence[int], block_tokens: int, *, looks_ahead: bool
) -> Iterator[bytes]:
    """Of each full block of the tokens that follow `parent`. Where KV `looks_ahead`, as a draft
    head's does, a block also depends on the token after it."""
    span, packed = block_tokens + looks_ahead, array("I", tokens)
    for start in range(0, len(tokens) - span + 1, block_tokens):
        parent = block_hash(parent, packed[start : start + span])
        yield parent


def cache_key(block_hash: bytes) -> int:
    """Shorter than the hash: two equal keys can only send a request to the wrong worker."""
    return int.from_bytes(block_hash[:8])
