"""How a worker names its cached blocks to a router, and how many of them it names."""

# A larger cache names only every n-th key, so that about this many cover all of it.
SAMPLED_KEYS = 4096
# A router remembers no more for one worker. Only prompts made for the purpose get there.
MAX_KEYS = 2 * SAMPLED_KEYS


def cache_key(block_hash: bytes) -> int:
    """Shorter than the hash: two equal keys can only send a request to the wrong worker."""
    return int.from_bytes(block_hash[:8])
