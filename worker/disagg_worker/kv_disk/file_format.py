"""A block's file: a header, and then the block's bytes as they lie in one rank's pool."""

import struct

import xxhash

# Part of every key too, so that two versions can share a folder.
VERSION = 1
KEY_BYTES = 16
_MAGIC = b"DISAGGKV"
# The magic, the version, the block's size, the key, and the block's XXH3-128.
_HEADER = struct.Struct(f"<8sQQ{KEY_BYTES}s16s")
HEADER_BYTES = _HEADER.size


def header_of(key: bytes, block: memoryview) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, len(block), key, xxhash.xxh3_128_digest(block))


def is_good(key: bytes, header: bytes, block: memoryview, size: int) -> bool:
    """Only one header is right for a key and a block, so none is ever parsed."""
    return len(block) == size and header == header_of(key, block)
