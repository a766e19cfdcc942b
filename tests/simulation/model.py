"""A model of a few lines, whose every token depends on every KV cell that it may read.

`answer` is the oracle: the same arithmetic with no pool, no blocks, no steps and no drafts.

A real draft head with wrong KV only guesses worse. Here its KV goes into the sampled token too, so
that it is checked like the rest. A recurrent layer's state is a running checksum of its cells.
"""

from dataclasses import replace
from typing import NamedTuple
from zlib import crc32

from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import (
    FULL_ATTENTION,
    NO_BLOCK,
    AttentionWindow,
    CacheSpec,
    KvLayout,
)
from disagg_worker.core.sequence import Logprobs, SeqOutput
from disagg_worker.executor.offload import CPUOffloader, OffloadLayout

VOCAB_SIZE = 1000
# Only prompts hold this token. It kills the worker that computes it.
POISON = VOCAB_SIZE - 1
CELL_BYTES = 4
RUBBISH = b"????"


class Architecture(NamedTuple):
    # One for each layer.
    attention_windows: tuple[AttentionWindow, ...] = (FULL_ATTENTION,)
    parts: int = 1
    heads: int = 1
    # A head adds a layer, whose KV depends on the next token. A lookup often proposes nothing.
    drafter: str | None = None
    # How often a draft is right.
    draft_quality: float = 0.7

    @property
    def layers(self):
        return len(self.attention_windows)

    @property
    def has_head(self):
        return self.drafter == "head"

    @property
    def state_tokens(self):
        """The block size that its recurrent layers need, if it has any."""
        return next((each.window for each in self.attention_windows if each.recurrent), None)

    def layout(self, block_tokens, topology):
        attention_windows = self.attention_windows + self.attention_windows[-1:] * self.has_head
        caches = []
        for layer, window in enumerate(attention_windows):
            shape = {"width": 1, "parts": self.parts, "heads": self.heads}
            caches.append(CacheSpec(layer=layer, attention_window=window, **shape))
            if window.recurrent:
                caches.append(replace(caches[-1], name="state", tokens_per_row=window.window))
        return KvLayout(tuple(caches), self.layers, "float32", block_tokens, topology)


class Weights(NamedTuple):
    version: int
    architecture: Architecture


class _Layer:
    """One sequence's cells in one layer: a plane for each part and head."""

    def __init__(self, attention_window, planes):
        self._window = attention_window
        self.planes = planes
        # For a recurrent layer: a position, and each plane's state there.
        self.resumed = 0, [0] * len(planes)

    def states(self, position):
        first, states = self.resumed
        cells = slice(first * CELL_BYTES, position * CELL_BYTES)
        return [crc32(p[cells], state) for p, state in zip(self.planes, states, strict=True)]

    def attend(self, hidden):
        position = len(self.planes[0]) // CELL_BYTES
        if self._window.recurrent:
            # Like a convolution, it also reads the cell before, which may be in the block before.
            newest = [crc32(plane[-CELL_BYTES:]) for plane in self.planes]
            return hash((hidden, *self.states(position), *newest))
        first = self._window.first_read(position) * CELL_BYTES
        return hash((hidden, position, *[crc32(plane[first:]) for plane in self.planes]))

    def append(self, hidden):
        for index, plane in enumerate(self.planes):
            plane += (hash((hidden, index)) & 0xFFFFFFFF).to_bytes(CELL_BYTES)
        return hidden


def _embed(weights, token):
    return weights.version * VOCAB_SIZE + token


def _sample(weights, hidden, sampling, banned):
    """A token's parity is the version of the weights, so that it tells whose answer this is."""
    draw = (sampling.seed, sampling.choice) if sampling.temperature else ()
    token = hash((hidden, *draw)) % (POISON // 2) * 2 + weights.version
    while token in banned:
        token = _another(token)
    return token


def _another(token):
    return (token + 2) % (POISON // 2 * 2)


def answer(weights, prompt, sampling, max_tokens, min_tokens=0, stop_tokens=()):
    shape = weights.architecture
    *layers, head = (
        _Layer(attention_window, [bytearray() for _ in range(shape.parts * shape.heads)])
        for attention_window in (*shape.attention_windows, shape.attention_windows[-1])
    )
    tokens = list(prompt)
    for position, token in enumerate(tokens):
        hidden = _embed(weights, token)
        for layer in layers:
            hidden = layer.append(layer.attend(hidden))
        hidden = head.attend(hidden) if shape.has_head else hidden
        if position + 1 == len(tokens):
            generated = len(tokens) - len(prompt)
            if generated == max_tokens or (generated and token in stop_tokens):
                break
            banned = stop_tokens if generated < min_tokens else ()
            tokens.append(_sample(weights, hidden, sampling, banned))
        if shape.has_head:
            head.append(hash((hidden, tokens[position + 1])))
    return tokens[len(prompt) :]


class _Place(NamedTuple):
    """Where one rank keeps one plane, in block 0 of its group."""

    pool: memoryview
    offset: int
    block_bytes: int


class Model:
    """All the ranks of a worker, each with its own pool."""

    def __init__(self, weights, config, topology):
        self.layout = layout = weights.architecture.layout(config.block_tokens, topology)
        self.group_offsets = [rank.group_offsets(config.block_counts) for rank in layout.ranks]
        self.pools = [memoryview(bytearray(offsets[-1])) for offsets in self.group_offsets]
        tiers = [
            OffloadLayout(layout, rank, config.block_counts, config.host_blocks)
            for rank in range(topology.ranks)
        ]
        self._tiers = [
            CPUOffloader(tier, pool, memoryview(bytearray(tier.size_bytes)))
            for tier, pool in zip(tiers, self.pools, strict=True)
        ]
        self._weights = weights
        self._size = config.block_tokens
        cells = [cache for cache in layout.caches if cache.name == "kv"]
        self._windows = [cache.attention_window for cache in cells]
        self._groups = [layout.groups.index(window) for window in self._windows]
        # By owner, layer and plane. Ranks that repeat a head each have a place for it.
        self._places, self._state_places = (
            [
                [[[] for _ in range(cache.parts * cache.heads)] for cache in cells]
                for _ in range(topology.dp_size)
            ]
            for _ in range(2)
        )
        for shard, rank in zip(topology.shards, layout.ranks, strict=True):
            for slot in rank.caches:
                self._add_places(shard, slot, rank.block_bytes[slot.group])

    def _add_places(self, shard, slot, block_bytes):
        at = self.group_offsets[shard.rank][slot.group] + slot.offset
        by_owner = self._places if slot.spec.name == "kv" else self._state_places
        for part in range(slot.spec.parts):
            for head in slot.heads:
                places = by_owner[shard.dp_rank][slot.spec.layer][part * slot.spec.heads + head]
                places.append(_Place(self.pools[shard.rank], at, block_bytes))
                at += slot.rows * CELL_BYTES

    def swap(self, swaps):
        for tier in self._tiers:
            tier.swap(swaps)

    def begin(self, seqs):
        """Leaves rubbish wherever the step may write, and returns its hidden states."""
        for seq in seqs:
            self.spoil(seq)
        return [[_embed(self._weights, token) for token in seq.tokens] for seq in seqs]

    def spoil(self, seq):
        for layer, planes in enumerate(self._places[seq.dp_rank]):
            rubbish = [RUBBISH * (seq.end + seq.propose)] * len(planes)
            self._store(seq, layer, _Layer(self._windows[layer], rubbish))

    def run_layer(self, number, seqs, states):
        for seq, hidden in zip(seqs, states, strict=True):
            layer = self._read(seq, number)
            hidden[:] = [layer.append(layer.attend(row)) for row in hidden]
            self._store(seq, number, layer)

    def finish(self, seqs, states):
        return [self._finish(*pair) for pair in zip(seqs, states, strict=True)]

    def _finish(self, seq, states):
        """Samples and verifies row by row, as far as the drafts are right."""
        shape, tokens, following = self._weights.architecture, [], [*seq.tokens[1:], None]
        head = self._read(seq, shape.layers) if shape.has_head else None
        first_sampled = len(states) - (seq.sampling is not None) - seq.drafts
        for row, state in enumerate(states):
            hidden = head.attend(state) if head else state
            token = seq.next_token if following[row] is None else following[row]
            if row >= first_sampled:
                banned = seq.context.banned_at(seq.start + row + 1)
                token = _sample(self._weights, hidden, seq.sampling, banned)
                tokens.append(token)
            if head:
                head.append(hash((hidden, token)))
            if token != following[row]:
                break
        if head:
            self._store(seq, shape.layers, head)
        return SeqOutput(tokens, self._propose(seq, tokens), *_logprobs(seq, tokens))

    def _propose(self, seq, tokens):
        if not seq.propose:
            return ()
        history = [*seq.history(0, seq.settled), *tokens]
        shape, luck = self._weights.architecture, hash(tuple(history))
        if shape.drafter == "lookup" and luck % 2:
            return ()
        return [
            token if hash((luck, index)) % 100 < shape.draft_quality * 100 else _another(token)
            for index, token in enumerate(answer(self._weights, history, seq.sampling, seq.propose))
        ]

    def _read(self, seq, layer):
        table, size = seq.tables[self._groups[layer]], self._size * CELL_BYTES
        attention_window = self._windows[layer]
        blocks, planes = table[: ceil_div(seq.start, self._size)], []
        for places in self._places[seq.dp_rank][layer]:
            first, *repeats = (
                bytearray().join(
                    RUBBISH * self._size if block == NO_BLOCK else pool[at + block * step :][:size]
                    for block in blocks
                )[: seq.start * CELL_BYTES]
                for pool, at, step in places
            )
            read = slice(attention_window.first_read(seq.start) * CELL_BYTES, None)
            agree = all(other[read] == first[read] for other in repeats)
            planes.append(first if agree else bytearray(RUBBISH * seq.start))
        found = _Layer(attention_window, planes)
        if attention_window.recurrent and (full := seq.start // self._size):
            found.resumed = full * self._size, self._read_states(seq, layer, table[full - 1])
        return found

    def _read_states(self, seq, layer, block):
        copies = (
            {bytes(pool[at + block * step :][:CELL_BYTES]) for pool, at, step in places}
            for places in self._state_places[seq.dp_rank][layer]
        )
        return [int.from_bytes(each.pop() if len(each) == 1 else RUBBISH) for each in copies]

    def _store(self, seq, layer, cells):
        table, recurrent = seq.tables[self._groups[layer]], self._windows[layer].recurrent
        for position in range(seq.start, len(cells.planes[0]) // CELL_BYTES):
            index, row = divmod(position, self._size)
            if recurrent and table[index] == NO_BLOCK:
                continue
            cut = slice(position * CELL_BYTES, (position + 1) * CELL_BYTES)
            new = [plane[cut] for plane in cells.planes]
            _write(self._places[seq.dp_rank][layer], table[index], row, new)
            if recurrent and row == self._size - 1:
                states = [state.to_bytes(CELL_BYTES) for state in cells.states(position + 1)]
                _write(self._state_places[seq.dp_rank][layer], table[index], 0, states)


def _write(planes, block, row, cells):
    for places, cell in zip(planes, cells, strict=True):
        for pool, offset, block_bytes in places:
            at = offset + block * block_bytes + row * CELL_BYTES
            pool[at : at + CELL_BYTES] = cell


def _logprobs(seq, tokens):
    """Each names the position and the token that it is for."""
    context = seq.context
    if context.logits_params is None:
        return (), ()
    first = seq.end - seq.drafts
    scored = range(seq.start + 1, min(seq.end + 1, context.prompt_length) * seq.scored)
    return (
        [Logprobs(-position, [token]) for position, token in enumerate(tokens, first)],
        [Logprobs(-position, [context.tokens[position]]) for position in scored],
    )
