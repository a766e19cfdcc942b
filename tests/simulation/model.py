"""A model of a few lines, whose every token depends on every KV cell before it.

`answer` is the oracle: the same arithmetic with no pool, no blocks and no steps.
"""

from typing import NamedTuple
from zlib import crc32

from disagg_worker.core.layout import KvLayout

VOCAB_SIZE = 1000
# Only prompts hold this token. It kills the worker that computes it.
POISON = VOCAB_SIZE - 1
CELL_BYTES = 4


class Weights(NamedTuple):
    version: int
    layers: int


def _attend(hidden, keys, values):
    """A token's key and value in one layer, given a checksum of each of that layer's planes."""
    mixed = hash((hidden, keys, values)).to_bytes(8, "little", signed=True)
    return mixed[:CELL_BYTES], mixed[CELL_BYTES:]


def _embed(weights, token):
    return weights.version * VOCAB_SIZE + token


def _sample(weights, hidden, sampling, banned):
    """A token's parity is the version of the weights, so that it tells whose answer this is."""
    draw = (sampling.seed, sampling.choice) if sampling.temperature else ()
    token = hash((hidden, *draw)) % (POISON // 2) * 2 + weights.version
    while token in banned:
        token = (token + 2) % (POISON // 2 * 2)
    return token


def answer(weights, prompt, sampling, max_tokens, min_tokens=0, stop_tokens=()):
    checksums = [(0, 0)] * weights.layers
    tokens, unread = [], prompt
    while len(tokens) < max_tokens and not (tokens and tokens[-1] in stop_tokens):
        for token in unread:
            hidden = _embed(weights, token)
            for layer, (keys, values) in enumerate(checksums):
                key, value = _attend(hidden, keys, values)
                checksums[layer] = crc32(key, keys), crc32(value, values)
                hidden = hash(checksums[layer])
        unread = [
            _sample(weights, hidden, sampling, stop_tokens if len(tokens) < min_tokens else ())
        ]
        tokens += unread
    return tokens


class Model:
    """Each layer has two planes, keys and values, with one cell for each token."""

    def __init__(self, weights, block_tokens, block_count):
        self.layout = KvLayout(weights.layers, 1, 1, CELL_BYTES, block_tokens)
        self._block_tokens = block_tokens
        self._block_bytes = self.layout.block_bytes
        self._plane_bytes = block_tokens * CELL_BYTES
        self._weights = weights
        self.pool = memoryview(bytearray(block_count * self._block_bytes))

    def begin(self, chunks):
        """Leaves rubbish where the step will write, and returns its hidden states."""
        for chunk in chunks:
            for position in range(chunk.start, chunk.end):
                for layer in range(self._weights.layers):
                    self._store(chunk.blocks, layer, position, b"half", b"done")
        return [[_embed(self._weights, token) for token in chunk.tokens] for chunk in chunks]

    def run_layer(self, layer, chunks, states):
        for chunk, hidden in zip(chunks, states, strict=True):
            keys, values = self._read(chunk.blocks, layer, chunk.start)
            for row in range(len(hidden)):
                key, value = _attend(hidden[row], keys, values)
                self._store(chunk.blocks, layer, chunk.start + row, key, value)
                keys, values = crc32(key, keys), crc32(value, values)
                hidden[row] = hash((keys, values))

    def sample(self, chunks, states):
        return [
            chunk.sampling
            and _sample(self._weights, hidden[-1], chunk.sampling, chunk.banned_tokens)
            for chunk, hidden in zip(chunks, states, strict=True)
        ]

    def _read(self, blocks, layer, tokens):
        keys = values = 0
        pool, plane, left = self.pool, self._plane_bytes, tokens * CELL_BYTES
        for block in blocks:
            if left <= 0:
                break
            at, size = block * self._block_bytes + layer * 2 * plane, min(left, plane)
            keys = crc32(pool[at : at + size], keys)
            values = crc32(pool[at + plane : at + plane + size], values)
            left -= plane
        return keys, values

    def _store(self, blocks, layer, position, key, value):
        index, slot = divmod(position, self._block_tokens)
        at = blocks[index] * self._block_bytes + layer * 2 * self._plane_bytes + slot * CELL_BYTES
        self.pool[at : at + CELL_BYTES] = key
        at += self._plane_bytes
        self.pool[at : at + CELL_BYTES] = value
