"""A model of a few lines, whose every token depends on every KV cell before it.

`answer` is the oracle: the same arithmetic with no pool, no blocks and no steps.
"""

from zlib import crc32

from disagg_worker.core.layout import KvLayout

VOCAB_SIZE = 1000
# Only prompts hold this token. It kills the worker that computes it.
POISON = VOCAB_SIZE - 1
CELL_BYTES = 4


def layout(block_tokens):
    """Two planes, keys and values, with one cell for each token."""
    return KvLayout(1, 1, 1, CELL_BYTES, block_tokens)


def _cells(weights, token, keys, values):
    """A token's key and value, given a checksum of each plane so far."""
    mixed = hash((weights, token, keys, values)).to_bytes(8, "little", signed=True)
    return mixed[:CELL_BYTES], mixed[CELL_BYTES:]


def _sample(keys, values, sampling, banned):
    draw = (sampling.seed, sampling.choice) if sampling.temperature else ()
    token = hash((keys, values, *draw)) % POISON
    while token in banned:
        token = (token + 1) % POISON
    return token


def answer(weights, prompt, sampling, max_tokens, min_tokens=0, stop_tokens=()):
    keys = values = 0
    tokens, unread = [], prompt
    while len(tokens) < max_tokens and not (tokens and tokens[-1] in stop_tokens):
        for token in unread:
            key, value = _cells(weights, token, keys, values)
            keys, values = crc32(key, keys), crc32(value, values)
        unread = [_sample(keys, values, sampling, stop_tokens if len(tokens) < min_tokens else ())]
        tokens += unread
    return tokens


class Model:
    def __init__(self, weights, block_tokens, block_count):
        self.layout = layout(block_tokens)
        self.pool = memoryview(bytearray(block_count * self.layout.block_bytes))
        self._weights = weights
        self._block_tokens = block_tokens
        self._plane_bytes = block_tokens * CELL_BYTES

    def scribble(self, chunk):
        """What a step has left in the pool before it is over."""
        for position in range(chunk.start, chunk.end):
            self._store(chunk.blocks, position, b"half", b"done")

    def compute(self, chunk):
        keys, values = self._read(chunk.blocks, chunk.start)
        for position, token in enumerate(chunk.tokens, chunk.start):
            key, value = _cells(self._weights, token, keys, values)
            self._store(chunk.blocks, position, key, value)
            keys, values = crc32(key, keys), crc32(value, values)
        if chunk.sampling is None:
            return None
        return _sample(keys, values, chunk.sampling, chunk.banned_tokens)

    def _read(self, blocks, tokens):
        keys = values = 0
        pool, plane, left = self.pool, self._plane_bytes, tokens * CELL_BYTES
        for block in blocks:
            if left <= 0:
                break
            at, size = block * 2 * plane, min(left, plane)
            keys = crc32(pool[at : at + size], keys)
            values = crc32(pool[at + plane : at + plane + size], values)
            left -= plane
        return keys, values

    def _store(self, blocks, position, key, value):
        index, slot = divmod(position, self._block_tokens)
        at = blocks[index] * 2 * self._plane_bytes + slot * CELL_BYTES
        self.pool[at : at + CELL_BYTES] = key
        at += self._plane_bytes
        self.pool[at : at + CELL_BYTES] = value
